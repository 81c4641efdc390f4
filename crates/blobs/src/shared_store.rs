//! Blobs in an object store that several coordinators share. Only the leader writes to it, so it lists the
//! store once and then keeps an index in memory.

use std::collections::{HashMap, HashSet};
use std::env;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use coord_proto::{printable, root_cause};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart};

use crate::chunks::chunks;
use crate::error::io_error;
use crate::quota::Quota;
use crate::{Blob, BlobFolder, Digest, Entry, FolderError, Limit};

/// S3 allows 10,000 parts in an upload, which limits a blob to about 160 GiB.
const PART_BYTES: usize = 16 << 20;
const PARALLEL_PARTS: usize = 4;
/// Where coord's defaults differ from object_store's. Its limit of 30 s for a whole request would cut off a
/// model's download, so only a read that stalls times out.
const S3_DEFAULTS: [(&str, &str); 3] =
    [("AWS_ALLOW_HTTP", "true"), ("AWS_TIMEOUT", "365days"), ("AWS_READ_TIMEOUT", "60s")];
/// reqwest's read timeout runs from a request's start until its answer begins, so it covers a whole upload. This
/// one lets the parts of two blobs leave at 0.3 Mbit/s.
const UPLOAD_TIMEOUT: &str = "1h";

/// The value of `--blobs`: `s3://BUCKET/PREFIX` with the `AWS_*` variables, or a shared folder.
#[derive(Clone, Debug)]
pub struct ArchiveLocation {
    store: Arc<dyn ObjectStore>,
    /// The same store, with more patience.
    uploads: Arc<dyn ObjectStore>,
    prefix: Path,
    url: String,
}

#[derive(Debug, thiserror::Error)]
pub enum LocationError {
    #[error("write s3://BUCKET/PREFIX, or the path of a shared folder")]
    Scheme,
    #[error("the folder {0} is not there; make it first")]
    NoFolder(String),
    #[error(transparent)]
    Prefix(#[from] object_store::path::Error),
    #[error(transparent)]
    Settings(#[from] object_store::Error),
}

impl std::str::FromStr for ArchiveLocation {
    type Err = LocationError;

    fn from_str(url: &str) -> Result<Self, LocationError> {
        let ([store, uploads], prefix): ([Arc<dyn ObjectStore>; 2], _) =
            match url.split_once("://").unwrap_or(("file", url)) {
                ("s3", place) => {
                    let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
                    let builder = s3_bucket(bucket)?;
                    let patient = builder
                        .clone()
                        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), UPLOAD_TIMEOUT);
                    ([Arc::new(builder.build()?), Arc::new(patient.build()?)], prefix)
                }
                ("file", folder) => {
                    let store = LocalFileSystem::new_with_prefix(folder);
                    let store = Arc::new(store.map_err(|_| LocationError::NoFolder(folder.into()))?);
                    ([store.clone(), store], "")
                }
                _ => return Err(LocationError::Scheme),
            };
        Ok(Self { store, uploads, prefix: Path::parse(prefix)?, url: url.into() })
    }
}

fn s3_bucket(name: &str) -> object_store::Result<AmazonS3Builder> {
    let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(30), ..Default::default() };
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry);
    // `with_client_options` would discard variables such as `AWS_PROXY_URL`, so these are set one by one.
    for (variable, value) in S3_DEFAULTS.into_iter().filter(|(variable, _)| env::var(variable).is_err()) {
        builder = builder.with_config(variable.to_ascii_lowercase().parse()?, value);
    }
    Ok(builder)
}

impl std::fmt::Display for ArchiveLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.url)
    }
}

impl ArchiveLocation {
    fn failed(&self) -> impl Fn(object_store::Error) -> FolderError {
        |cause| FolderError::Archive { url: self.url.clone(), cause: summarize(&cause) }
    }

    /// Fails if the store cannot be reached, or refuses the credentials.
    pub async fn check(&self) -> Result<(), FolderError> {
        self.store.list(Some(&self.prefix)).try_next().await.map(drop).map_err(self.failed())
    }

    fn path(&self, blob: &Blob) -> Path {
        self.prefix.clone().join(blob.sha256.to_string())
    }
}

/// The server's own message if it sent one, without the XML and the chain of errors around it.
fn summarize(error: &object_store::Error) -> String {
    let cause = root_cause(error);
    let message = cause.split_once("<Message>").and_then(|(_, rest)| rest.split_once("</Message>"));
    printable(message.map_or(&*cause, |(message, _)| message).trim_end_matches('.'))
}

