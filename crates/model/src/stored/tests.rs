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
    for bytes in [safetensors(), archive()] {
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
        for bytes in [mutated(safetensors(), &changes), mutated(archive(), &changes), with_pickle(&mutated(pickle, &changes))] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &bytes).unwrap();
            for tensor in Index::read(file.path()).into_iter().flat_map(|index| index.tensors.into_values()) {
                prop_assert!(tensor.element.is_err() || tensor.values().is_some());
            }
        }
    }
}
