//! Templates in A1111's syntax: lines with `[name]` and `[filewords]`.

use std::path::PathBuf;

use super::MAX_BYTES;
use crate::augmentation::FILEWORDS;
use crate::{ReadError, text};

const MAX_LINES: usize = 1000;
const SUBJECT: [&str; 6] =
    ["a photo", "an image", "a close-up", "a sharp photo", "a snapshot", "a well-lit photo"];
const STYLE: [&str; 6] =
    ["a painting", "an image", "an artwork", "an illustration", "a detailed image", "a scene"];

#[derive(Debug, thiserror::Error)]
pub(super) enum TemplateError {
    #[error(
        "cannot read {}: {cause}. coord's own sets are subject, style, subject_filewords and style_filewords",
        path.display()
    )]
    Read { path: PathBuf, cause: ReadError },
    #[error("give from 1 to {MAX_LINES} templates")]
    Count,
}

/// The lines of one of coord's own template sets, or `None` if `name` is the path of a file.
pub(super) fn built_in(name: &str) -> Option<Vec<String>> {
    let set = |starts: [&str; 6], rest: &str| Some(starts.map(|start| format!("{start} {rest}")).to_vec());
    match name.to_lowercase().as_str() {
        "subject" => set(SUBJECT, "of [name]"),
        "subject_filewords" => set(SUBJECT, &format!("of [name], {FILEWORDS}")),
        "style" => set(STYLE, "in the style of [name]"),
        "style_filewords" => set(STYLE, &format!("of {FILEWORDS}, in the style of [name]")),
        _ => None,
    }
}

pub(super) fn read(path: PathBuf) -> Result<Vec<String>, TemplateError> {
    let text = text::read(&path, MAX_BYTES).map_err(|cause| TemplateError::Read { path, cause })?;
    Ok(text::lines(&text).map(Into::into).collect())
}

pub(super) fn check_count(lines: Vec<String>) -> Result<Vec<String>, TemplateError> {
    if (1..=MAX_LINES).contains(&lines.len()) { Ok(lines) } else { Err(TemplateError::Count) }
}
