//! Gets the blobs that a command needs from the nearest place: the cache, a neighbour, the hub, the coordinator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytesize::ByteSize;
use coord_blobs::{Blob, Remote, Tally, TransferError};
use coord_proto::worker::{Fetching, HubFile, PeerSource, Sources, report};
use coord_proto::{Fingerprint, RETRY_PAUSE, Token, connect, printable};

use crate::context::{AgentContext, Pin};

const REPORT_BYTES: u64 = 16 << 20;

struct Errand {
    worker: u64,
    context: Arc<AgentContext>,
    tally: Tally,
    reported: AtomicU64,
}

#[tracing::instrument(skip_all, fields(blobs = needs.len()))]
pub(crate) async fn fetch(
    worker: u64,
    context: &Arc<AgentContext>,
    mut needs: Vec<Blob>,
    sources: Sources,
) -> Result<(), TransferError> {
    let cache = context.folder();
    context.pin(worker, Pin::Needed, &needs);
    needs.retain(|blob| !cache.touch(blob));
    let errand = Arc::new(Errand {
        worker,
        context: context.clone(),
        tally: Tally::new(needs.iter().copied()),
        reported: 0.into(),
    });
    context.book(errand.tally.total_bytes).await?;
    for lender in sources.peers {
        errand.borrow(&lender, &needs).await;
        errand.tick_off(&mut needs, &printable(&lender.name));
    }
    for file in sources.hub {
        if let Err(cause) = errand.download(file, &needs).await {
            context.report(
                worker,
                report::Body::Note(format!("the model comes from the coordinator, since {cause}")),
            );
            break;
        }
    }
    errand.tick_off(&mut needs, "the hub");
    loop {
        match context.remote.fill(cache, needs.clone(), &|blob, bytes| errand.advance(blob, bytes)).await {
            Err(error) if error.may_pass() => tokio::time::sleep(RETRY_PAUSE).await,
            outcome => return outcome,
        }
    }
}

impl Errand {
    fn advance(&self, blob: &Blob, bytes: u64) {
        let done_bytes = self.tally.advance(blob, bytes);
        if self.reported.swap(done_bytes / REPORT_BYTES, Ordering::Relaxed) != done_bytes / REPORT_BYTES {
            self.context.report(
                self.worker,
                report::Body::Fetching(Fetching { done_bytes, total_bytes: self.tally.total_bytes }),
            );
        }
    }

    fn tick_off(&self, needs: &mut Vec<Blob>, source: &str) {
        let bytes: u64 =
            needs.extract_if(.., |blob| self.context.folder().contains(blob)).map(|blob| blob.size).sum();
        if bytes > 0 {
            self.context.report(
                self.worker,
                report::Body::Note(format!("fetched {} from {source}", ByteSize(bytes))),
            );
        }
    }

    /// Whatever goes wrong, the coordinator still has everything.
    async fn borrow(&self, lender: &PeerSource, needs: &[Blob]) -> Option<()> {
        let authority = Fingerprint(lender.authority[..].try_into().ok().filter(|_| !needs.is_empty())?);
        let connection =
            connect(&Token { addresses: lender.addresses.clone(), authority, secret: lender.secret.clone() })
                .await
                .ok()?;
        Remote(connection)
            .borrow(self.context.folder(), needs, &|blob, bytes| self.advance(blob, bytes))
            .await;
        Some(())
    }

    /// With this machine's own endpoint and token: a job brings neither.
    async fn download(self: &Arc<Self>, file: HubFile, needs: &[Blob]) -> Result<(), String> {
        let Some(blob) = Blob::from_wire(file.blob.as_ref()).ok().filter(|blob| needs.contains(blob)) else {
            return Ok(());
        };
        let errand = self.clone();
        let download = move || {
            let place = errand.context.folder().path(&blob);
            coord_model::download_from_hub(
                &file.path,
                &place,
                &blob.sha256.to_string(),
                &mut |_, bytes, _| errand.advance(&blob, bytes),
            )
        };
        tokio::task::spawn_blocking(download)
            .await
            .map_err(|error| error.to_string())?
            .map_err(|error| error.to_string())
    }
}
