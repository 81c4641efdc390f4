//! Checks the files that the trainer writes and reads: LoRAs, assistants, single files and folders.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use coord_job::settings::{Count, Method, OutputFormat, Targets};
use coord_model::families::flow::names::Layout;
use coord_model::files::{ASSISTANT, START};
use coord_model::{Component, Download, Model, ModelLocation, ModelRequest, locate, saved_layout};
use coord_test_servers::cached;
use coord_trainer::families;
use coord_trainer::families::flow::architecture;
use coord_trainer::tensor_file::{Entry, TensorFile, serialize};
use serde_json::Value;
use tch::Tensor;

use super::{FAMILIES, FlowCase, small_cases};
use crate::case::relative_error;
use crate::outputs::{export, run_peer};
use crate::parity::{assert_close, assert_same};

fn open(path: &Path) -> TensorFile<File> {
    TensorFile::open(File::open(path).unwrap()).unwrap()
}

fn save(path: &Path, tensors: &[(impl AsRef<str>, Tensor)]) {
    let entries = tensors.iter().map(|(name, tensor)| Entry::of(name.as_ref(), tensor)).collect();
    fs::write(path, serialize(entries, &Default::default()).unwrap()).unwrap();
}

#[test]
fn an_exported_lora_is_the_file_that_diffusers_loaded_whole() {
    for mut case in small_cases().map(FlowCase::with_lora) {
        let (folder, state) = (tempfile::tempdir().unwrap(), case.fresh());
        let ours = open(&export(&mut case.case, &state, OutputFormat::File, folder.path()));
        let theirs = open(&case.lora_file("lora"));
        let [mut names, mut expected] = [ours.names(), theirs.names()];
        names.sort();
        expected.sort();
        assert_eq!(names, expected);
        for name in names {
            let [ours, theirs] = [&ours, &theirs].map(|file| file.tensor(&name).unwrap());
            assert!(ours.size() == theirs.size() && relative_error(&ours, &theirs) < 1e-6, "{name}");
        }
    }
}

#[test]
fn training_starts_from_a_lora_with_diffusers_names_whose_projections_are_apart() {
    for case in small_cases() {
        let file = case.lora_file("diffusers-lora");
        let mut case = case.with_file(START, file);
        let trainable = case.job.manifest.trainable();
        let saved = saved_layout(&case.job.model, trainable.lora().unwrap()).unwrap();
        let rank = saved.map_or(case.job.manifest.settings.lora.rank.get(), |saved| saved.rank.unwrap());
        assert_eq!(rank, HashMap::from([("klein", 12), ("flux1", 16)]).remove(&case.name[..]).unwrap_or(4));
        case.case.job.manifest.settings.lora.rank = Count::new(rank).unwrap();
        assert_same(&case, "lora/predicted", &case.predictions(&case.start_on_cpu().1));
    }
}

#[test]
fn an_assistant_acts_in_training_and_not_in_samples() {
    for case in small_cases() {
        let (plain, file) = (case.generate(&case.start_on_cpu().1), case.lora_file("diffusers-lora"));
        let case = case.with_file(ASSISTANT, file);
        let (state, networks) = case.start_on_cpu();
        assert_eq!(case.generate(&networks), plain, "{}", case.name);
        assert_same(&case, "lora/predicted", &case.predictions(&networks));

        // The gradient of a new `up` factor is that of the reference's, if both have the same `down`.
        let lora = open(&case.lora_file("lora"));
        let views = || state.parameters.views(&state.parameters.values);
        for (parameter, mut view) in views().filter(|(parameter, _)| parameter.path.ends_with(".down")) {
            view.copy_(&lora.tensor(&parameter.name).unwrap());
        }
        case.flow_samples()
            .chunks(1)
            .for_each(|pass| drop(networks.forward_backward(pass, true, 1.0).unwrap()));
        let ups = state.parameters.views(&state.parameters.grad).filter(|(one, _)| one.path.ends_with(".up"));
        let (ours, theirs): (Vec<_>, Vec<_>) = ups
            .map(|(one, view)| {
                (view.view(-1), case.expected(&format!("lora/gradient/{}", one.name)).view(-1))
            })
            .unzip();
        assert_close(
            &case,
            "the assisted gradient",
            relative_error(&Tensor::cat(&ours, 0), &Tensor::cat(&theirs, 0)),
        );
    }
}

