//! Pairs each image with its loss mask.

use std::collections::HashMap;
use std::path::PathBuf;

use coord_blobs::Blob;

use super::findings::{Findings, Warning};
use super::inspect::{self, InspectedImage, Progress};
use super::listing::{Entry, Listing};
use super::{DatasetError, Overlay, naming};
use crate::{DataSource, Mask};

pub(super) struct Masks {
    /// Each image's mask, in the order of the images.
    pub each: Vec<Option<(Blob, PathBuf)>>,
    pub listing: Option<Listing>,
}

pub(super) fn find(
    source: &DataSource,
    images: &[InspectedImage],
    overlay: &Overlay,
    progress: Progress,
    findings: &mut Findings,
) -> Result<Masks, DatasetError> {
    let located = |mask: &InspectedImage| (mask.facts.file, mask.entry.path.clone());
    let Some(Mask::Folder(folder)) = &source.mask else {
        if source.mask.is_some() && images.iter().all(|image| image.facts.is_opaque) {
            findings.warn(Warning::NothingMasked, source.images.display());
        }
        let own = |image: &InspectedImage| {
            (source.mask.is_some() && !image.facts.is_opaque).then(|| located(image))
        };
        return Ok(Masks { each: images.iter().map(own).collect(), listing: None });
    };
    let listing = Listing::of(folder, source, &[])?;
    let files = Vec::from_iter(
        listing.entries.iter().filter(|entry| naming::has_image_extension(&entry.relative_path)),
    );
    let stem = |entry: &Entry| naming::key(naming::split(&entry.relative_path).0);
    let masks: HashMap<_, _> = inspect::all(&files, overlay, progress, findings)
        .into_iter()
        .map(|mask| (stem(mask.entry), mask))
        .collect();
    let aspect = |inspected: &InspectedImage| {
        f64::from(inspected.facts.dimensions.0) / f64::from(inspected.facts.dimensions.1)
    };
    let pair = |image: &InspectedImage| {
        let own = stem(image.entry);
        match masks.get(&own).or_else(|| masks.get(naming::file_name(&own))) {
            None => findings.reject_file(
                image.entry,
                format!("it has no mask; put an image with its name into {}", folder.display()),
            ),
            Some(mask) if (aspect(mask) / aspect(image) - 1.0).abs() > 0.02 => {
                let ((width, height), (own_width, own_height)) =
                    (mask.facts.dimensions, image.facts.dimensions);
                findings.reject_file(mask.entry, format!("it is {width}x{height}, and its image {own_width}x{own_height}; give it the same shape"));
            }
            Some(mask) => return Some(located(mask)),
        }
        None
    };
    Ok(Masks { each: images.iter().map(pair).collect(), listing: Some(listing) })
}
