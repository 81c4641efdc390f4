//! What a server knows of uploaded files, beyond what their folder shows.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use coord_blobs::Blob;

use super::inspect::Inspection;
use super::listing::Entry;
use super::naming;

#[derive(Default)]
pub struct Overlay {
    /// The content of these files is known, so each is decoded only once however often its folder is read.
    pub blobs: HashMap<PathBuf, Blob>,
    /// By the image's path. These replace caption files and metadata, and an empty one leaves the image without.
    pub captions: HashMap<PathBuf, String>,
    /// By content, and by whether the name is an image's.
    inspections: Mutex<HashMap<(Blob, bool), Inspection>>,
}

impl Overlay {
    pub(super) fn inspection(&self, entry: &Entry, inspect: impl FnOnce() -> Inspection) -> Inspection {
        let Some(&blob) = self.blobs.get(&entry.path) else { return inspect() };
        let key = (blob, naming::has_image_extension(&entry.relative_path));
        let known = || self.inspections.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = known().get(&key).cloned();
        cached.unwrap_or_else(|| {
            let inspection = inspect();
            known().insert(key, inspection.clone());
            inspection
        })
    }
}