/// Saves a LoRA on every layer, and its prediction for the first caption.
fn export_random_lora(case: &mut FlowCase, folder: &Path) {
    case.case.job.manifest.settings.lora.targets = Targets::All;
    let (mut state, networks) = case.start_on_cpu();
    state.step = case.job.manifest.steps();
    let values = &state.parameters.values;
    let random = coord_trainer::family::normal(
        coord_job::Randomness::new(0, "", 0),
        coord_job::Purpose::Noise,
        &values.size(),
    );
    values.shallow_clone().copy_(&(random * 0.05));
    export(&mut case.case, &state, OutputFormat::File, &folder.join("lora"));
    let tensors = [
        ("input", case.flow_samples().remove(0).input),
        ("sigma", case.expected("sigmas").narrow(0, 0, 1)),
        ("predicted", case.predictions(&networks).narrow(0, 0, 1)),
    ];
    save(&folder.join("predicted.safetensors"), &tensors);
}

/// Saves the VAE under the names of a single file, in which the attention's layers are 1x1 convolutions.
fn export_native_vae(case: &FlowCase, path: &Path) {
    let (model, mut tensors) = (&case.job.model, HashMap::new());
    let stored = open(&model.files.0[Component::Vae.weights()]);
    for named in architecture(model).unwrap().named_layers(Component::Vae) {
        let [diffusers, native] = [Layout::Diffusers, Layout::Native].map(|layout| &named.stored(layout)[0]);
        for (name, _) in named.layer.tensors() {
            let tensor = stored.tensor(&diffusers.tensor(&name)).unwrap();
            tensors.insert(
                native.tensor(&name),
                if tensor.dim() == 2 { tensor.unsqueeze(2).unsqueeze(3) } else { tensor },
            );
        }
    }
    save(path, &Vec::from_iter(tensors));
}

/// Opens the model as a user of ComfyUI has it: in separate files without configs.
fn from_single_files(case: &FlowCase, folder: &Path) -> Model {
    let at = |path| ModelLocation { name_or_path: String::new(), path };
    let model = &case.job.model;
    let encoders =
        model.spec.text_encoders().iter().filter(|&&component| component != Component::TextConditioner);
    let request = ModelRequest {
        base: at(folder.join("transformer.safetensors")),
        vae: Some(at(folder.join("vae.safetensors"))),
        text_encoders: encoders.map(|component| at(model.files.0[component.weights()].clone())).collect(),
        tokenizers: vec![at(case.folder.join(&case.name))],
        ..Default::default()
    };
    let source = locate(&request, Download::Everything, &mut |_, _, _| ()).unwrap();
    Model::open(&source.files).unwrap()
}

#[test]
fn diffusers_loads_every_output_and_single_files_match_their_folder() {
    let exports = tempfile::tempdir().unwrap();
    for mut case in small_cases() {
        let folder = exports.path().join(&case.name);
        export_random_lora(&mut case, &folder);
        export_native_vae(&case, &folder.join("vae.safetensors"));
        case.case.job.manifest.settings.method = Method::Full;
        let mut state = case.fresh();
        state.step = case.job.manifest.steps();
        for format in [OutputFormat::File, OutputFormat::Diffusers] {
            export(&mut case.case, &state, format, &folder.join("full"));
        }
    }
    let printed = run_peer("check_flow_outputs.py", &[&cached("references"), exports.path()]);
    let errors =
        printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["error"].as_f64().unwrap());
    assert_eq!(errors.filter(|&error| error < 1e-5).count(), FAMILIES.len(), "{printed}");

    for mut case in small_cases() {
        let expected = case.generate(&case.start_on_cpu().1);
        case.case.job.model = from_single_files(&case, &exports.path().join(&case.name));
        let networks = case.start_on_cpu().1;
        assert_same(&case, "full/predicted", &case.predictions(&networks));
        assert_close(
            &case,
            "the image from single files",
            relative_error(&case.generate(&networks), &expected),
        );
        let encoder =
            families::of(&case.job.model).unwrap().vae_encoder(&case.job.model, case.vae(), false).unwrap();
        assert_same(&case, "mean", &encoder.encode(&case.expected("pixels"))[0]);
    }
}
