//! The files of LoKr, LoHa and DoRA: what ComfyUI and LyCORIS make of coord's, and what coord makes of LyCORIS's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use coord_job::settings::{DoraReader, Method, OutputFormat};
use coord_model::files::START;
use coord_model::{Model, saved_layout};
use coord_test_servers::cached;
use coord_trainer::state::State;
use coord_trainer::tensor_file::TensorFile;
use tch::Tensor;

use crate::case::{ADAPTER_CASES, Case, relative_error};
use crate::outputs::export;
use crate::parity::assert_close;

pub type Tensors = BTreeMap<String, Tensor>;

pub fn read(path: &Path) -> Tensors {
    let file = TensorFile::open(File::open(path).unwrap()).unwrap();
    file.names().into_iter().map(|name| (name.clone(), file.tensor(&name).unwrap())).collect()
}

/// The weight that `reader` makes of a module in a file, by the plain formulas that it uses.
pub fn merged(file: &Tensors, module: &str, weight: &Tensor, reader: DoraReader) -> Tensor {
    let part = |name: &str| file.get(&format!("{module}.{name}"));
    let low_rank = |up: &str, core: &str, down: &str| {
        let (up, down) = (part(up)?.flatten(1, -1), part(down)?.flatten(1, -1));
        let Some(core_tensor) = part(core) else { return Some(up.mm(&down)) };
        let up = if core.starts_with("lora") { up.tr() } else { up };
        Some(Tensor::einsum("ijkl,jr,ip->prkl", &[core_tensor, &down, &up], None::<i64>).flatten(1, -1))
    };
    let numbered = |kind: &str, number: u32| {
        let whole = part(&format!("{kind}_w{number}")).map(|whole| whole.flatten(1, -1));
        whole.or_else(|| {
            low_rank(
                &format!("{kind}_w{number}_a"),
                &format!("{kind}_t{number}"),
                &format!("{kind}_w{number}_b"),
            )
        })
    };
    let change = low_rank("lora_up.weight", "lora_mid.weight", "lora_down.weight")
        .or_else(|| Some(numbered("hada", 1)? * numbered("hada", 2)?))
        .or_else(|| Some(numbered("lokr", 1)?.kron(&numbered("lokr", 2)?.contiguous())));
    let Some(change) = change else { return weight + part("w_norm").unwrap() };
    let down = ["lora_down.weight", "hada_w1_b", "lokr_w2_b", "lokr_w1_b"].into_iter().find_map(part);
    let scale = down.map_or(1.0, |down| part("alpha").unwrap().double_value(&[]) / down.size()[0] as f64);
    let (base, sum) = (weight.flatten(1, -1), weight.flatten(1, -1) + change * scale);
    let norms = if reader == DoraReader::Comfyui { &base } else { &sum }.norm_scalaropt_dim(2, [1], true);
    let scaled = part("dora_scale")
        .map(|magnitudes| &sum * magnitudes.view([-1, 1]) / (norms + f64::from(f32::EPSILON)));
    scaled.unwrap_or(sum).view_as(weight)
}

/// A whole model with the file merged into it, and each merged weight as a function of the file, by its position.
pub fn merge_into_model(
    case: &mut Case,
    adapted: &State,
    file: &Tensors,
    reader: DoraReader,
) -> (State, Vec<(usize, Tensor)>) {
    case.job.manifest.settings.method = Method::Full;
    let (whole, mut weights) = (case.fresh(), Vec::new());
    case.job.manifest.settings.method = Method::Lora;
    for (adapter, _) in adapted.parameters.adapters() {
        let position = |name| {
            whole.parameters.position(adapter.component, format!("{}.{name}", adapter.layer.path)).unwrap()
        };
        let mut weight = whole.parameters.leaf_at(position("weight")).detach();
        weights.push((position("weight"), merged(file, &adapter.module, &weight.copy(), reader)));
        weight.copy_(&weights.last().unwrap().1.detach());
        if let Some(change) = file.get(&format!("{}.b_norm", adapter.module)) {
            let _ = whole.parameters.leaf_at(position("bias")).detach().g_add_(change);
        }
    }
    (whole, weights)
}

fn trained(name: &str) -> (Case, State, Tensor) {
    let case = Case::named(name);
    let state = case.fresh();
    case.load("end", &state);
    let predicted = case.predict(&state);
    (case, state, predicted)
}

