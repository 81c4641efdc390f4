//! Text files, as editors save them.

use std::fs;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use serde::Deserialize;

/// A legacy encoding, for files that are not Unicode.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CodePage(&'static Encoding);

impl TryFrom<String> for CodePage {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let label = match name.trim().to_lowercase().as_str() {
            "cp932" => "shift_jis",
            "cp936" => "gbk",
            "cp949" => "euc-kr",
            "cp950" => "big5",
            "latin-1" => "latin1",
            _ => &name,
        };
        let known = Encoding::for_label_no_replacement(label.as_bytes());
        known
            .map(Self)
            .ok_or("use a code page such as \"windows-1252\", \"windows-1251\", \"shift_jis\" or \"gbk\"")
    }
}

/// By its byte-order mark; otherwise as UTF-8, which text in a code page hardly ever passes for.
pub(crate) fn decode_as(bytes: &[u8], code_page: Option<CodePage>) -> Option<String> {
    let read = |encoding: &'static Encoding, body| {
        let text = encoding.decode_without_bom_handling_and_without_replacement(body)?;
        // The wrong encoding shows as NULs, or as controls that no one types.
        (!text.contains(|c| matches!(c, '\0' | '\u{80}'..='\u{84}' | '\u{86}'..='\u{9f}')))
            .then(|| text.into_owned())
    };
    match Encoding::for_bom(bytes) {
        Some((encoding, mark)) => read(encoding, &bytes[mark..]),
        None => read(UTF_8, bytes).or_else(|| read(code_page?.0, bytes)),
    }
}

pub(crate) fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    decode_as(bytes, None).ok_or("it is not UTF-8 text; save it again as UTF-8")
}

/// The whole of an ordinary file that has no more than `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    match fs::metadata(path) {
        Err(_) if path.is_symlink() => Err("it is a link to nothing; mend it or remove it".into()),
        Err(error) => Err(error.to_string()),
        Ok(file) if !file.is_file() => Err("it is not an ordinary file".into()),
        Ok(file) if file.len() > limit => {
            Err(format!("it is larger than {}, the limit for such a file", bytesize::ByteSize(limit)))
        }
        Ok(_) => fs::read(path).map_err(|error| error.to_string()),
    }
}

pub(crate) fn read(path: &Path, limit: u64) -> Result<String, String> {
    Ok(decode(&read_bytes(path, limit)?)?)
}

/// For a file of a `[[data]]` table, which can name a code page.
pub(crate) fn read_as(path: &Path, limit: u64, code_page: Option<CodePage>) -> Result<String, String> {
    decode_as(&read_bytes(path, limit)?, code_page).ok_or_else(|| match code_page {
        Some(CodePage(encoding)) => format!("it is neither UTF-8 nor {}; save it again as UTF-8", encoding.name()),
        None => "it is not UTF-8 text; save it again as UTF-8, or name its code page beside `images`, such as encoding = \"windows-1252\"".into(),
    })
}

/// The lines that are not blank, whatever ends them.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty())
}
