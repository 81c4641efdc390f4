//! The client of the `Blobs` gRPC service.

use std::iter;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use backon::Retryable;
use coord_proto::v1::{BlobStatus, GetRequest, PutRequest, StatRequest};
use coord_proto::{Connection, RETRY_PATIENCE, RETRY_PAUSE, explain, is_transient};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::chunks::chunks;
use crate::error::io_error;
use crate::folder::Incoming;
use crate::{Blob, BlobFolder, FolderError};

/// Enough concurrent transfers to hide the round trips of many small files.
const PARALLEL_TRANSFERS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Local(#[from] FolderError),
    #[error("{}", explain(.0))]
    Remote(Status),
}

impl TransferError {
    /// Whether a retry may succeed once the coordinator is back, or its store has room.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Remote(status) if is_transient(status)) || self.is_full()
    }

    pub fn is_full(&self) -> bool {
        matches!(self, Self::Remote(status) if status.code() == tonic::Code::ResourceExhausted)
    }
}

impl From<Status> for TransferError {
    fn from(status: Status) -> Self {
        Self::Remote(status)
    }
}

/// A callback that is told how many bytes of a blob have been transferred so far.
type Progress<'a> = &'a (dyn Fn(&Blob, u64) + Sync);

/// A client of a coordinator's or a peer's blobs. Transfers resume where they broke, and are verified on
/// arrival.
#[derive(Clone)]
pub struct Remote(pub Connection);

impl Remote {
    /// Uploads those of `files` that the store lacks.
    pub async fn upload(
        &self,
        files: Vec<(Blob, PathBuf)>,
        progress: Progress<'_>,
    ) -> Result<(), TransferError> {
        let statuses =
            retry_while_transient(|| 0, || self.stat(files.iter().map(|(blob, _)| *blob).collect())).await?;
        let uploads = files.into_iter().zip(statuses).map(|((blob, path), status)| async move {
            if !status.complete {
                let sent = AtomicU64::new(0);
                let record_progress =
                    |blob: &Blob, bytes| progress(blob, sent.fetch_max(bytes, Ordering::Relaxed).max(bytes));
                retry_while_transient(
                    || sent.load(Ordering::Relaxed),
                    || self.put(&blob, &path, &record_progress),
                )
                .await?;
            }
            progress(&blob, blob.size);
            Ok(())
        });
        stream::iter(uploads).buffer_unordered(PARALLEL_TRANSFERS).try_collect().await
    }

    /// Downloads those of `blobs` that the folder lacks.
    pub async fn download_missing(
        &self,
        folder: &BlobFolder,
        blobs: Vec<Blob>,
        progress: Progress<'_>,
    ) -> Result<(), TransferError> {
        let downloads = blobs.into_iter().map(|blob| async move {
            let attempt = || async { self.get(&blob, folder.receive(&blob).await?, progress).await };
            retry_once_if_corrupt(|| retry_while_transient(|| folder.received(&blob), attempt)).await
        });
        stream::iter(downloads).buffer_unordered(PARALLEL_TRANSFERS).try_collect().await
    }

    /// Tries once to download each of `blobs`, and stops if the connection fails. The caller checks the
    /// folder to see which arrived.
    pub async fn try_download(&self, folder: &BlobFolder, blobs: &[Blob], progress: Progress<'_>) {
        let downloads = blobs.iter().copied().map(|blob| async move {
            match async { self.get(&blob, folder.receive(&blob).await?, progress).await }.await {
                Err(error) if error.is_retryable() => Err(()),
                _ => Ok(()),
            }
        });
        let _ = stream::iter(downloads).buffer_unordered(PARALLEL_TRANSFERS).try_collect::<()>().await;
    }

    /// Downloads a blob to a path of the user's, which changes only when the whole file is there.
    pub async fn download(
        &self,
        blob: &Blob,
        path: &Path,
        progress: Progress<'_>,
    ) -> Result<(), TransferError> {
        let partial = path.with_file_name(format!(".{:.16}.partial", blob.sha256));
        let received = || partial.metadata().map_or(0, |file| file.len());
        let attempt = || async {
            self.get(blob, Incoming::open(*blob, partial.clone(), path.to_owned()).await?, progress).await
        };
        retry_once_if_corrupt(|| retry_while_transient(received, attempt)).await
    }

