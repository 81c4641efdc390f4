//! State that all of an agent's workers share: the connections to the coordinator, and the blob cache.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use coord_blobs::{Blob, BlobFolder, Cache, Digest, FolderError, Limit, Remote};
use coord_proto::Token;
use coord_proto::worker::{Report, from_agent, report};
use tokio::sync::mpsc::UnboundedSender;

use crate::lock;
use crate::verified::{Condition, VerifiedBlobs};

/// A new blob is safe from eviction for this long, which covers the time between a trainer's writing it and
/// reporting it.
const EVICTION_GRACE: Duration = Duration::from_secs(2);

/// Why a worker keeps a blob in the cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Pin {
    Needed,
    Undelivered,
}

pub(crate) struct AgentContext {
    pub remote: Remote,
    /// The `--site` name. Empty unless the machine is on a network that its owner trusts.
    pub site: String,
    cache: Cache,
    /// False under `coord run`, whose folder is the coordinator's, and links to files that were just hashed.
    owns_cache: bool,
    verified: VerifiedBlobs,
    pinned: Mutex<HashMap<(u64, Pin), HashSet<Digest>>>,
    token: Token,
    outbox: Mutex<Option<UnboundedSender<from_agent::Body>>>,
}

impl AgentContext {
    pub fn new(
        folder: BlobFolder,
        max_bytes: Option<u64>,
        remote: Remote,
        token: Token,
        site: String,
    ) -> Arc<Self> {
        let limit = Limit {
            bytes: max_bytes.unwrap_or(u64::MAX),
            grace: EVICTION_GRACE,
            remedy: "raise the agent's --max-cache",
        };
        let (pinned, outbox) = Default::default();
        Arc::new(Self {
            remote,
            site,
            cache: Cache::new(folder, limit),
            owns_cache: max_bytes.is_some(),
            verified: VerifiedBlobs::default(),
            pinned,
            token,
            outbox,
        })
    }

    pub fn folder(&self) -> &BlobFolder {
        &self.cache.folder
    }

    /// The agent's token, with every coordinator address learnt since it started.
    pub fn token(&self) -> Token {
        Token { addresses: self.remote.0.addresses(), ..self.token.clone() }
    }

    pub fn set_outbox(&self, outbox: Option<UnboundedSender<from_agent::Body>>) {
        *lock(&self.outbox) = outbox;
    }

    /// Sends a message to the coordinator, or drops it if there is no connection. The next leader asks for
    /// what it needs.
    pub fn send(&self, body: from_agent::Body) {
        if let Some(outbox) = &*lock(&self.outbox) {
            let _ = outbox.send(body);
        }
    }

    pub fn report(&self, worker: u64, body: report::Body) {
        self.send(from_agent::Body::Report(Report { worker, body: Some(body), ..Default::default() }));
    }

    /// Returns those of `blobs` that must be fetched, and tells the job's log about the damaged ones.
    pub async fn lacking(self: &Arc<Self>, worker: u64, mut blobs: Vec<Blob>) -> Vec<Blob> {
        if !self.owns_cache {
            blobs.retain(|blob| !self.folder().touch(blob));
            return blobs;
        }
        let (context, all) = (self.clone(), blobs.clone());
        let check = move || {
            let mut damaged = 0;
            blobs.retain(|blob| {
                let condition = context.verified.check(context.folder(), blob);
                damaged += u32::from(condition == Condition::Damaged);
                condition != Condition::Whole
            });
            if damaged > 0 {
                let text = format!(
                    "{damaged} of the files in its cache were damaged, and are fetched again; check that disk"
                );
                tracing::warn!("{text}");
                context.report(worker, report::Body::Warning(text));
            }
            blobs
        };
        tokio::task::spawn_blocking(check).await.unwrap_or(all)
    }

    pub async fn note_downloaded(self: &Arc<Self>, blobs: Vec<Blob>) {
        let context = self.clone();
        let _ = tokio::task::spawn_blocking(move || context.verified.add(context.folder(), &blobs)).await;
    }

    /// Has every blob verified again at its next use. Damage on the disk itself changes no file's times.
    pub async fn distrust_cache(self: &Arc<Self>) {
        let context = self.clone();
        let _ = tokio::task::spawn_blocking(move || context.verified.forget_all()).await;
    }

    pub fn pin(&self, worker: u64, reason: Pin, blobs: &[Blob]) {
        lock(&self.pinned).entry((worker, reason)).or_default().extend(blobs.iter().map(|blob| blob.sha256));
    }

    pub fn unpin_all(&self, worker: u64) {
        lock(&self.pinned).retain(|(owner, _), _| *owner != worker);
    }

    /// Unpins a worker's output that this machine will not read again, and deletes it unless it has another
    /// pin.
    pub fn discard(&self, worker: u64, blob: &Blob) {
        let mut pinned = lock(&self.pinned);
        pinned.entry((worker, Pin::Undelivered)).or_default().remove(&blob.sha256);
        if self.owns_cache && pinned.values().all(|others| !others.contains(&blob.sha256)) {
            let _ = self.folder().remove(blob);
        }
    }

    /// Reserves cache space for `bytes` of new blobs, and evicts others if it must.
    pub async fn reserve(self: &Arc<Self>, bytes: u64) -> Result<(), FolderError> {
        if bytes == 0 || self.cache.try_reserve(bytes).is_ok() || self.make_room(bytes).await.is_ok() {
            return Ok(());
        }
        // The blobs that fill the cache may only have been too new to evict.
        tokio::time::sleep(EVICTION_GRACE).await;
        self.make_room(bytes).await
    }

    /// Deletes unused scratch files, and evicts what no worker has pinned, until the cache is within its limit with `bytes` more.
    pub async fn make_room(self: &Arc<Self>, bytes: u64) -> Result<(), FolderError> {
        let context = self.clone();
        let collect = move || {
            context.folder().remove_unused_scratch()?;
            // The lock is held throughout, so that a blob cannot be evicted just after a worker has found it.
            let pinned = lock(&context.pinned);
            let collect = || context.cache.collect(&pinned.values().flatten().copied().collect(), bytes);
            if context.owns_cache { collect() } else { Ok(()) }
        };
        tokio::task::spawn_blocking(collect).await.unwrap_or(Ok(()))
    }
}
