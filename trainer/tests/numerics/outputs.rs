//! Checks that diffusers, PEFT and coord itself load the trainer's exported files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use coord_job::settings::{Method, OutputFormat, OutputPrecision, Settings};
use coord_model::files::START;
use coord_model::{Model, ModelFiles, ModelLocation, ModelRequest};
use coord_test_servers::cached;
use coord_trainer::export;
use coord_trainer::families::sd::architecture;
use coord_trainer::state::State;
use coord_trainer::tensor_file::{Entry, serialize};
use serde_json::json;

use crate::case::{CASES, Case, relative_error};

/// Exports the model, and returns the path of its main file.
pub fn export(case: &mut Case, state: &State, format: OutputFormat, folder: &Path) -> PathBuf {
    let output = &mut case.job.manifest.settings.output;
    (output.precision, output.format) = (OutputPrecision::Fp32, format);
    for (path, content) in export::files(&case.job, state, SystemTime::now()).unwrap() {
        fs::create_dir_all(folder.join(&path).parent().unwrap()).unwrap();
        fs::write(folder.join(path), content.to_bytes().unwrap()).unwrap();
    }
    folder.join(case.job.manifest.model_path(state.step))
}

/// Runs a script of tests/peers, and returns what it printed.
pub fn run_peer(script: &str, arguments: &[&Path]) -> String {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/peers").join(script);
    let mut python = Command::new(cached("peers/bin/python"));
    python.arg("-B").arg(script).args(arguments);
    let done = python.env_remove("LD_LIBRARY_PATH").env("HF_HUB_OFFLINE", "1").output().unwrap();
    let stdout = String::from_utf8_lossy(&done.stdout);
    assert!(done.status.success(), "{stdout}{}", String::from_utf8_lossy(&done.stderr));
    println!("{stdout}");
    stdout.into()
}

#[test]
fn diffusers_loads_every_output_and_a_single_file_matches_its_folder() {
    let exports = tempfile::tempdir().unwrap();
    let cases = CASES.map(Case::named).map(|mut case| {
        let (state, folder) = (case.fresh(), exports.path().join(&case.name));
        case.load("end", &state);
        let (file, predicted) =
            (export(&mut case, &state, OutputFormat::File, &folder), case.predict(&state));
        if case.job.manifest.settings.method == Method::Full {
            export(&mut case, &state, OutputFormat::Diffusers, &folder);
        }
        let bytes = serialize(vec![Entry::of("predicted", &predicted)], &Default::default()).unwrap();
        fs::write(folder.join("predicted.safetensors"), bytes).unwrap();
        (case, file, predicted)
    });
    let stdout = run_peer("check_outputs.py", &[&cached("references"), exports.path()]);
    assert_eq!(stdout.matches("/case").count(), CASES.len() + 3);

    for (mut case, file, predicted) in cases {
        let is_lora = case.job.manifest.settings.method == Method::Lora;
        let mut assert_reloads = |files: &ModelFiles, bound: f64| {
            let noise = architecture(&case.job.model).unwrap().noise.clone();
            case.job.model = Model::open(files).unwrap();
            assert_eq!(architecture(&case.job.model).unwrap().noise, noise, "{}", case.name);
            let error = relative_error(&case.predict(&case.fresh()), &predicted);
            assert!(error < bound, "{}: {error:.1e} from {files:?}", case.name);
        };
        if file.with_file_name("foreign.ckpt").exists() {
            for path in
                [file.with_file_name("foreign.safetensors"), file.with_file_name("foreign.ckpt"), file]
            {
                let base = ModelLocation { name_or_path: String::new(), path };
                let wanted = ModelRequest { base, ..Default::default() };
                assert_reloads(
                    &coord_model::locate(&wanted, coord_model::Download::Everything, &mut |_, _, _| ())
                        .unwrap()
                        .files,
                    1e-6,
                );
            }
        } else {
            let mut files =
                Case::named(file.parent().unwrap().file_name().unwrap().to_str().unwrap()).job.model.files;
            let other_formats =
                ["peft.safetensors", "scripts.safetensors"].map(|name| file.with_file_name(name));
            files.0.insert(START.into(), file);
            assert_reloads(&files, 1e-6);
            // These formats fold the scale into a LoRA factor, so they round as diffusers does.
            for start in other_formats.into_iter().filter(|_| is_lora) {
                files.0.insert(START.into(), start);
                assert_reloads(&files, 1e-5);
            }
        }
    }
}

#[test]
#[ignore = "make test-kohya"]
fn at_full_size_the_names_and_shapes_are_kohyas_own() {
    let folder =
        PathBuf::from(std::env::var_os("COORD_TEST_KOHYA_KEYS").expect("make test-kohya KEYS=FOLDER"));
    for family in ["sd15", "sdxl"] {
        let spec = coord_model::read_spec(&ModelFiles::in_folder(&cached("full-size").join(family)).unwrap())
            .unwrap();
        for (kind, lora) in [("lora", json!({})), ("locon", json!({"conv_rank": 8}))] {
            let settings: Settings =
                serde_json::from_value(json!({"lora": lora, "train": {"text_encoder_learning_rate": 1}}))
                    .unwrap();
            let parameters = settings.trainable().parameters(&*spec);
            let ours: BTreeSet<_> = parameters.into_iter().map(|one| (one.name, one.shape)).collect();
            let listed = fs::read_to_string(folder.join(format!("{family}-{kind}-keys.tsv"))).unwrap();
            let row = |line: &str| {
                let (name, shape) = line.split_once('\t').filter(|(name, _)| name.ends_with(".weight"))?;
                let sides = shape
                    .split('\t')
                    .next()?
                    .split(|c: char| !c.is_ascii_digit())
                    .filter_map(|side| side.parse().ok());
                Some((name.to_owned(), sides.collect::<Vec<u32>>()))
            };
            let theirs: BTreeSet<_> = listed.lines().filter_map(row).collect();
            assert_eq!(ours.symmetric_difference(&theirs).next(), None, "{family} {kind}");
            println!("{family} {kind}: {} factors", ours.len());
        }
    }
}
