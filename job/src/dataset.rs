//! Finds a folder's pictures and their captions, and checks them all before any device is used.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use coord_blobs::Blob;

use crate::{Mask, picture, text};

/// A file with one of these must be a readable picture; any other is one only if its content says so.
const PICTURE_EXTENSIONS: [&str; 13] =
    ["jpg", "jpeg", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "heic", "heif", "avif", "jxl"];
const CAPTION_EXTENSIONS: [&str; 4] = ["txt", "caption", "TXT", "CAPTION"];
const LITTER: [&str; 4] = ["thumbs.db", "desktop.ini", "__macosx", "@eadir"];
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_CAPTION_BYTES: u64 = 1 << 16;

#[derive(Debug, PartialEq)]
pub struct Found {
    pub path: PathBuf,
    /// The folder's name and the path within it.
    pub name: String,
    pub file: Blob,
    pub caption: String,
}

#[derive(Debug, Default)]
pub struct Scan {
    pub pictures: Vec<Found>,
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum DatasetError {
    #[error(
        "cannot read the picture folder {}: {cause}. Paths in job.toml start at its own folder",
        path.display()
    )]
    Folder { path: PathBuf, cause: std::io::Error },
    #[error(
        "{} holds no pictures; set `images` to a folder of JPEG, PNG, WebP, BMP or TIFF files",
        .0.display()
    )]
    Empty(PathBuf),
    #[error("some files cannot be used:\n  {}", .0.join("\n  "))]
    Unusable(Vec<String>),
    #[error(
        "{count} of the pictures, such as {}, have no caption; add prompt = \"a photo of ...\" beside \
         `images`, or a .txt file beside each picture",
        example.display()
    )]
    NoCaption { count: usize, example: PathBuf },
}

/// Reads a folder and those within it, in the order of their names. `prompt` is for pictures
/// without a caption file.
pub fn scan(folder: &Path, prompt: Option<&str>) -> Result<Scan, DatasetError> {
    let mut files = Vec::new();
    list(folder, &mut HashSet::new(), &mut files)?;
    let title = fs::canonicalize(folder).ok().and_then(|path| path.file_name().map(PathBuf::from));

    let mut scan = Scan::default();
    let (mut problems, mut uncaptioned) = (Vec::new(), Vec::new());
    for path in files.into_iter().filter(|path| !has_extension(path, &CAPTION_EXTENSIONS)) {
        match read_picture(&path).and_then(|file| Ok((file, read_caption(&path, &mut scan.warnings)?))) {
            Err(problem) => problems.push(problem),
            Ok((None, _)) => {
                scan.warnings.push(format!("{} is not a picture, and is left out", path.display()))
            }
            Ok((Some(file), caption)) => match caption.or(prompt.map(str::to_owned)) {
                None => uncaptioned.push(path),
                Some(caption) => {
                    let name =
                        title.clone().unwrap_or_default().join(path.strip_prefix(folder).unwrap_or(&path));
                    let name = name.iter().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/");
                    scan.pictures.push(Found { path, name, file, caption });
                }
            },
        }
    }
    if !problems.is_empty() {
        Err(DatasetError::Unusable(problems))
    } else if let Some(example) = uncaptioned.first() {
        Err(DatasetError::NoCaption { count: uncaptioned.len(), example: example.clone() })
    } else if scan.pictures.is_empty() {
        Err(DatasetError::Empty(folder.to_owned()))
    } else {
        Ok(scan)
    }
}

/// The mask of a picture that was found in `folder`, and where it is.
pub fn find_mask(found: &Found, folder: &Path, mask: &Mask) -> Result<(Blob, PathBuf), DatasetError> {
    let Mask::Folder(masks) = mask else { return Ok((found.file, found.path.clone())) };
    let twin = masks.join(found.path.strip_prefix(folder).unwrap_or(&found.path));
    let path =
        PICTURE_EXTENSIONS.iter().map(|extension| twin.with_extension(extension)).find(|path| path.exists());
    let blob = path
        .as_deref()
        .map(read_picture)
        .transpose()
        .map_err(|problem| DatasetError::Unusable(vec![problem]))?;
    let missing =
        || format!("{} has no mask, such as {}", found.path.display(), twin.with_extension("png").display());
    blob.flatten().zip(path).ok_or_else(|| DatasetError::Unusable(vec![missing()]))
}