pub(crate) struct Archive {
    location: ArchiveLocation,
    last_used: Mutex<HashMap<Blob, SystemTime>>,
    pub quota: Quota,
}

impl Archive {
    pub async fn open(location: ArchiveLocation, limit: Limit) -> Result<Self, FolderError> {
        let listed =
            location.store.list_with_delimiter(Some(&location.prefix)).await.map_err(location.failed())?;
        let entry = |object: object_store::ObjectMeta| {
            let sha256 = object.location.filename()?.parse().ok()?;
            Some((Blob { sha256, size: object.size }, object.last_modified.into()))
        };
        let last_used: HashMap<Blob, _> = listed.objects.into_iter().filter_map(entry).collect();
        let quota = Quota::new(limit, last_used.keys().map(|blob| blob.size).sum());
        Ok(Self { location, last_used: last_used.into(), quota })
    }

    fn index(&self) -> MutexGuard<'_, HashMap<Blob, SystemTime>> {
        self.last_used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the blob is stored. If so, it is marked as recently used.
    pub fn contains(&self, blob: &Blob) -> bool {
        self.index().get_mut(blob).map(|last_used| *last_used = SystemTime::now()).is_some()
    }

    pub fn holds(&self, blob: &Blob) -> bool {
        self.index().contains_key(blob)
    }

    pub async fn upload(&self, blob: &Blob, from: &BlobFolder) -> Result<(), FolderError> {
        let (store, path, file) = (&self.location.uploads, self.location.path(blob), from.path(blob));
        if blob.size <= PART_BYTES as u64 {
            let bytes = tokio::fs::read(&file).await.map_err(io_error(&file))?;
            store.put(&path, bytes.into()).await.map_err(self.location.failed())?;
        } else {
            let upload = store.put_multipart(&path).await.map_err(self.location.failed())?;
            let mut parts = WriteMultipart::new_with_chunk_size(upload, PART_BYTES);
            let copy = async {
                let mut chunks = std::pin::pin!(chunks(&file, 0).await.map_err(io_error(&file))?);
                while let Some(chunk) = chunks.try_next().await.map_err(io_error(&file))? {
                    parts.wait_for_capacity(PARALLEL_PARTS).await.map_err(self.location.failed())?;
                    parts.put(chunk);
                }
                Ok(())
            };
            if let Err(error) = copy.await {
                // The parts of an unfinished upload are billed until it is aborted.
                let _ = parts.abort().await;
                return Err(error);
            }
            parts.finish().await.map_err(self.location.failed())?;
        }
        self.index().insert(*blob, SystemTime::now());
        Ok(())
    }

    /// A blob that turns out to be damaged or missing is removed from the index, so that it can be uploaded
    /// again.
    pub async fn download(&self, blob: &Blob, into: &BlobFolder) -> Result<(), FolderError> {
        let Some(mut incoming) = into.receive(blob).await? else { return Ok(()) };
        let download = async {
            let object = match self.location.store.get(&self.location.path(blob)).await {
                Err(object_store::Error::NotFound { .. }) => return Err(FolderError::Mismatch(blob.sha256)),
                found => found.map_err(self.location.failed())?,
            };
            if object.meta.size != blob.size {
                return Err(FolderError::Mismatch(blob.sha256));
            }
            incoming.restart().await?;
            let mut chunks = object.into_stream();
            while let Some(chunk) = chunks.try_next().await.map_err(self.location.failed())? {
                incoming.write(incoming.received(), &chunk).await?;
            }
            incoming.finish().await
        };
        let outcome = download.await;
        if matches!(outcome, Err(FolderError::Mismatch(_))) {
            self.remove(blob).await?;
        }
        outcome
    }

    pub async fn remove(&self, blob: &Blob) -> Result<(), FolderError> {
        self.index().remove(blob);
        match self.location.store.delete(&self.location.path(blob)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome.map_err(self.location.failed()),
        }
    }

    pub async fn collect(&self, pinned: &HashSet<Digest>, bytes: u64) -> Result<(), FolderError> {
        let entries = self.index().iter().map(|(&blob, &last_used)| Entry { blob, last_used }).collect();
        let evicted = stream::iter(self.quota.choose_evictions(entries, pinned, bytes, u64::MAX));
        evicted.map(Ok).try_for_each_concurrent(16, async |blob| self.remove(&blob).await).await?;
        if bytes == 0 { Ok(()) } else { self.quota.try_reserve(bytes) }
    }
}
