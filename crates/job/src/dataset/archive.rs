//! Unpacks a zip of images into a temporary folder.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use coord_platform::TEMPORARY_FOLDER;
use tempfile::TempDir;
use zip::ZipArchive;
use zip::result::ZipError;

use super::listing::MAX_FILES;
use super::naming;
use crate::text::{self, CodePage};

const MAX_EXPANSION: u64 = 100;
/// A zip may always unpack to this many bytes, since flat artwork compresses far better than photos.
const ALWAYS_ALLOWED_BYTES: u64 = 1 << 30;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "it is neither a folder nor a whole zip ({0}); set `images` to the folder that the images are in"
    )]
    NotAZip(ZipError),
    #[error("it has over {MAX_FILES} files; make one with only the images")]
    TooManyFiles,
    #[error("it would grow over {MAX_EXPANSION} times, to {0}; if that is right, unpack it yourself")]
    TooLarge(ByteSize),
    #[error("there is nowhere to unpack it ({0}); set {TEMPORARY_FOLDER}")]
    NoTempDir(io::Error),
    #[error("it cannot be unpacked here ({0}); unpack it yourself")]
    Unsupported(ZipError),
    #[error("{0:?} in it points outside the zip; make the zip again from the folder")]
    PathTraversal(String),
    #[error("{0:?} in it is not of the size that it claims; make the zip again")]
    WrongSize(String),
    #[error("{name:?} cannot be unpacked into {} ({cause}); make the zip again, or set {TEMPORARY_FOLDER}", folder.display())]
    Extract { name: String, folder: PathBuf, cause: io::Error },
}

/// Adds the names of files and folders that could not be decoded to `undecoded`.
pub(super) fn unpack(
    path: &Path,
    code_page: Option<CodePage>,
    undecoded: &mut HashSet<String>,
) -> Result<TempDir, ArchiveError> {
    let folder = tempfile::tempdir().map_err(ArchiveError::NoTempDir)?;
    let extract = |name: &str, _, content: &mut dyn Read| {
        let target = folder.path().join(coord_platform::System::THIS.encode_path(name));
        fs::create_dir_all(target.parent().unwrap_or(folder.path()))
            .and_then(|()| io::copy(content, &mut File::create_new(&target)?))
            .map_err(|cause| ArchiveError::Extract { name: name.into(), folder: folder.path().into(), cause })
    };
    read_members(path, code_page, undecoded, extract)?;
    Ok(folder)
}

/// Calls `extract` with the [`safe_path`], size and content of each file in a zip. It returns the bytes that it read.
pub fn for_each_member<E: From<ArchiveError>>(
    path: &Path,
    extract: impl FnMut(&str, u64, &mut dyn Read) -> Result<u64, E>,
) -> Result<(), E> {
    read_members(path, None, &mut HashSet::new(), extract)
}

fn read_members<E: From<ArchiveError>>(
    path: &Path,
    code_page: Option<CodePage>,
    undecoded: &mut HashSet<String>,
    mut extract: impl FnMut(&str, u64, &mut dyn Read) -> Result<u64, E>,
) -> Result<(), E> {
    let mut zip = open(path)?;
    for at in 0..zip.len() {
        let member = zip.by_index(at).map_err(ArchiveError::Unsupported)?;
        // Archivers write unmarked UTF-8, or their own code page. A name that cannot be decoded is read as
        // Latin-1, which keeps the order and the pairing of images with captions.
        let raw = member.name_raw();
        let name = text::decode_as(raw, code_page).unwrap_or_else(|| {
            let name = String::from_iter(raw.iter().copied().map(char::from));
            undecoded.extend(
                name.split(['/', '\\']).filter(|part| !part.is_ascii()).map(|part| part.replace(':', "_")),
            );
            name
        });
        let (size, is_folder) = (member.size(), name.ends_with(['/', '\\']));
        let Some(relative_path) = safe_path(&name)?.filter(|_| !is_folder) else { continue };
        if extract(&relative_path, size, &mut member.take(size.saturating_add(1)))? != size {
            return Err(ArchiveError::WrongSize(name).into());
        }
    }
    Ok(())
}

fn open(path: &Path) -> Result<ZipArchive<BufReader<File>>, ArchiveError> {
    let file = File::open(path)?;
    let packed = file.metadata()?.len();
    let mut zip = ZipArchive::new(BufReader::new(file)).map_err(ArchiveError::NotAZip)?;
    if zip.len() > MAX_FILES {
        return Err(ArchiveError::TooManyFiles);
    }
    let unpacked =
        (0..zip.len()).filter_map(|at| Some(zip.by_index_raw(at).ok()?.size())).fold(0, u64::saturating_add);
    if unpacked > packed.saturating_mul(MAX_EXPANSION).max(ALWAYS_ALLOWED_BYTES) {
        return Err(ArchiveError::TooLarge(ByteSize(unpacked)));
    }
    Ok(zip)
}

/// A relative path, joined by `/`, that stays within its folder, or `None` for a junk file.
pub fn safe_path(name: &str) -> Result<Option<String>, ArchiveError> {
    let parts: Vec<_> = name.split(['/', '\\']).filter(|part| !["", "."].contains(part)).collect();
    if parts.iter().any(|part| *part == ".." || part.ends_with(':')) {
        return Err(ArchiveError::PathTraversal(name.into()));
    }
    let is_wanted = !parts.is_empty() && !parts.iter().copied().any(naming::is_junk);
    Ok(is_wanted.then(|| parts.join("/").replace(':', "_")))
}