fn list(folder: &Path, visited: &mut HashSet<PathBuf>, files: &mut Vec<PathBuf>) -> Result<(), DatasetError> {
    let unreadable = |cause| DatasetError::Folder { path: folder.to_owned(), cause };
    // A link may lead back to a folder above it.
    if !visited.insert(fs::canonicalize(folder).map_err(unreadable)?) {
        return Ok(());
    }
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(unreadable)?;
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        if name.starts_with('.') || name.ends_with(":zone.identifier") || LITTER.contains(&name.as_str()) {
            continue;
        }
        if path.is_dir() {
            list(&path, visited, files)?;
        } else {
            files.push(path);
        }
    }
    Ok(())
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}

/// `None` for a file that neither is nor claims to be a picture.
fn read_picture(path: &Path) -> Result<Option<Blob>, String> {
    let claims = has_extension(path, &PICTURE_EXTENSIONS);
    let checked = match text::read_bytes(path, MAX_FILE_BYTES) {
        Ok(bytes) if claims || image::guess_format(&bytes).is_ok() => {
            picture::decode(&bytes).map(|_| Some(Blob::of(&bytes))).map_err(|error| error.to_string())
        }
        Err(problem) if claims => Err(problem),
        _ => Ok(None),
    };
    checked.map_err(|problem| format!("{}: {problem}", path.display()))
}

/// The first line of the picture's caption file that is not blank.
fn read_caption(picture: &Path, warnings: &mut Vec<String>) -> Result<Option<String>, String> {
    let mut paths = CAPTION_EXTENSIONS.iter().map(|extension| picture.with_extension(extension));
    let Some(path) = paths.find(|path| path.exists()) else { return Ok(None) };
    let text = text::read(&path, MAX_CAPTION_BYTES);
    let text = text.map_err(|problem| format!("{}: {problem}", path.display()))?;
    let mut lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
    let caption = lines.next().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    if caption.is_none() {
        warnings.push(format!("{} is empty, so its picture takes the prompt", path.display()));
    } else if lines.next().is_some() {
        warnings.push(format!("{} has several lines, and only the first is used", path.display()));
    }
    Ok(caption)
}

#[cfg(test)]
mod tests {
    use image::RgbImage;

    use super::*;
    use crate::picture::tests::png;

    fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            let path = root.path().join("dog").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        root
    }

    #[test]
    fn pictures_are_found_by_content_and_take_their_caption_or_the_prompt() {
        let picture = &png(RgbImage::new(4, 4));
        let root = folder(&[
            ("a.JPG", picture),
            ("a.txt", b"\xef\xbb\xbfa\xc2\xa0dog,  asleep \r\n"),
            ("b", picture),
            ("more/c.png", picture),
            ("more/c.caption", b"\n"),
            ("._a.JPG", b"resource fork"),
            ("Thumbs.db", b"litter"),
            ("notes.pdf", b"%PDF"),
        ]);
        let scan = scan(&root.path().join("dog"), Some("sks")).unwrap();
        let found: Vec<_> = scan.pictures.iter().map(|found| (&*found.name, &*found.caption)).collect();
        assert_eq!(found, [("dog/a.JPG", "a dog, asleep"), ("dog/b", "sks"), ("dog/more/c.png", "sks")]);
        assert!(matches!(&scan.warnings[..], [a, b] if a.contains("c.caption") && b.contains("notes.pdf")));
    }

    #[test]
    fn every_unusable_file_is_named_at_once() {
        let picture = &png(RgbImage::new(4, 4));
        let root =
            folder(&[("a.png", &picture[..40]), ("b.heic", b"?"), ("c.png", picture), ("c.txt", b"caf\xe9")]);
        let error = scan(&root.path().join("dog"), Some("sks")).unwrap_err().to_string();
        for expected in ["a.png: it is damaged", "b.heic: it is not a JPEG", "c.txt: it is not UTF-8"] {
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_picture_with_no_caption_and_no_prompt_is_an_error() {
        let root = folder(&[("a.png", &png(RgbImage::new(4, 4)))]);
        assert!(matches!(scan(root.path(), None), Err(DatasetError::NoCaption { count: 1, .. })));
    }
}
