//! Fetches the blobs that a command needs from the nearest source: the cache, a peer at the same site, the
//! Hugging Face Hub, or the coordinator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use backon::Retryable;
use bytesize::ByteSize;
use coord_blobs::{Blob, Remote, Tally, TransferError};
use coord_proto::worker::{Fetching, HubFile, PeerSource, Sources, report};
use coord_proto::{Fingerprint, RETRY_PAUSE, Token, connect, printable};

use crate::context::{AgentContext, Pin};

/// Progress is reported each time that this many more bytes have arrived.
const REPORT_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
enum HubError {
    #[error(transparent)]
    Download(#[from] coord_model::ModelError),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

struct Fetch {
    worker: u64,
    context: Arc<AgentContext>,
    progress: Tally,
    reported: AtomicU64,
}

#[tracing::instrument(name = "fetch", skip_all, fields(blobs = needs.len()))]
pub(crate) async fn fetch_blobs(
    worker: u64,
    context: &Arc<AgentContext>,
    needs: Vec<Blob>,
    sources: Sources,
) -> Result<(), TransferError> {
    let cache = context.folder();
    context.pin(worker, Pin::Needed, &needs);
    let mut needs = context.lacking(worker, needs).await;
    let lacked = needs.clone();
    let fetch = Arc::new(Fetch {
        worker,
        context: context.clone(),
        progress: Tally::new(needs.iter().copied()),
        reported: 0.into(),
    });
    context.reserve(fetch.progress.total_bytes).await?;
    for peer in sources.peers {
        fetch.download_from_peer(&peer, &needs).await;
        fetch.remove_fetched(&mut needs, &printable(&peer.name));
    }
    for file in sources.hub {
        if let Err(cause) = fetch.download_from_hub(file, &needs).await {
            context.report(
                worker,
                report::Body::Note(format!("the model comes from the coordinator, since {cause}")),
            );
            break;
        }
    }
    fetch.remove_fetched(&mut needs, "the hub");
    let progress = |blob: &Blob, bytes| fetch.advance(blob, bytes);
    let download = || context.remote.download_missing(cache, needs.clone(), &progress);
    download.retry(std::iter::repeat(RETRY_PAUSE)).when(TransferError::is_retryable).await?;
    context.note_downloaded(lacked).await;
    Ok(())
}

impl Fetch {
    fn advance(&self, blob: &Blob, bytes: u64) {
        let done_bytes = self.progress.advance(blob, bytes);
        if self.reported.swap(done_bytes / REPORT_BYTES, Ordering::Relaxed) != done_bytes / REPORT_BYTES {
            self.context.report(
                self.worker,
                report::Body::Fetching(Fetching { done_bytes, total_bytes: self.progress.total_bytes }),
            );
        }
    }

    /// Removes from `needs` the blobs that are now cached, and tells the job's log where they came from.
    fn remove_fetched(&self, needs: &mut Vec<Blob>, source: &str) {
        let bytes: u64 =
            needs.extract_if(.., |blob| self.context.folder().contains(blob)).map(|blob| blob.size).sum();
        if bytes > 0 {
            self.context.report(
                self.worker,
                report::Body::Note(format!("fetched {} from {source}", ByteSize(bytes))),
            );
        }
    }

    /// Failures are ignored, since the coordinator has every blob.
    async fn download_from_peer(&self, peer: &PeerSource, needs: &[Blob]) -> Option<()> {
        let authority = Fingerprint(peer.authority[..].try_into().ok().filter(|_| !needs.is_empty())?);
        let connection =
            connect(&Token { addresses: peer.addresses.clone(), authority, secret: peer.secret.clone() })
                .await
                .ok()?;
        Remote(connection)
            .try_download(self.context.folder(), needs, &|blob, bytes| self.advance(blob, bytes))
            .await;
        Some(())
    }

    /// Uses this machine's own `HF_ENDPOINT` and `HF_TOKEN`, since a job carries neither.
    async fn download_from_hub(self: &Arc<Self>, file: HubFile, needs: &[Blob]) -> Result<(), HubError> {
        let Some(blob) = Blob::from_wire(file.blob.as_ref()).ok().filter(|blob| needs.contains(blob)) else {
            return Ok(());
        };
        let fetch = self.clone();
        let download = move || {
            let destination = fetch.context.folder().path(&blob);
            coord_model::download_from_hub(
                &file.path,
                &destination,
                (&blob.sha256.to_string(), blob.size),
                coord_model::HubAccess::OwnToken,
                &mut |_, bytes, _| fetch.advance(&blob, bytes),
            )
        };
        Ok(tokio::task::spawn_blocking(download).await??)
    }
}
