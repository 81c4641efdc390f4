//! What the names of files and folders mean.

use unicode_normalization::UnicodeNormalization;

const JUNK_NAMES: [&str; 9] = [
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "__macosx",
    "@eadir",
    "__pycache__",
    "$recycle.bin",
    "system volume information",
    "icon\r",
];
/// WSL's download markers, editors' backups and sidecars, trainers' caches and settings, notebooks and
/// shortcuts.
const JUNK_ENDINGS: [&str; 10] =
    ["zone.identifier", "~", ".bak", ".xmp", ".aae", ".npz", ".toml", ".ipynb", ".lnk", ".url"];
/// A file with one of these extensions must be a readable image. Any other file is an image only if its
/// content says so.
const IMAGE_EXTENSIONS: [&str; 14] =
    ["jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "heic", "heif", "avif", "jxl"];
/// A larger number at the start of a folder's name is a year or a date.
const MAX_REPEATS: u32 = 1000;

pub(super) fn is_junk(name: &str) -> bool {
    let name = name.to_lowercase();
    name.starts_with('.')
        || JUNK_NAMES.contains(&name.as_str())
        || JUNK_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Normalizes case and Unicode, so that names which Windows or macOS treat as one are equal.
pub(super) fn key(path: &str) -> String {
    path.nfc().collect::<String>().to_lowercase()
}

/// A path without its extension, and the extension without its dot.
pub(super) fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').filter(|(_, extension)| !extension.contains('/')).unwrap_or((path, ""))
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub(super) fn has_image_extension(path: &str) -> bool {
    IMAGE_EXTENSIONS.contains(&split(path).1.to_lowercase().as_str())
}

/// The caption that A1111 derives from the file name of an image that has none.
pub(super) fn words(path: &str) -> &str {
    split(file_name(path)).0.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-').trim()
}

/// A folder name in kohya's convention of repeats and caption, such as `10_sks dog`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Concept<'a> {
    pub repeats: u32,
    pub words: &'a str,
}

impl<'a> Concept<'a> {
    pub fn of(folder: &'a str) -> Option<Self> {
        let (number, words) = folder.split_once('_')?;
        // In `01_beach` the number orders the folders, and is no repeat count.
        let repeats = number
            .parse()
            .ok()
            .filter(|repeats: &u32| *repeats <= MAX_REPEATS && repeats.to_string() == number)?;
        Some(Self { repeats, words: words.trim() })
    }
}
