//! Lists the files of a folder or a zip, without junk files.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use tempfile::TempDir;

use super::naming::{self, Concept};
use super::{DatasetError, archive};
use crate::FOLDER_INDEX;
use crate::{DataSource, text};

pub(super) const MAX_FILES: usize = 1_000_000;

#[derive(Debug)]
pub(super) struct Entry {
    pub path: PathBuf,
    /// The path relative to the dataset's folder, joined by `/`.
    pub relative_path: String,
    source: Arc<Path>,
}

/// Shows the path that the user knows, which for a zip is not the temporary one.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.source.join(&self.relative_path).display().to_string();
        f.write_str(&shown.replace(char::is_control, "?"))
    }
}

#[derive(Debug)]
pub(super) struct Listing {
    pub title: String,
    pub entries: Vec<Entry>,
    /// The names of files and folders that are in an unknown code page.
    undecoded: HashSet<String>,
    _unpacked: Option<TempDir>,
}

impl Listing {
    pub fn of(path: &Path, options: &DataSource, others: &[PathBuf]) -> Result<Self, DatasetError> {
        let unreadable = |path: &Path, cause| DatasetError::Folder { path: path.to_owned(), cause };
        let whole = coord_platform::resolve(path).map_err(|cause| unreadable(path, cause))?;
        let bad_zip = |cause| DatasetError::Archive { path: path.to_owned(), cause };
        let mut undecoded = HashSet::new();
        let unpacked = whole
            .is_file()
            .then(|| archive::unpack(path, options.encoding, &mut undecoded))
            .transpose()
            .map_err(bad_zip)?;
        let named = if path.file_name().is_some() { path } else { &whole };
        let title = if unpacked.is_some() { named.file_stem() } else { named.file_name() };
        // A zip that another program has unpacked can leave names in a code page.
        let mut decode = |name: &OsStr| {
            let decoded = name
                .to_str()
                .map(|name| coord_platform::System::THIS.decode_name(name))
                .or_else(|| text::decode_as(name.as_encoded_bytes(), options.encoding));
            decoded.unwrap_or_else(|| {
                undecoded.insert(name.to_string_lossy().into());
                name.to_string_lossy().into()
            })
        };
        let title = decode(title.unwrap_or_default());
        let (source, mut entries) = (Arc::<Path>::from(path), Vec::new());

        // Folders are visited once, since a link may lead back to a parent. `others` count as visited.
        let mut visited: HashSet<_> = others
            .iter()
            .filter_map(|other| coord_platform::resolve(other).ok())
            .filter(|other| *other != whole)
            .collect();
        let mut folders = vec![(unpacked.as_ref().map_or(path, TempDir::path).to_owned(), String::new())];
        while let Some((folder, prefix)) = folders.pop() {
            if !visited.insert(coord_platform::resolve(&folder).map_err(|cause| unreadable(&folder, cause))?)
            {
                continue;
            }
            let children = fs::read_dir(&folder).and_then(|children| {
                children.take(MAX_FILES + 1).map(|child| Ok(child?.file_name())).collect()
            });
            let mut names: Vec<_> = children.map_err(|cause| unreadable(&folder, cause))?;
            names.sort_by(|a, b| b.cmp(a));
            for name in names.into_iter().filter(|name| !naming::is_junk(&name.to_string_lossy())) {
                let (path, relative_path) = (folder.join(&name), format!("{prefix}{}", decode(&name)));
                if !path.is_dir() {
                    entries.push(Entry { path, relative_path, source: source.clone() });
                } else if options.subfolders && !holds_results(&path) && !path.join(FOLDER_INDEX).is_file() {
                    folders.push((path, relative_path + "/"));
                }
            }
            if entries.len() + visited.len() > MAX_FILES {
                return Err(DatasetError::TooManyFiles(path.to_owned()));
            }
        }
        entries.sort_by_cached_key(|entry| (naming::key(&entry.relative_path), entry.path.clone()));
        Ok(Self { title, entries, undecoded, _unpacked: unpacked })
    }

    /// Whether `words` come from a name in the path of `entry` that could not be decoded.
    pub fn is_garbled(&self, entry: &Entry, words: &str) -> bool {
        let mut names = entry.relative_path.split('/').chain([self.title.as_str()]);
        !words.is_ascii() && names.any(|name| name.contains(words) && self.undecoded.contains(name))
    }

    /// The innermost kohya concept folder that holds `entry`.
    pub fn concept<'a>(&'a self, entry: &'a Entry) -> Option<Concept<'a>> {
        entry.relative_path.rsplit('/').skip(1).chain([self.title.as_str()]).find_map(Concept::of)
    }
}

/// Whether this is a results folder. A job that is run among its images must not train on its own samples the
/// next time.
fn holds_results(folder: &Path) -> bool {
    folder.join(".coord").is_dir() || folder.join("report.json").is_file() && folder.join("samples").is_dir()
}
