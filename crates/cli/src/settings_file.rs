//! The file in a results folder that has the job's full settings.

use std::fs;
use std::path::Path;

use coord_blobs::Digest;

pub const SETTINGS_FILE: &str = "job-settings.toml";
const CHECKSUM_LINE: &str = "\n# By this checksum coord knows an edited file, which it never overwrites: ";

pub fn with_checksum(settings: &str) -> String {
    format!("{settings}{CHECKSUM_LINE}{:.12}\n", Digest::of(settings).to_string())
}

/// Whether the folder has the file as coord wrote it.
pub fn is_unedited(folder: &Path) -> bool {
    let text = fs::read_to_string(folder.join(SETTINGS_FILE)).unwrap_or_default();
    text.rsplit_once(CHECKSUM_LINE).is_some_and(|(settings, _)| with_checksum(settings) == text)
}