fn lycoris_file(name: &str) -> std::path::PathBuf {
    cached("references").join(format!("{name}-file.safetensors"))
}

#[test]
fn a_file_has_lycoris_names_and_shapes_and_gives_its_reader_what_was_trained() {
    for (name, reader) in
        ADAPTER_CASES.into_iter().flat_map(|name| [(name, DoraReader::Comfyui), (name, DoraReader::Lycoris)])
    {
        let ((mut case, state, predicted), folder) = (trained(name), tempfile::tempdir().unwrap());
        case.job.manifest.settings.output.dora_for = reader;
        let (ours, theirs) =
            (read(&export(&mut case, &state, OutputFormat::File, folder.path())), read(&lycoris_file(name)));
        let shapes =
            |file: &Tensors| BTreeSet::from_iter(file.iter().map(|(name, own)| (name.clone(), own.size())));
        assert_eq!(shapes(&ours).symmetric_difference(&shapes(&theirs)).next(), None, "{name}");
        let mut error_in = |file, reader| {
            let (whole, _) = merge_into_model(&mut case, &state, file, reader);
            relative_error(&case.predict(&whole), &predicted)
        };
        let errors = [
            error_in(&ours, reader),
            error_in(&theirs, DoraReader::Lycoris),
            error_in(&theirs, DoraReader::Comfyui),
        ];
        // The last shows that the conversion for ComfyUI matters.
        assert!(
            errors[0] < 1e-5 && errors[1] < 1e-5 && (errors[2] > 1e-4) == name.ends_with("dora"),
            "{name}: {errors:?}"
        );
    }
}

#[test]
fn training_continues_from_lycoris_file_and_from_its_own_and_finds_their_settings() {
    for name in ADAPTER_CASES {
        let ((mut case, state, predicted), folder) = (trained(name), tempfile::tempdir().unwrap());
        let trained_as = case.job.manifest.trainable().lora().unwrap().clone();
        for file in [export(&mut case, &state, OutputFormat::File, folder.path()), lycoris_file(name)] {
            let mut files = case.job.model.files.clone();
            files.0.insert(START.into(), file);
            case.job.model = Model::open(&files).unwrap();
            assert_eq!(saved_layout(&case.job.model, &trained_as).unwrap(), None);
            let mut found =
                coord_model::adapter::Lora { structure: Default::default(), ..trained_as.clone() };
            found.structure = saved_layout(&case.job.model, &found).unwrap().unwrap().structure;
            assert_eq!(saved_layout(&case.job.model, &found).unwrap(), None, "{name}: {:?}", found.structure);

            let lora = &mut case.job.manifest.settings.lora;
            (lora.alpha, lora.conv_alpha) = (serde_json::from_str("7").unwrap(), None);
            assert_close(&case, "from `start`", relative_error(&case.predict(&case.fresh()), &predicted));
        }
    }
}

#[test]
fn every_adapter_starts_as_the_base_model_and_is_initialised_as_lycoris_does() {
    for case in ADAPTER_CASES.map(Case::named) {
        let mut base = Case::named(&case.name);
        base.job.manifest.settings.lora = Default::default();
        let expected = base.predict(&base.fresh());
        let (ours, theirs) = (case.fresh(), case.fresh());
        assert_close(&case, "untrained", relative_error(&case.predict(&ours), &expected));
        case.load("start", &theirs);
        // The mean squares of each kind of tensor. The reference's zeros were replaced, so those are left out.
        let mut squares = BTreeMap::<_, [f64; 2]>::new();
        for ((parameter, ours), (_, theirs)) in ours
            .parameters
            .views(&ours.parameters.values)
            .zip(theirs.parameters.views(&theirs.parameters.values))
        {
            let sums = squares
                .entry(parameter.path.rsplit('.').nth(usize::from(parameter.path.ends_with(".weight"))))
                .or_default();
            for (sum, tensor) in sums.iter_mut().zip([ours, theirs]) {
                *sum += tensor.square().mean(None).double_value(&[]);
            }
        }
        squares.retain(|_, sums| sums[0] > 0.0);
        assert!(
            !squares.is_empty() && squares.values().all(|[ours, theirs]| (ours / theirs - 1.0).abs() < 0.3),
            "{squares:?}"
        );
    }
}
