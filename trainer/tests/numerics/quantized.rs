//! Compares decoding and quantising with gguf, PyTorch, comfy-kitchen and bitsandbytes.

use std::fs::File;
use std::path::PathBuf;

use coord_job::settings::OutputFormat;
use coord_model::stored::Index;
use coord_model::{BlockFormat, Download, Element, ModelLocation, ModelRequest, locate};
use coord_test_servers::cached;
use coord_trainer::quantized::Packed;
use coord_trainer::tensor_file::TensorFile;
use coord_trainer::weight_files::{read_packed, read_stored};
use tch::{Device, Kind, Tensor};

use crate::case::{Case, relative_error};
use crate::outputs::{export, run_peer};

pub fn quantized_file(name: &str) -> PathBuf {
    cached("references").join("quantized").join(name)
}

fn open(name: &str) -> TensorFile<File> {
    TensorFile::open(File::open(quantized_file(name)).unwrap()).unwrap()
}

#[test]
fn every_stored_format_decodes_as_its_makers_decode_it() {
    for (file, count) in [("tensors.gguf", 11), ("tensors.safetensors", 9)] {
        let (index, decoded) =
            (Index::read(&quantized_file(file)).unwrap(), open(&format!("{file}.decoded")));
        assert_eq!([index.tensors.len(), decoded.names().len()], [count; 2]);
        for (name, info) in index.tensors {
            let expected = decoded.tensor(&name).unwrap();
            // Only the order of the rotation's sums may differ.
            let assert_equal = |ours: Tensor, theirs: &Tensor| match name.contains("convrot") {
                true => assert!(relative_error(&ours, theirs) < 1e-6, "{name}"),
                false => assert_eq!(&ours.to_kind(Kind::Float), theirs, "{name}"),
            };
            assert_equal(read_stored(&info).unwrap(), &expected);
            assert_equal(read_stored(&info.clone().rows(3, 5)).unwrap(), &expected.narrow(0, 3, 5));
            assert_eq!(info.has_packed_rows(), name != "reshaped");
            for kind in [Kind::BFloat16, Kind::Half].into_iter().filter(|_| info.has_packed_rows()) {
                let ours = read_packed(&info, Device::Cpu).unwrap().decode(kind);
                match name.contains("convrot") {
                    true => assert!(relative_error(&ours, &expected) < 4e-3, "{name}"),
                    false => assert_eq!(ours, expected.to_kind(kind), "{name} in {kind:?}"),
                }
            }
        }
    }
}

#[test]
fn an_unknown_type_keeps_its_name_for_the_message() {
    let index = Index::read(&quantized_file("q2_k.gguf")).unwrap();
    assert_eq!(index.tensors["a"].element.clone().unwrap_err().to_string(), "Q2_K");
}

#[test]
fn nf4_rounds_as_bitsandbytes_does_and_fp8_as_pytorch_does() {
    let file = open("rounded.safetensors");
    // The weight is large enough to be decoded in several chunks.
    let tall = |name| file.tensor(name).unwrap().repeat([120, 1]);
    for (name, element, bits) in
        [("nf4", Element::Blocks(BlockFormat::Nf4), 4.5), ("fp8", Element::E4m3, 8.0)]
    {
        let packed = Packed::encode(&tall("original"), element).unwrap();
        assert_eq!(packed.decode(Kind::Float), tall(name), "{name}");
        assert_eq!(8.0 * packed.bytes.numel() as f64 / tall(name).numel() as f64, bits);
        let zeros = Tensor::zeros([2, 64], tch::kind::FLOAT_CPU);
        assert_eq!(Packed::encode(&zeros, element).unwrap().decode(Kind::Float), zeros);
    }
}

#[test]
fn a_stable_diffusion_checkpoint_in_fp8_predicts_as_its_decoded_values_do() {
    // Its second text encoder has fused and transposed weights.
    let (mut case, folder) = (Case::named("sdxl-v-full"), tempfile::tempdir().unwrap());
    let state = case.fresh();
    let exported = export(&mut case, &state, OutputFormat::File, folder.path());
    run_peer("write_quantized.py", &[&exported, folder.path()]);
    let [ours, decoded] = ["fp8.safetensors", "fp8.safetensors.decoded"].map(|name| {
        let base = ModelLocation { name_or_path: String::new(), path: folder.path().join(name) };
        let source =
            locate(&ModelRequest { base, ..Default::default() }, Download::Everything, &mut |_, _, _| ())
                .unwrap();
        let mut case = Case::named("sdxl-locon");
        case.job.model = source.open().unwrap();
        assert_eq!(
            case.job.model.quantized_bits().map(|bits| bits.blocks),
            name.ends_with("tensors").then_some(8.0)
        );
        case.predict(&case.fresh())
    });
    assert_eq!(ours, decoded);
}
