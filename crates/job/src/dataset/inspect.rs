//! Checks and hashes images by decoding each once, a few at a time. It keeps no pixels.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};

use coord_blobs::Blob;
use rayon::prelude::*;

use super::findings::{Findings, Warning};
use super::listing::Entry;
use super::{Overlay, naming};
use crate::images::{self, DecodeError, Format};
use crate::{ReadError, text};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// Each thread holds a decoded image in memory.
const MAX_THREADS: usize = 8;
/// The mean difference in levels that a copy may have. It allows for a converter that drops the colour profile.
const MAX_COPY_DIFFERENCE: u32 = 12;

/// Called with the number of files that are done, and their total.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

pub(super) struct InspectedImage<'a> {
    pub entry: &'a Entry,
    pub facts: ImageFacts,
}

/// `None` for a file that has neither the content nor the extension of an image.
pub(super) type Inspection = Result<Option<ImageFacts>, String>;

#[derive(Clone, Copy)]
pub(super) struct ImageFacts {
    pub file: Blob,
    pub dimensions: (u32, u32),
    pub is_opaque: bool,
    has_bad_profile: bool,
    lacks_end_marker: bool,
    format: Option<Format>,
    fingerprint: [u8; 48],
}

#[derive(Debug, thiserror::Error)]
enum InspectError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("it is empty; copy it again or move it away")]
    Empty,
    #[error("it is a Git LFS pointer; run `git lfs pull`")]
    LfsPointer,
}

/// Returns the files that are valid images, and reports the others to `findings`.
pub(super) fn all<'a>(
    files: &[&'a Entry],
    overlay: &Overlay,
    progress: Progress,
    findings: &mut Findings,
) -> Vec<InspectedImage<'a>> {
    let done = AtomicUsize::new(0);
    let counted = |entry: &&'a Entry| {
        let outcome = overlay.inspection(entry, || one(entry).map_err(|error| error.to_string()));
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, files.len());
        outcome
    };
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let outcomes: Vec<_> = match rayon::ThreadPoolBuilder::new().num_threads(threads).build() {
        Ok(pool) => pool.install(|| files.par_iter().map(counted).collect()),
        Err(_) => files.iter().map(counted).collect(),
    };
    let mut inspected_images = Vec::new();
    for (entry, outcome) in files.iter().zip(outcomes) {
        match outcome {
            Err(problem) => findings.reject_file(entry, problem),
            Ok(None) => findings.warn(Warning::NotAnImage, entry),
            Ok(Some(_)) if entry.relative_path.ends_with("-masklabel.png") => {
                findings.warn(Warning::OtherToolsMask, entry)
            }
            Ok(Some(facts)) => {
                if facts.has_bad_profile {
                    findings.warn(Warning::BadProfile, entry);
                }
                if facts.lacks_end_marker {
                    findings.warn(Warning::NoEndMarker, entry);
                }
                inspected_images.push(InspectedImage { entry, facts });
            }
        }
    }
    inspected_images
}

/// Phones export a HEIC photo together with a JPEG of the same name, which would double its weight. The copy is
/// left out, unless it has more pixels.
pub(super) fn without_copies<'a>(
    mut images: Vec<InspectedImage<'a>>,
    findings: &mut Findings,
) -> Vec<InspectedImage<'a>> {
    let stem = |image: &InspectedImage| naming::key(naming::split(&image.entry.relative_path).0);
    let of_format = |format| images.iter().filter(move |image| image.facts.format == Some(format));
    let originals: HashMap<_, _> = of_format(Format::Heif).map(|image| (stem(image), image)).collect();
    let mut left_out = HashSet::new();
    for jpeg in of_format(Format::Jpeg) {
        let Some(&original) = originals.get(&stem(jpeg)) else { continue };
        let difference: u32 = original
            .facts
            .fingerprint
            .iter()
            .zip(jpeg.facts.fingerprint)
            .map(|(a, b)| u32::from(a.abs_diff(b)))
            .sum();
        if difference <= MAX_COPY_DIFFERENCE * jpeg.facts.fingerprint.len() as u32 {
            let pixels = |image: &InspectedImage| {
                u64::from(image.facts.dimensions.0) * u64::from(image.facts.dimensions.1)
            };
            let copy = if pixels(jpeg) > pixels(original) { original } else { jpeg };
            findings.warn(Warning::Copy, copy.entry);
            left_out.insert(&copy.entry.path);
        }
    }
    images.retain(|image| !left_out.contains(&image.entry.path));
    images
}

fn one(entry: &Entry) -> Result<Option<ImageFacts>, InspectError> {
    let mut head = Vec::new();
    // Opening a named pipe would block for ever.
    if entry.path.is_file() {
        File::open(&entry.path)
            .and_then(|file| file.take(Format::HEAD).read_to_end(&mut head))
            .map_err(ReadError::Io)?;
    }
    if Format::of(&head).is_none() && !naming::has_image_extension(&entry.relative_path) {
        return Ok(None);
    }
    let bytes = text::read_bytes(&entry.path, MAX_FILE_BYTES)?;
    if bytes.is_empty() {
        return Err(InspectError::Empty);
    } else if bytes.starts_with(b"version https://git-lfs") {
        return Err(InspectError::LfsPointer);
    }
    let decoded = images::decode(&bytes)?;
    let (dimensions, is_opaque) = (decoded.dimensions(), decoded.is_opaque());
    Ok(Some(ImageFacts {
        file: Blob::of(&bytes),
        dimensions,
        is_opaque,
        has_bad_profile: decoded.has_bad_profile,
        lacks_end_marker: decoded.lacks_end_marker,
        format: Format::of(&head),
        fingerprint: decoded.fingerprint(),
    }))
}
