//! Finds a folder's images and their captions, and checks them all before any device is used.

mod archive;
mod captions;
mod findings;
mod inspect;
mod listing;
mod masks;
mod metadata;
mod naming;
mod overlay;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use archive::{ArchiveError, for_each_member, safe_path};
pub use captions::CaptionOrigin;
use captions::Captions;
pub(crate) use captions::normalize;
use coord_blobs::Blob;
pub use findings::Problem;
use findings::{Findings, Warning};
pub use inspect::Progress;
use inspect::{ImageFacts, InspectedImage};
use listing::{Listing, MAX_FILES};
use naming::Concept;
pub use overlay::Overlay;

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
    /// The image's caption files, or `None` if it has a row of the metadata, which takes their place.
    pub caption_files: Option<Vec<PathBuf>>,
    pub repeats: Count<1, 10_000>,
    pub mask: Option<(Blob, PathBuf)>,
}

#[derive(Debug)]
pub struct Scan {
    pub images: Vec<ScannedImage>,
    pub warnings: Vec<String>,
    /// Why the folder cannot be trained on. It is empty after [`scan`].
    pub problems: Vec<Problem>,
    /// The same for the images that have no caption.
    uncaptioned: Option<String>,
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
    let scan = survey(source, others, &Overlay::default(), progress)?;
    if !scan.problems.is_empty() || scan.uncaptioned.is_some() {
        Err(DatasetError::Unusable(
            scan.problems.into_iter().map(|problem| problem.text).chain(scan.uncaptioned).collect(),
        ))
    } else if scan.images.is_empty() {
        Err(DatasetError::Empty(source.images.clone()))
    } else {
        Ok(scan)
    }
}

/// Like [`scan`], but a file that cannot be used is no error, and an image may lack a caption.
pub fn survey(
    source: &DataSource,
    others: &[PathBuf],
    overlay: &Overlay,
    progress: Progress,
) -> Result<Scan, DatasetError> {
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
        inspect::without_copies(inspect::all(&files, overlay, progress, &mut findings), &mut findings);
    let mut captions = Captions::new(source, &texts, &files, &mut findings);
    let masks = masks::find(source, &inspected_images, overlay, progress, &mut findings)?;
    let has_concepts = inspected_images.iter().any(|inspected| listing.concept(inspected.entry).is_some());

    let (mut images, mut uncaptioned) = (Vec::new(), Vec::new());
    for (&InspectedImage { entry, facts: ImageFacts { file, dimensions, .. } }, mask) in
        inspected_images.iter().zip(masks.each)
    {
        let concept = listing.concept(entry);
        if has_concepts && concept.is_none() && source.repeats.is_none() {
            findings.warn(Warning::OutsideConcepts, entry);
        }
        let repeats = source
            .repeats
            .or(concept.and_then(|Concept { repeats, .. }| Count::new(repeats)))
            .unwrap_or(Count::of::<1>());
        let caption_files = captions.files_of(entry);
        let edited = overlay.captions.get(&entry.path).map(String::as_str);
        let found = match captions.of(entry, edited, &listing, &mut findings) {
            Ok(None) => {
                uncaptioned.push(match captions.row_of(entry) {
                    Some(place) => format!("{entry} (its text at {place} is empty)"),
                    None => entry.to_string(),
                });
                None
            }
            Ok(found) => found,
            Err(problem) => {
                findings.problems.push(Problem { file: Some(entry.path.clone()), text: problem.to_string() });
                None
            }
        };
        let (caption, origin) = found.unwrap_or((String::new(), CaptionOrigin::Missing));
        let (path, name) = (entry.path.clone(), format!("{}/{}", listing.title, entry.relative_path));
        images.push(ScannedImage {
            path,
            name,
            file,
            dimensions,
            caption,
            origin,
            caption_files,
            repeats,
            mask,
        });
    }
    let remedy = match captions.has_unread_files {
        true => "no caption file has the `caption_extension`, so correct it or remove it",
        false => {
            "add prompt = \"a photo of ...\" beside `images`, or a .txt file beside each image, which `coord caption` can write"
        }
    };
    captions.unused().into_iter().for_each(|entry| findings.warn(Warning::OrphanCaption, entry));
    let uncaptioned = uncaptioned.first().map(|first| {
        format!("{} of the images, such as {first}, have no caption; {remedy}", uncaptioned.len())
    });
    let is_named_by_folders = inspected_images
        .iter()
        .all(|one| listing.concept(one.entry).is_some_and(|concept| !concept.words.is_empty()));
    Ok(Scan {
        images,
        is_named_by_folders,
        uncaptioned,
        problems: std::mem::take(&mut findings.problems),
        warnings: findings.warnings(),
        _listings: (listing, masks.listing),
    })
}
