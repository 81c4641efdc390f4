use std::collections::HashSet;

use crate::quota::Quota;
use crate::{BlobFolder, Digest, FolderError, Limit};

/// A blob folder with a size limit and LRU eviction.
#[derive(Debug)]
pub struct Cache {
    pub folder: BlobFolder,
    quota: Quota,
}

impl Cache {
    pub fn new(folder: BlobFolder, limit: Limit) -> Self {
        let used = folder.list().iter().flatten().map(|entry| entry.blob.size).sum();
        Self { folder, quota: Quota::new(limit, used) }
    }

    /// Reserves space for new blobs, if that needs no eviction.
    pub fn try_reserve(&self, bytes: u64) -> Result<(), FolderError> {
        self.folder.check_space(bytes)?;
        self.quota.try_reserve(bytes)
    }

    /// Evicts stale blobs and as many unpinned ones as it must, and reserves `bytes` for new blobs.
    pub fn collect(&self, pinned: &HashSet<Digest>, bytes: u64) -> Result<(), FolderError> {
        self.folder.remove_leftovers()?;
        for blob in self.quota.choose_evictions(self.folder.list()?, pinned, bytes, self.folder.free_bytes())
        {
            self.folder.remove(&blob)?;
        }
        if bytes == 0 { Ok(()) } else { self.try_reserve(bytes) }
    }
}
