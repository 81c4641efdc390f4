use std::fs;
use std::path::Path;

/// Decodes a text file as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = body.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, body @ ..] => utf16(body, u16::from_le_bytes),
        [0xfe, 0xff, body @ ..] => utf16(body, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, body @ ..] | body => str::from_utf8(body).ok().map(str::to_owned),
    };
    text.filter(|text| !text.contains('\0')).ok_or("it is not UTF-8 text; save it again as UTF-8")
}

/// The whole of an ordinary file that has no more than `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    match fs::metadata(path).map_err(|error| error.to_string())? {
        file if !file.is_file() => Err("it is not an ordinary file".into()),
        file if file.len() > limit => Err(format!("it is larger than {}", bytesize::ByteSize(limit))),
        _ => fs::read(path).map_err(|error| error.to_string()),
    }
}

pub(crate) fn read(path: &Path, limit: u64) -> Result<String, String> {
    Ok(decode(&read_bytes(path, limit)?)?)
}
