//! Writes files as `torch.save` does.

use std::io::{self, Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::contiguous_strides;

/// A Python value that `torch.load(weights_only=True)` accepts.
pub enum Value {
    None,
    Flag(bool),
    Integer(i32),
    Real(f64),
    Text(String),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    Dictionary(Vec<(Value, Value)>),
    /// An fp32 tensor: the shape, and the values in row-major order.
    Tensor(Vec<u32>, Vec<f32>),
}

pub fn write_archive(root: &Value) -> io::Result<Vec<u8>> {
    let (mut pickled, mut storages) = (vec![0x80, 2], Vec::new());
    write(root, &mut pickled, &mut storages);
    pickled.push(b'.');
    let storages = storages.into_iter().zip(0..).map(|(bytes, key)| (format!("data/{key}"), bytes));
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in
        [("data.pkl".into(), pickled), ("version".into(), b"3\n".into())].into_iter().chain(storages)
    {
        let options = SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored);
        archive.start_file(format!("archive/{name}"), options)?;
        archive.write_all(&bytes)?;
    }
    Ok(archive.finish()?.into_inner())
}

/// Appends `value` to a pickle of protocol 2, and the data of its tensors to `storages`.
fn write(value: &Value, out: &mut Vec<u8>, storages: &mut Vec<Vec<u8>>) {
    let mut enclose = |opening: &[u8], items: &mut dyn Iterator<Item = &Value>, closing: &[u8]| {
        out.extend(opening);
        items.for_each(|item| write(item, out, storages));
        out.extend(closing);
    };
    match value {
        Value::None => out.push(b'N'),
        Value::Flag(flag) => out.push(if *flag { 0x88 } else { 0x89 }),
        Value::Integer(number) => out.extend([&b"J"[..], &number.to_le_bytes()].concat()),
        Value::Real(number) => out.extend([&b"G"[..], &number.to_be_bytes()].concat()),
        Value::Text(text) => {
            out.extend([&b"X"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat())
        }
        Value::List(items) => enclose(b"](", &mut items.iter(), b"e"),
        Value::Tuple(items) => enclose(b"(", &mut items.iter(), b"t"),
        Value::Dictionary(pairs) => {
            enclose(b"}(", &mut pairs.iter().flat_map(|(key, value)| [key, value]), b"u")
        }
        Value::Tensor(shape, values) => write_tensor(shape, values, out, storages),
    }
}

fn write_tensor(shape: &[u32], values: &[f32], out: &mut Vec<u8>, storages: &mut Vec<Vec<u8>>) {
    let numbers = |numbers: Vec<u64>| {
        Value::Tuple(numbers.into_iter().map(|number| Value::Integer(number as i32)).collect())
    };
    let storage = [
        Value::Text(storages.len().to_string()),
        Value::Text("cpu".into()),
        Value::Integer(values.len() as i32),
    ];
    let view = [
        Value::Integer(0),
        numbers(shape.iter().map(|&dim| dim.into()).collect()),
        numbers(contiguous_strides(shape)),
        Value::Flag(false),
    ];
    out.extend(b"ctorch._utils\n_rebuild_tensor_v2\n((X\x07\0\0\0storagectorch\nFloatStorage\n");
    storage.iter().for_each(|item| write(item, out, storages));
    out.extend(b"tQ");
    view.iter().for_each(|item| write(item, out, storages));
    out.extend(b"ccollections\nOrderedDict\n)RtR");
    storages.push(values.iter().flat_map(|value| value.to_le_bytes()).collect());
}
