//! Keeps a set of blobs within a size by evicting the least recently used.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytesize::ByteSize;

use crate::{Blob, Digest, Entry, FolderError};

/// A blob that has not been used for this long is evicted even when there is room.
const STALE_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub bytes: u64,
    /// A blob that was used this recently is kept, since a job may be about to refer to it.
    pub grace: Duration,
    /// What the error tells the user to do when the limit is reached.
    pub remedy: &'static str,
}

#[derive(Debug)]
pub(crate) struct Quota {
    limit: Limit,
    /// Bytes stored or reserved. It may be too high, since deletions count only when the blobs are next
    /// listed.
    used: AtomicU64,
}

impl Quota {
    pub fn new(limit: Limit, used: u64) -> Self {
        Self { limit, used: used.into() }
    }

    pub fn try_reserve(&self, bytes: u64) -> Result<(), FolderError> {
        let Limit { bytes: limit, remedy, .. } = self.limit;
        let add = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= limit);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map(drop).map_err(|used| {
            FolderError::OverLimit {
                wanted: ByteSize(bytes),
                used: ByteSize(used),
                limit: ByteSize(limit),
                remedy,
            }
        })
    }

    /// Chooses the blobs to evict so that `wanted` more bytes fit, both in the limit and in the `free` bytes
    /// of their disk. It frees a tenth more, so that the next blob does not cause another eviction.
    pub fn choose_evictions(
        &self,
        mut entries: Vec<Entry>,
        pinned: &HashSet<Digest>,
        wanted: u64,
        free: u64,
    ) -> Vec<Blob> {
        let mut used: u64 = entries.iter().map(|entry| entry.blob.size).sum();
        let room = self.limit.bytes.min(used.saturating_add(free));
        let target =
            if used.saturating_add(wanted) > room { (room - room / 10).saturating_sub(wanted) } else { used };
        entries.retain(|entry| !pinned.contains(&entry.blob.sha256));
        entries.sort_by_key(|entry| entry.last_used);
        let should_evict = |entry: &Entry| {
            let idle = entry.last_used.elapsed().unwrap_or_default();
            let is_evicted = idle > STALE_AFTER || (used > target && idle >= self.limit.grace);
            used -= if is_evicted { entry.blob.size } else { 0 };
            is_evicted
        };
        let evicted = entries.into_iter().take_while(should_evict).map(|entry| entry.blob).collect();
        self.used.store(used, Ordering::Relaxed);
        evicted
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    /// Evicts from blobs of 100 bytes, each named by its idle time in tens of hours. Returns the evicted
    /// ones, and whether `wanted` then fits.
    fn evicted(limit: u64, free: u64, wanted: u64) -> (Vec<u8>, bool) {
        let entry = |hours: u8| Entry {
            blob: Blob { sha256: Digest([hours; 32]), size: 100 },
            last_used: SystemTime::now() - Duration::from_secs(3600) * hours.into() * 10,
        };
        let quota = Quota::new(Limit { bytes: limit, grace: Duration::from_secs(600), remedy: "" }, 0);
        let gone = quota.choose_evictions(
            [0, 1, 2, 3, 9, 100].map(entry).into(),
            &[Digest([9; 32])].into(),
            wanted,
            free,
        );
        (gone.iter().map(|blob| blob.sha256.0[0]).collect(), quota.try_reserve(wanted).is_ok())
    }

    #[test]
    fn the_least_recently_used_go_first_and_never_the_pinned_or_the_fresh() {
        assert_eq!(evicted(1000, 1000, 100), (vec![100], true), "the stale one goes anyway");
        assert_eq!(evicted(600, 1000, 100), (vec![100, 3], true));
        assert_eq!(evicted(1000, 0, 100), (vec![100, 3], true), "a full disk is a limit too");
        assert_eq!(evicted(250, 1000, 100), (vec![100, 3, 2, 1], false));
    }
}
