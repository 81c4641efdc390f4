//! What outlasts a restart, in one redb file. Records are protobufs, so fields can be added.

use std::fs::OpenOptions;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coord_proto::v1;
use prost::Message;
use redb::{Database, DatabaseError, ReadableDatabase, TableDefinition};
use tokio::sync::Mutex;

const FORMAT: u32 = 1;
const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");

/// A flat space of keys, as etcd has. Each kind of record has its prefix.
pub mod key {
    use coord_blobs::Digest;

    pub const FORMAT: &str = "format";
    pub const IDENTITY: &str = "identity";
    pub const JOBS: &str = "jobs/";
    pub const TOKENS: &str = "tokens/";

    pub fn job(id: &str) -> String {
        format!("{JOBS}{id}")
    }

    pub fn token(secret_hash: &Digest) -> String {
        format!("{TOKENS}{secret_hash}")
    }

    pub fn loss(job: &str) -> String {
        format!("loss/{job}")
    }

    pub fn log(job: &str) -> String {
        format!("logs/{job}/")
    }

    pub fn log_line(job: &str, number: u64) -> String {
        format!("{}{number:012}", log(job))
    }

    pub fn latent(recipe: &Digest) -> String {
        format!("latents/{recipe}")
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct JobRecord {
    #[prost(message, required, tag = "1")]
    pub job: v1::Job,
    /// Its place in the order of submission.
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    /// How often it has been started: its leader's term.
    #[prost(uint64, tag = "3")]
    pub runs: u64,
    /// Oldest first.
    #[prost(message, repeated, tag = "4")]
    pub checkpoints: Vec<CheckpointRecord>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CheckpointRecord {
    #[prost(uint32, tag = "1")]
    pub step: u32,
    #[prost(message, optional, tag = "2")]
    pub state: Option<v1::Blob>,
    /// Each of the job's workers' samples at that step.
    #[prost(uint64, repeated, tag = "3")]
    pub samples: Vec<u64>,
}

/// Records that are written together or not at all.
#[derive(Default)]
pub struct Batch(Vec<(String, Vec<u8>)>);

impl Batch {
    pub fn put(mut self, key: impl Into<String>, record: &impl Message) -> Self {
        self.0.push((key.into(), record.encode_to_vec()));
        self
    }
}

#[derive(Clone)]
pub struct Store {
    database: Arc<Database>,
    /// Keeps writes in order, even one whose caller was cancelled and has stopped waiting for it.
    turn: Arc<Mutex<()>>,
}

impl Store {
    pub async fn open(path: &Path) -> Result<Self> {
        let mut options = OpenOptions::new();
        // It holds the cluster's private keys.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let cannot_open = || format!("cannot open {}", path.display());
        options.create(true).append(true).open(path).with_context(cannot_open)?;
        let store = match Database::builder().set_cache_size(32 << 20).create(path) {
            Err(DatabaseError::DatabaseAlreadyOpen) => {
                bail!("another coord is using {}; stop it, or choose another folder", path.display())
            }
            opened => Self { database: Arc::new(opened.with_context(cannot_open)?), turn: Arc::default() },
        };
        // This also makes the table, which reading needs.
        store.write(Batch::default()).await?;
        match store.get::<u32>(key::FORMAT).await? {
            None => store.write(Batch::default().put(key::FORMAT, &FORMAT)).await?,
            Some(..=FORMAT) => {}
            Some(newer) => {
                bail!("{} has format {newer}, and this coord reads {FORMAT}; upgrade coord", path.display())
            }
        }
        Ok(store)
    }

    /// Returns once the batch is on disk.
    pub async fn write(&self, batch: Batch) -> Result<()> {
        let (database, turn) = (self.database.clone(), self.turn.clone().lock_owned().await);
        let write = move || {
            let _turn = turn;
            let transaction = database.begin_write()?;
            {
                let mut table = transaction.open_table(RECORDS)?;
                for (key, value) in &batch.0 {
                    table.insert(key.as_str(), value.as_slice())?;
                }
            }
            anyhow::Ok(transaction.commit()?)
        };
        tokio::task::spawn_blocking(write).await?.context("the coordinator cannot write to its data folder")
    }

    pub async fn get<M: Message + Default + 'static>(&self, key: impl Into<String>) -> Result<Option<M>> {
        let key = key.into();
        Ok(self.range(key.clone(), key + "\0").await?.pop().map(|(_, record)| record))
    }

    /// Every record under `prefix` from the key `first` on, with its key, in order.
    pub async fn scan<M: Message + Default + 'static>(
        &self,
        prefix: &str,
        first: &str,
    ) -> Result<Vec<(String, M)>> {
        self.range(first.to_owned(), format!("{prefix}{}", char::MAX)).await
    }

    async fn range<M: Message + Default + 'static>(
        &self,
        start: String,
        end: String,
    ) -> Result<Vec<(String, M)>> {
        let database = self.database.clone();
        let read = move || {
            let table = database.begin_read()?.open_table(RECORDS)?;
            let mut records = Vec::new();
            for entry in redb::ReadableTable::range(&table, start.as_str()..end.as_str())? {
                let (key, value) = entry?;
                records.push((key.value().to_owned(), M::decode(value.value())?));
            }
            anyhow::Ok(records)
        };
        tokio::task::spawn_blocking(read).await?.context("the coordinator cannot read its data folder")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_store_that_is_in_use_or_newer_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("store");
        let refusal = async || Store::open(&path).await.err().unwrap().to_string();
        let store = Store::open(&path).await.unwrap();
        assert!(refusal().await.starts_with("another coord is using"));

        store.write(Batch::default().put(key::FORMAT, &(FORMAT + 1))).await.unwrap();
        drop(store);
        assert!(refusal().await.ends_with("upgrade coord"));
    }
}
