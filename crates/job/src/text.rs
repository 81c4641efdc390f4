//! Reads text files in the encodings and with the line ends that editors save.

use std::path::Path;
use std::{fs, io};

use bytesize::ByteSize;
use encoding_rs::{Encoding, UTF_8};
use serde::Deserialize;

use crate::settings::ValueError;

/// A legacy encoding, for files that are not Unicode.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CodePage(&'static Encoding);

impl TryFrom<String> for CodePage {
    type Error = ValueError;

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
        known.map(Self).ok_or(ValueError::CodePage)
    }
}

/// Decodes by the byte-order mark. Without one it tries UTF-8 first, since text in a code page is hardly ever
/// valid UTF-8.
pub(crate) fn decode_as(bytes: &[u8], code_page: Option<CodePage>) -> Option<String> {
    let read = |encoding: &'static Encoding, body| {
        let text = encoding.decode_without_bom_handling_and_without_replacement(body)?;
        // A wrong encoding shows as NULs, or as control characters that no one types.
        (!text.contains(|c| matches!(c, '\0' | '\u{80}'..='\u{84}' | '\u{86}'..='\u{9f}')))
            .then(|| text.into_owned())
    };
    match Encoding::for_bom(bytes) {
        Some((encoding, mark)) => read(encoding, &bytes[mark..]),
        None => read(UTF_8, bytes).or_else(|| read(code_page?.0, bytes)),
    }
}

/// Why a file cannot be read. The caller names the file.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is a link to nothing; repair it or remove it")]
    BrokenLink,
    #[error("it is not an ordinary file")]
    NotAFile,
    #[error("it is larger than {0}, the limit for such a file")]
    TooLarge(ByteSize),
    #[error("it is not UTF-8 text, from line {0} on; save it again as UTF-8")]
    NotUtf8(usize),
    #[error(
        "it is not UTF-8 text, from line {0} on; save it again as UTF-8, or name its code page in [[data]], \
         such as encoding = \"windows-1252\""
    )]
    NeedsCodePage(usize),
    #[error("it is neither UTF-8 nor {0}; save it again as UTF-8")]
    WrongCodePage(&'static str),
}

pub fn decode(bytes: &[u8]) -> Result<String, ReadError> {
    decode_as(bytes, None).ok_or_else(|| ReadError::NotUtf8(first_undecodable_line(bytes)))
}

/// Counted from 1.
fn first_undecodable_line(bytes: &[u8]) -> usize {
    bytes.split(|&byte| byte == b'\n').position(|line| decode_as(line, None).is_none()).unwrap_or(0) + 1
}

/// Reads a regular file of at most `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, ReadError> {
    match fs::metadata(path) {
        Err(_) if path.is_symlink() => Err(ReadError::BrokenLink),
        Err(error) => Err(error.into()),
        Ok(file) if !file.is_file() => Err(ReadError::NotAFile),
        Ok(file) if file.len() > limit => Err(ReadError::TooLarge(ByteSize(limit))),
        Ok(_) => Ok(fs::read(path)?),
    }
}

pub(crate) fn read(path: &Path, limit: u64) -> Result<String, ReadError> {
    decode(&read_bytes(path, limit)?)
}

/// Reads a text file of a `[[data]]` table, which can name a code page.
pub(crate) fn read_as(path: &Path, limit: u64, code_page: Option<CodePage>) -> Result<String, ReadError> {
    let bytes = read_bytes(path, limit)?;
    decode_as(&bytes, code_page).ok_or_else(|| match code_page {
        Some(page) => ReadError::WrongCodePage(page.0.name()),
        None => ReadError::NeedsCodePage(first_undecodable_line(&bytes)),
    })
}

/// The trimmed lines that are not blank, with any kind of line end.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty())
}
