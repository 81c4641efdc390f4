//! What the names of files and folders mean.

use unicode_normalization::UnicodeNormalization;

const LITTER: [&str; 9] = [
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
/// WSL's marks of a download, editors' backups and sidecars, trainers' caches and settings, and notebooks.
const LITTER_ENDINGS: [&str; 10] =
    ["zone.identifier", "~", ".bak", ".xmp", ".aae", ".npz", ".toml", ".ipynb", ".lnk", ".url"];
/// A file with one of these must be a readable image; any other is one only if its content says so.
const IMAGE_EXTENSIONS: [&str; 14] =
    ["jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "heic", "heif", "avif", "jxl"];
/// Above this, a number is a year or a date.
const MOST_REPEATS: u32 = 1000;

pub(super) fn is_litter(name: &str) -> bool {
    let name = name.to_lowercase();
    name.starts_with('.')
        || LITTER.contains(&name.as_str())
        || LITTER_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Names that Windows or macOS would take for one have the same key.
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

pub(super) fn claims_to_be_image(path: &str) -> bool {
    IMAGE_EXTENSIONS.contains(&split(path).1.to_lowercase().as_str())
}

/// What A1111 makes of an image's name when it has no caption.
pub(super) fn words(path: &str) -> &str {
    split(file_name(path)).0.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-').trim()
}

/// A folder that is named as kohya's trainer wants, such as `10_sks dog`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Concept<'a> {
    pub repeats: u32,
    pub words: &'a str,
}

impl<'a> Concept<'a> {
    pub fn of(folder: &'a str) -> Option<Self> {
        let (number, words) = folder.split_once('_')?;
        // `01_beach` counts folders, not repeats.
        let repeats = number
            .parse()
            .ok()
            .filter(|repeats: &u32| *repeats <= MOST_REPEATS && repeats.to_string() == number)?;
        Some(Self { repeats, words: words.trim() })
    }
}
