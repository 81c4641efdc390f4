//! Finds a folder's images and their captions, and checks them all before any device is used.

mod archive;
mod captions;
mod findings;
mod inspect;
mod listing;
mod masks;
mod metadata;
mod naming;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use archive::ArchiveError;
pub use captions::CaptionOrigin;
use captions::Captions;
use coord_blobs::Blob;
use findings::{Findings, Warning};
use inspect::InspectedImage;
pub use inspect::Progress;
use listing::{Listing, MAX_FILES};
use naming::Concept;

use crate::DataSource;
use crate::settings::Count;

const MAX_IMAGES: usize = 500_000;

#[derive(Debug, PartialEq)]
pub struct ScannedImage {
    pub path: PathBuf,
    /// The folder's name and the path within it.
    pub name: String,
    pub file: Blob,
    /// The width and height in pixels, after the EXIF orientation is applied.
    pub dimensions: (u32, u32),
    pub caption: String,
    pub origin: CaptionOrigin,
    pub repeats: Count<1, 10_000>,
    pub mask: Option<(Blob, PathBuf)>,
}

#[derive(Debug)]
pub struct Scan {
    pub images: Vec<ScannedImage>,
    pub warnings: Vec<String>,
    /// Every image is in a folder such as `10_sks dog`, and so needs no prompt.
    pub is_named_by_folders: bool,
    /// Keeps alive the temporary folders of unpacked zips.
    _listings: (Listing, Option<Listing>),
}

#[derive(Debug, thiserror::Error)]
pub enum DatasetError {
    #[error("cannot read the image folder {}: {cause}. Paths in job.toml start at its own folder", path.display())]
    Folder { path: PathBuf, cause: std::io::Error },
    #[error("{}: {cause}", path.display())]
    Archive { path: PathBuf, cause: ArchiveError },
    #[error("{}: it has over {MAX_FILES} files; name the folder that the images are in", .0.display())]
    TooManyFiles(PathBuf),
    #[error("{}: it has over {MAX_IMAGES} images; name a folder with fewer", .0.display())]
    TooManyImages(PathBuf),
    #[error("{} holds no images; set `images` to a folder of JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF files", .0.display())]
    Empty(PathBuf),
    #[error("some files cannot be used:\n  {}", .0.join("\n  "))]
    Unusable(Vec<String>),
}

/// Reads a folder or a zip, in the order of the file names. `others` are the job's folders of masks, class
/// images and validation images, which are skipped if they lie within.
pub fn scan(source: &DataSource, others: &[PathBuf], progress: Progress) -> Result<Scan, DatasetError> {
    let listing = Listing::of(&source.images, source, others)?;
    let mut findings = Findings::default();
    let (texts, files): (Vec<_>, Vec<_>) =
        listing.entries.iter().partition(|entry| captions::is_text(entry, source));
    let (off, files): (Vec<_>, Vec<_>) = files
        .into_iter()
        .partition(|entry| listing.concept(entry).is_some_and(|concept| concept.repeats == 0));
    off.into_iter().for_each(|entry| findings.warn(Warning::ZeroRepeats, entry));
    if files.len() > MAX_IMAGES {
        return Err(DatasetError::TooManyImages(source.images.clone()));
    }
    let inspected_images =
        inspect::without_copies(inspect::all(&files, progress, &mut findings), &mut findings);
    let mut captions = Captions::new(source, &texts, &files, &mut findings);
    let masks = masks::find(source, &inspected_images, progress, &mut findings)?;
    let has_concepts = inspected_images.iter().any(|inspected| listing.concept(inspected.entry).is_some());

    let (mut images, mut uncaptioned) = (Vec::new(), Vec::new());
    for (&InspectedImage { entry, file, dimensions, .. }, mask) in inspected_images.iter().zip(masks.each) {
        let concept = listing.concept(entry);
        if has_concepts && concept.is_none() && source.repeats.is_none() {
            findings.warn(Warning::OutsideConcepts, entry);
        }
        let repeats = source
            .repeats
            .or(concept.and_then(|Concept { repeats, .. }| Count::new(repeats)))
            .unwrap_or(Count::of::<1>());
        match captions.of(entry, &listing, &mut findings) {
            Ok(Some((caption, origin))) => {
                let (path, name) = (entry.path.clone(), format!("{}/{}", listing.title, entry.relative_path));
                images.push(ScannedImage { path, name, file, dimensions, caption, origin, repeats, mask });
            }
            Ok(None) => uncaptioned.push(match captions.row_of(entry) {
                Some(place) => format!("{entry} (its text at {place} is empty)"),
                None => entry.to_string(),
            }),
            Err(problem) => findings.problems.push(problem.to_string()),
        }
    }
    let remedy = match captions.has_unread_files {
        true => "no caption file has the `caption_extension`, so correct it or remove it",
        false => "add prompt = \"a photo of ...\" beside `images`, or a .txt file beside each image",
    };
    captions.unused().into_iter().for_each(|entry| findings.warn(Warning::OrphanCaption, entry));
    if let Some(first) = uncaptioned.first() {
        findings
            .problems
            .push(format!("{} of the images, such as {first}, have no caption; {remedy}", uncaptioned.len()));
    }
    if !findings.problems.is_empty() {
        Err(DatasetError::Unusable(findings.problems))
    } else if images.is_empty() {
        Err(DatasetError::Empty(source.images.clone()))
    } else {
        let is_named_by_folders = inspected_images
            .iter()
            .all(|one| listing.concept(one.entry).is_some_and(|concept| !concept.words.is_empty()));
        Ok(Scan {
            images,
            is_named_by_folders,
            warnings: findings.warnings(),
            _listings: (listing, masks.listing),
        })
    }
}
