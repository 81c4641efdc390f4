use std::io::{Cursor, Write};

use proptest::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::*;

fn safetensors() -> Vec<u8> {
    let view = TensorView::new(Dtype::F16, vec![2, 3], &[7; 12]).unwrap();
    safetensors::serialize([("weight", view)], None).unwrap()
}

fn archive() -> Vec<u8> {
    let tensor = |name: &str| {
        (Value::Text(name.into()), Value::Tensor(vec![3, 2], (0..6).map(|at| at as f32).collect()))
    };
    let weights = Value::Dictionary(vec![
        tensor("a"),
        (Value::Integer(320), Value::Tuple(vec![Value::Dictionary(vec![tensor("b")])])),
    ]);
    write_archive(&Value::Dictionary(vec![(Value::Text("state_dict".into()), weights)])).unwrap()
}

/// One Q8_0 tensor of two rows, beside a list of strings and a shape.
fn gguf() -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let (short, long) =
        (|value: u32| value.to_le_bytes().to_vec(), |value: u64| value.to_le_bytes().to_vec());
    let mut bytes = [
        vec![b"GGUF".to_vec(), short(3), long(1), long(2)],
        vec![text("tokens"), short(9), short(8), long(1), text("a")],
        vec![text("comfy.gguf.orig_shape.weight"), short(9), short(5), long(2), short(4), short(16)],
        vec![text("weight"), short(2), long(32), long(2), short(8), long(0)],
    ]
    .concat()
    .concat();
    bytes.resize(bytes.len().next_multiple_of(32) + 2 * 34, 0);
    bytes
}

/// A weight of two rows with these companions, as ComfyUI stores them.
fn quantized(dtype: Dtype, companions: &[(&str, Dtype, &[usize], &[u8])]) -> Vec<u8> {
    let views = companions.iter().map(|&(name, dtype, shape, bytes)| {
        (format!("layer.{name}"), TensorView::new(dtype, shape.into(), bytes).unwrap())
    });
    let weight = ("layer.weight".to_owned(), TensorView::new(dtype, vec![2, 16], &[1; 32]).unwrap());
    safetensors::serialize(views.chain([weight]), None).unwrap()
}

fn described(json: &str) -> Vec<u8> {
    quantized(
        Dtype::I8,
        &[
            ("weight_scale", Dtype::F32, &[2, 1], &[0; 8]),
            ("comfy_quant", Dtype::U8, &[json.len()], json.as_bytes()),
        ],
    )
}

fn with_pickle(pickle: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[0; 24]), ("a/data/1", &[0; 24])] {
        archive
            .start_file(
                name,
                zip::write::SimpleFileOptions::DEFAULT.compression_method(zip::CompressionMethod::Stored),
            )
            .unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

type NamedValues = (String, Option<Vec<f32>>);

fn read(bytes: &[u8]) -> Result<Vec<NamedValues>, WeightFileError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut tensors: Vec<_> =
        Index::read(file.path())?.tensors.into_iter().map(|(name, info)| (name, info.values())).collect();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(tensors)
}

#[test]
fn nested_tensors_are_named_by_their_dotted_keys() {
    let values = Some(vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(read(&archive()).unwrap(), [("320.0.b".into(), values.clone()), ("a".into(), values)]);
}

#[test]
fn every_truncation_is_reported() {
    for bytes in [safetensors(), archive(), gguf()] {
        for length in 0..bytes.len() {
            assert!(matches!(read(&bytes[..length]), Err(WeightFileError::Malformed)), "{length} bytes");
        }
    }
}

#[test]
fn lfs_pointers_web_pages_and_pickled_code_are_reported() {
    let cases: [(&[u8], _); 5] = [
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (&with_pickle(b"\x80\x02cos\nsystem\nX\x02\0\0\0ls\x85R."), "calls code (os.system)"),
        (&with_pickle(b"\x80\x04\x8c\x08builtins\x8c\x04eval\x93."), "calls code (builtins.eval)"),
        (&with_pickle(b"(ios\nsystem\n."), "calls code (os.system)"),
    ];
    for (bytes, expected) in cases {
        assert!(read(bytes).unwrap_err().to_string().contains(expected), "{expected}");
    }
}

#[test]
fn a_quantisation_that_coord_does_not_know_is_refused_by_name() {
    let scale = |name, shape, bytes| [(name, Dtype::F32, shape, bytes)];
    let cases = [
        (described(r#"{"format": "mxfp8"}"#), "as mxfp8; use a file in"),
        (described(r#"{"convrot": true, "convrot_groupsize": 8}"#), "ConvRot in groups of 8"),
        (described(r#"{"convrot": true}"#), "ConvRot in groups of 256"),
        (described("{"), "download it again"),
        (quantized(Dtype::U8, &scale("weight_scale_2", &[][..], &[0; 4][..])), "nvfp4"),
        (quantized(Dtype::U8, &scale("weight_scale", &[], &[0; 4])), "U8 with scales"),
        (quantized(Dtype::U8, &scale("weight.quant_state.bitsandbytes__nf4", &[], &[0; 4])), "bitsandbytes"),
        (quantized(Dtype::F8_E4M3, &scale("weight_scale_inv", &[], &[0; 4])), "a scale for each block"),
        (quantized(Dtype::F8_E4M3, &scale("scale_weight", &[2, 2], &[0; 16])), "a scale for each block"),
        (quantized(Dtype::I8, &scale("weight_scale", &[2, 1], &[0; 8])), "whether it rotated"),
        (b"GGUF\0\0\0\x03 in big-endian".into(), "little-endian"),
    ];
    for (bytes, expected) in cases {
        let error = read(&bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    // The descriptor of a file whose header alone was downloaded reads as zeros.
    assert_eq!(read(&described("\0\0\0")).unwrap(), [("layer.weight".into(), None)]);
}

#[test]
fn a_cyclic_or_deeply_nested_pickle_does_not_overflow_the_stack() {
    assert_eq!(read(&with_pickle(b"]q\0h\0ah\0a.")).unwrap(), []);
    assert_eq!(read(&with_pickle(&[&b")"[..], &[0x85; 500_000], b"."].concat())).unwrap(), []);
}

fn mutated(mut bytes: Vec<u8>, changes: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(5000))]

    /// The pickle is also mutated before zipping, since the zip's checksum would keep damage from its parser.
    #[test]
    fn tensors_accepted_from_a_mutated_file_lie_within_it(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut pickle = Vec::new();
        zip::ZipArchive::new(Cursor::new(archive())).unwrap().by_index(0).unwrap().read_to_end(&mut pickle).unwrap();
        let files = [safetensors(), archive(), gguf(), described(r#"{"convrot":true,"convrot_groupsize":4}"#)];
        for bytes in files.map(|file| mutated(file, &changes)).into_iter().chain([with_pickle(&mutated(pickle, &changes))]) {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &bytes).unwrap();
            for tensor in Index::read(file.path()).into_iter().flat_map(|index| index.tensors.into_values()) {
                let Extent { offset, length, .. } = tensor.extent();
                prop_assert!(offset + length <= bytes.len() as u64);
                prop_assert!(tensor.element.clone().map_or(true, Element::is_quantized) || tensor.values().is_some());
            }
        }
    }
}
