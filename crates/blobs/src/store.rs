use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use crate::error::io_error;
use crate::shared_store::Archive;
use crate::{ArchiveLocation, Blob, BlobFolder, Cache, Digest, FolderError, Limit};

/// The limit on local copies of a shared store's blobs. None is pinned, since all can be fetched again.
const LOCAL_COPIES: Limit = Limit { bytes: 20 << 30, grace: Duration::from_secs(600), remedy: "" };

/// A coordinator's blobs: in a local folder, or in a shared store with copies cached in the folder.
pub struct BlobStore {
    local: Arc<Cache>,
    shared: Option<Archive>,
}

impl BlobStore {
    pub async fn open(
        folder: BlobFolder,
        shared: Option<ArchiveLocation>,
        limit: Limit,
    ) -> Result<Self, FolderError> {
        let local = Arc::new(Cache::new(folder, if shared.is_some() { LOCAL_COPIES } else { limit }));
        let shared = match shared {
            Some(location) => Some(Archive::open(location, limit).await?),
            None => None,
        };
        Ok(Self { local, shared })
    }

    /// The local folder, which holds a blob after [`Self::fetch`].
    pub fn folder(&self) -> &BlobFolder {
        &self.local.folder
    }

    /// Whether the blob is stored. If so, it is marked as recently used.
    pub fn contains(&self, blob: &Blob) -> bool {
        let is_here = self.folder().touch(blob);
        self.shared.as_ref().map_or(is_here, |shared| shared.contains(blob))
    }

    /// Whether the blob is stored, without marking it as used.
    pub fn holds(&self, blob: &Blob) -> bool {
        self.shared.as_ref().map_or_else(|| self.folder().contains(blob), |shared| shared.holds(blob))
    }

    /// Reads and verifies a blob that is small enough for memory.
    pub async fn read(&self, blob: &Blob) -> Result<Vec<u8>, FolderError> {
        self.fetch(blob).await?;
        let (folder, blob) = (self.folder().clone(), *blob);
        blocking(move || folder.read(&blob)).await
    }

    pub async fn fetch(&self, blob: &Blob) -> Result<(), FolderError> {
        let is_here = self.folder().touch(blob);
        match &self.shared {
            _ if is_here => Ok(()),
            Some(shared) if shared.contains(blob) => {
                self.make_room_for_copy(blob.size).await;
                shared.download(blob, self.folder()).await
            }
            _ => Err(FolderError::Missing(blob.sha256)),
        }
    }

    /// Whether the blob is stored and whole. A damaged one is removed.
    pub async fn verify(&self, blob: &Blob) -> Result<bool, FolderError> {
        // There are two attempts, since the shared store's blob may be intact when the local copy is damaged.
        for _ in 0..2 {
            match self.fetch(blob).await {
                Err(FolderError::Missing(_) | FolderError::Mismatch(_)) => break,
                outcome => outcome?,
            }
            let path = self.folder().path(blob);
            match blocking(move || Blob::of_file(&path)).await {
                Ok(found) if found == *blob => return Ok(true),
                // Any other read error may be temporary, so the file is not deleted.
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(io_error(self.folder().root())(error));
                }
                _ => self.folder().remove(blob)?,
            }
        }
        self.folder().remove(blob).map(|()| false)
    }

    pub async fn put(&self, bytes: Vec<u8>) -> Result<Blob, FolderError> {
        let folder = self.folder().clone();
        let blob = blocking(move || folder.put(&bytes)).await?;
        self.persist(&blob).await.map(|()| blob)
    }

    /// Uploads a blob from the local folder to the shared store, if there is one that lacks it.
    pub async fn persist(&self, blob: &Blob) -> Result<(), FolderError> {
        match &self.shared {
            Some(shared) if !shared.contains(blob) => shared.upload(blob, self.folder()).await,
            _ => Ok(()),
        }
    }

    pub async fn remove(&self, blob: &Blob) -> Result<(), FolderError> {
        if let Some(shared) = &self.shared {
            shared.remove(blob).await?;
        }
        self.folder().remove(blob)
    }

    pub(crate) async fn try_reserve(&self, bytes: u64) -> Result<(), FolderError> {
        let Some(shared) = &self.shared else { return self.local.try_reserve(bytes) };
        self.make_room_for_copy(bytes).await;
        shared.quota.try_reserve(bytes)
    }

    /// Evicts stale blobs and as many unpinned ones as it must, and reserves `bytes` for new blobs.
    pub async fn collect(&self, pinned: HashSet<Digest>, bytes: u64) -> Result<(), FolderError> {
        let Some(shared) = &self.shared else {
            let local = self.local.clone();
            return blocking(move || local.collect(&pinned, bytes)).await;
        };
        shared.collect(&pinned, bytes).await
    }

    /// Errors are ignored: local copies may exceed their limit for a while, and a full disk fails the write
    /// itself.
    async fn make_room_for_copy(&self, bytes: u64) {
        if self.local.try_reserve(bytes).is_err() {
            let local = self.local.clone();
            let _ = blocking(move || local.collect(&HashSet::new(), bytes)).await;
        }
    }
}

/// Runs `work` on a blocking thread. It never returns if the runtime is shutting down, which drops the caller
/// too.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(outcome) => outcome,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_) => std::future::pending().await,
    }
}
