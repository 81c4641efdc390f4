//! State that all of an agent's workers share: the connections to the coordinator, and the blob cache.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use coord_blobs::{Blob, BlobFolder, Cache, Digest, FolderError, Limit, Remote};
use coord_proto::Token;
use coord_proto::worker::{Report, from_agent, report};
use tokio::sync::mpsc::UnboundedSender;

use crate::lock;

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
    owns_cache: bool,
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

    /// Evicts what no worker has pinned, until the cache is within its limit with `bytes` more.
    pub async fn make_room(self: &Arc<Self>, bytes: u64) -> Result<(), FolderError> {
        let context = self.clone();
        let collect = move || {
            // The lock is held throughout, so that a blob cannot be evicted just after a worker has found it.
            let pinned = lock(&context.pinned);
            let collect = || context.cache.collect(&pinned.values().flatten().copied().collect(), bytes);
            if context.owns_cache { collect() } else { Ok(()) }
        };
        tokio::task::spawn_blocking(collect).await.unwrap_or(Ok(()))
    }
}