    async fn stat(&self, blobs: Vec<Blob>) -> Result<Vec<BlobStatus>, TransferError> {
        let count = blobs.len();
        let request = StatRequest { blobs: blobs.into_iter().map(Into::into).collect() };
        let mut statuses = self.0.blobs().stat(request).await?.into_inner().statuses;
        statuses.resize(count, BlobStatus::default());
        Ok(statuses)
    }

    async fn put(&self, blob: &Blob, path: &Path, progress: Progress<'_>) -> Result<(), TransferError> {
        let mut offset = self.stat(vec![*blob]).await?[0].received;
        let (sender, receiver) = mpsc::channel(2);
        let header = PutRequest { blob: Some((*blob).into()), offset, ..Default::default() };
        let requests = stream::iter([header]).chain(ReceiverStream::new(receiver));
        let read = async move {
            let mut chunks = std::pin::pin!(chunks(path, offset).await?);
            while let Some(data) = chunks.try_next().await? {
                let length = data.len() as u64;
                // The store stops listening when it has the blob already or refuses it.
                if sender.send(PutRequest { blob: None, offset, data }).await.is_err() {
                    break;
                }
                offset += length;
                progress(blob, offset);
            }
            Ok(())
        };
        let mut client = self.0.blobs();
        let (read, sent) = tokio::join!(read, client.put(requests));
        read.map_err(io_error(path))?;
        sent?;
        Ok(())
    }

    async fn get(
        &self,
        blob: &Blob,
        incoming: Option<Incoming>,
        progress: Progress<'_>,
    ) -> Result<(), TransferError> {
        if let Some(mut incoming) = incoming {
            let request = GetRequest { blob: Some((*blob).into()), offset: incoming.received() };
            let mut responses = self.0.blobs().get(request).await?.into_inner();
            loop {
                let response = match responses.message().await {
                    Ok(Some(response)) => response,
                    Ok(None) => break,
                    Err(status) => {
                        // The source's copy is damaged, so the bytes received so far cannot be resumed from.
                        if status.code() == tonic::Code::DataLoss {
                            incoming.restart().await?;
                        }
                        return Err(status.into());
                    }
                };
                incoming.write(incoming.received(), &response.data).await?;
                progress(blob, incoming.received());
            }
            incoming.finish().await?;
        }
        progress(blob, blob.size);
        Ok(())
    }
}

/// The damage may have been only in the coordinator's local copy, or in the partial file that was resumed.
async fn retry_once_if_corrupt<F>(download: impl Fn() -> F) -> Result<(), TransferError>
where
    F: Future<Output = Result<(), TransferError>>,
{
    let is_corrupt = |error: &TransferError| match error {
        TransferError::Local(error) => matches!(error, FolderError::Mismatch(_)),
        TransferError::Remote(status) => status.code() == tonic::Code::DataLoss,
    };
    download.retry(iter::once(Duration::ZERO)).when(is_corrupt).await
}

/// Retries for as long as a coordinator's restart may take, and longer while `position` keeps advancing.
async fn retry_while_transient<T, F>(
    position: impl Fn() -> u64,
    attempt: impl Fn() -> F,
) -> Result<T, TransferError>
where
    F: Future<Output = Result<T, TransferError>>,
{
    let mut stalled: Option<(u64, Instant)> = None;
    let should_retry = |error: &TransferError| {
        stalled.take_if(|(at, _)| *at < position());
        let (_, since) = stalled.get_or_insert((position(), Instant::now()));
        matches!(error, TransferError::Remote(status) if is_transient(status))
            && since.elapsed() <= RETRY_PATIENCE
    };
    attempt.retry(iter::repeat(RETRY_PAUSE)).when(should_retry).await
}
