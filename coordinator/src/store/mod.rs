//! The coordinator's persistent state: records in one redb file, or in etcd.

mod etcd;
mod file;
mod format;
mod records;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use etcd::EtcdStore;
pub use etcd::{Candidate, EtcdConfig};
use file::FileStore;
use prost::Message;
pub use records::*;
use tokio::sync::{mpsc, oneshot};

#[derive(Clone, Debug)]
enum Change {
    Put(String, Vec<u8>),
    Delete(String),
    DeleteUnder(String),
}

/// Changes that are made in order. A crash may leave only the first of them made, so the record
/// that gives the others their meaning goes last.
#[derive(Default)]
pub struct Batch(Vec<Change>);

impl Batch {
    pub fn put(self, key: impl Into<String>, record: &impl Message) -> Self {
        self.put_raw(key.into(), record.encode_to_vec())
    }

    pub fn put_raw(mut self, key: String, record: Vec<u8>) -> Self {
        self.0.push(Change::Put(key, record));
        self
    }

    pub fn delete(mut self, key: String) -> Self {
        self.0.push(Change::Delete(key));
        self
    }

    pub fn delete_under(mut self, prefix: String) -> Self {
        self.0.push(Change::DeleteUnder(prefix));
        self
    }
}

enum Backend {
    File(Arc<FileStore>),
    Etcd(EtcdStore),
}

type Pending = (Batch, oneshot::Sender<Result<(), Arc<anyhow::Error>>>);

#[derive(Clone)]
pub struct Store {
    backend: Arc<Backend>,
    writes: mpsc::UnboundedSender<Pending>,
}

impl Store {
    pub async fn in_file(path: &Path) -> Result<Self> {
        Self::open(Backend::File(Arc::new(FileStore::open(path)?)), &path.display().to_string()).await
    }

    async fn open(backend: Backend, name: &str) -> Result<Self> {
        let (backend, (writes, queue)) = (Arc::new(backend), mpsc::unbounded_channel());
        tokio::spawn(write_batches(Arc::downgrade(&backend), queue));
        let store = Self { backend, writes };
        format::migrate(&store, name).await?;
        Ok(store)
    }

    pub fn is_shared(&self) -> bool {
        matches!(*self.backend, Backend::Etcd(_))
    }

    /// Returns once the batch is durable. Batches keep their order even if their callers stop waiting.
    /// It fails, however empty the batch, if another coordinator has taken over.
    pub async fn write(&self, batch: Batch) -> Result<()> {
        let (answer, answered) = oneshot::channel();
        let _ = self.writes.send((batch, answer));
        answered.await.context("the coordinator is stopping")?.map_err(|cause| anyhow!("{cause:#}"))
    }

    /// Queues a write and ignores its outcome, for records that may be lost.
    pub fn write_unawaited(&self, batch: Batch) {
        let _ = self.writes.send((batch, oneshot::channel().0));
    }

    pub async fn get<M: Message + Default>(&self, key: impl Into<String>) -> Result<Option<M>> {
        let key = key.into();
        Ok(self.range(key.clone(), key + "\0").await?.pop().map(|(_, record)| record))
    }

    /// Every record under `prefix` from the key `first` on, with its key, in order.
    pub async fn scan<M: Message + Default>(&self, prefix: &str, first: &str) -> Result<Vec<(String, M)>> {
        self.range(first.to_owned(), end_of(prefix)).await
    }

    /// Every record under `prefix`, undecoded.
    pub async fn raw(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        self.raw_range(prefix.into(), end_of(prefix)).await
    }

    async fn raw_range(&self, start: String, end: String) -> Result<Vec<(String, Vec<u8>)>> {
        match &*self.backend {
            Backend::File(file) => file.clone().range(start, end).await,
            Backend::Etcd(etcd) => etcd.range(start, end).await,
        }
    }

    async fn range<M: Message + Default>(&self, start: String, end: String) -> Result<Vec<(String, M)>> {
        let records = self.raw_range(start, end).await?;
        let decode = |(key, bytes): (String, Vec<u8>)| {
            let record = M::decode(&bytes[..])
                .with_context(|| format!("the record {key} is damaged; restore a backup"))?;
            Ok((key, record))
        };
        records.into_iter().map(decode).collect()
    }
}

fn end_of(prefix: &str) -> String {
    format!("{prefix}{}", char::MAX)
}

/// Batches that are queued together share one write to the backend.
async fn write_batches(backend: std::sync::Weak<Backend>, mut queue: mpsc::UnboundedReceiver<Pending>) {
    let mut waiting = Vec::new();
    while queue.recv_many(&mut waiting, 1024).await > 0
        && let Some(backend) = backend.upgrade()
    {
        let (batches, answers): (Vec<Batch>, Vec<_>) = waiting.drain(..).unzip();
        let changes = batches.into_iter().flat_map(|batch| batch.0).collect();
        let outcome = match &*backend {
            Backend::File(file) => file.clone().write(changes).await,
            Backend::Etcd(etcd) => etcd.write(changes).await,
        };
        // A caller who gets the answer may close the store and expect its file to be free.
        drop(backend);
        let outcome = outcome.map_err(Arc::new);
        answers.into_iter().for_each(|answer| drop(answer.send(outcome.clone())));
    }
}
