use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::Blob;

/// Adds up the progress of concurrent transfers, any of which may start over.
pub struct Tally {
    pub total_bytes: u64,
    done: Mutex<(u64, HashMap<Blob, u64>)>,
}

impl Tally {
    pub fn new(blobs: impl IntoIterator<Item = Blob>) -> Self {
        let each: HashMap<_, _> = blobs.into_iter().map(|blob| (blob, 0)).collect();
        Self {
            total_bytes: each.keys().fold(0, |sum, blob| sum.saturating_add(blob.size)),
            done: Mutex::new((0, each)),
        }
    }

    /// Records that `bytes` of `blob` are done, and returns the bytes done of all blobs.
    pub fn advance(&self, blob: &Blob, bytes: u64) -> u64 {
        let (sum, each) = &mut *self.done.lock().unwrap_or_else(PoisonError::into_inner);
        let before = each.insert(*blob, bytes).unwrap_or(0);
        *sum = sum.saturating_add(bytes).saturating_sub(before);
        *sum
    }
}
