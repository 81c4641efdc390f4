//! Verifies each cached blob before its first use, since a trainer reads weights by offset and cannot notice
//! damage. A blob is hashed once while the agent runs, so later jobs start without reading it.

use std::collections::HashMap;
use std::fs;
use std::sync::Mutex;
use std::time::SystemTime;

use coord_blobs::{Blob, BlobFolder, Digest};

use crate::lock;

/// The blobs that are known to be whole, each with its file's last change at that time.
#[derive(Default)]
pub(crate) struct VerifiedBlobs(Mutex<HashMap<Digest, SystemTime>>);

#[derive(Debug, PartialEq)]
pub(crate) enum Condition {
    Whole,
    Absent,
    /// The blob has been removed, so that it can be fetched again.
    Damaged,
}

fn last_change(folder: &BlobFolder, blob: &Blob) -> Option<SystemTime> {
    coord_platform::last_change(&fs::metadata(folder.path(blob)).ok()?).ok()
}

impl VerifiedBlobs {
    /// Blocks while it hashes. A whole blob is marked as recently used.
    pub fn check(&self, folder: &BlobFolder, blob: &Blob) -> Condition {
        // The lock is held throughout, so that the workers of one agent do not all hash the same model.
        let mut verified = lock(&self.0);
        let Some(changed) = last_change(folder, blob) else { return Condition::Absent };
        if verified.remove(&blob.sha256) != Some(changed) && folder.open_verified(blob).is_err() {
            let _ = folder.remove(blob);
            return Condition::Damaged;
        }
        folder.touch(blob);
        verified.extend(last_change(folder, blob).map(|changed| (blob.sha256, changed)));
        Condition::Whole
    }

    /// Records blobs that have just been downloaded, which verified them.
    pub fn add(&self, folder: &BlobFolder, blobs: &[Blob]) {
        lock(&self.0).extend(blobs.iter().filter_map(|blob| Some((blob.sha256, last_change(folder, blob)?))));
    }

    pub fn forget_all(&self) {
        lock(&self.0).clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_is_hashed_again_only_after_a_change_or_a_failure() {
        let root = tempfile::tempdir().unwrap();
        let (folder, verified) = (BlobFolder::open(root.path()).unwrap(), VerifiedBlobs::default());
        let blob = Blob::of(b"sound");
        assert_eq!(verified.check(&folder, &blob), Condition::Absent);

        // Damage that leaves the file's times as they were shows whether it is read.
        fs::write(folder.path(&blob), b"wound").unwrap();
        verified.add(&folder, &[blob]);
        assert_eq!([(); 2].map(|()| verified.check(&folder, &blob)), [Condition::Whole, Condition::Whole]);
        verified.forget_all();
        assert_eq!([(); 2].map(|()| verified.check(&folder, &blob)), [Condition::Damaged, Condition::Absent]);

        folder.put(b"sound").unwrap();
        assert_eq!(verified.check(&folder, &blob), Condition::Whole);
        let before = last_change(&folder, &blob);
        while last_change(&folder, &blob) == before {
            fs::write(folder.path(&blob), b"wound").unwrap();
        }
        assert_eq!(verified.check(&folder, &blob), Condition::Damaged);
    }
}
