//! Templates in A1111's syntax: lines with `[name]` and `[filewords]`.

use std::path::{Path, PathBuf};

use super::{MAX_BYTES, Templates, paths};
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

pub(super) fn lines(templates: &Templates, folder: &Path) -> Result<Vec<String>, TemplateError> {
    let set = |starts: [&str; 6], rest: &str| starts.map(|start| format!("{start} {rest}")).to_vec();
    let lines = match templates {
        Templates::Lines(lines) => lines.clone(),
        Templates::Named(name) => match name.as_str() {
            "subject" => set(SUBJECT, "of [name]"),
            "subject_filewords" => set(SUBJECT, &format!("of [name], {FILEWORDS}")),
            "style" => set(STYLE, "in the style of [name]"),
            "style_filewords" => set(STYLE, &format!("of {FILEWORDS}, in the style of [name]")),
            file => {
                let path = paths::resolve(folder, Path::new(file));
                let text =
                    text::read(&path, MAX_BYTES).map_err(|cause| TemplateError::Read { path, cause })?;
                text::lines(&text).map(Into::into).collect()
            }
        },
    };
    if (1..=MAX_LINES).contains(&lines.len()) { Ok(lines) } else { Err(TemplateError::Count) }
}
