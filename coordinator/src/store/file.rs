//! Records in one redb file.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result, bail};
use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use super::{Change, end_of};

const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");

pub struct FileStore {
    path: PathBuf,
    /// After an I/O error, such as a full disk, redb refuses everything until it is opened again.
    database: RwLock<Option<Database>>,
}

impl FileStore {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), database: Some(open(path)?).into() })
    }

    async fn with<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let attempt = move || loop {
            let shared = self.database.read().unwrap_or_else(PoisonError::into_inner);
            let Some(database) = &*shared else {
                drop(shared);
                self.reopen()?;
                continue;
            };
            let outcome = work(database);
            drop(shared);
            // After an error the file is reopened at once if possible, so that no other process takes it.
            return outcome.inspect_err(|_| drop(self.reopen()));
        };
        tokio::task::spawn_blocking(attempt).await?
    }

    fn reopen(&self) -> Result<()> {
        let mut database = self.database.write().unwrap_or_else(PoisonError::into_inner);
        *database = None;
        open(&self.path).map(|opened| *database = Some(opened))
    }

    pub(super) async fn write(self: Arc<Self>, changes: Vec<Change>) -> Result<()> {
        let path = self.path.clone();
        let write = move |database: &Database| {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(RECORDS)?;
            for change in &changes {
                match change {
                    Change::Put(key, value) => drop(table.insert(key.as_str(), value.as_slice())?),
                    Change::Delete(key) => drop(table.remove(key.as_str())?),
                    Change::DeleteUnder(prefix) => {
                        table.retain_in(prefix.as_str()..end_of(prefix).as_str(), |_, _| false)?
                    }
                }
            }
            drop(table);
            Ok(transaction.commit()?)
        };
        self.with(write)
            .await
            .with_context(|| format!("cannot write to {}; see that its disk has room", path.display()))
    }

    pub async fn range(self: Arc<Self>, start: String, end: String) -> Result<Vec<(String, Vec<u8>)>> {
        let read = move |database: &Database| {
            let table = match database.begin_read()?.open_table(RECORDS) {
                Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
                table => table?,
            };
            let records = ReadableTable::range(&table, start.as_str()..end.as_str())?;
            records
                .map(|entry| Ok(entry.map(|(key, value)| (key.value().into(), value.value().into()))?))
                .collect()
        };
        self.with(read).await.context("the coordinator cannot read its data folder")
    }
}

fn open(path: &Path) -> Result<Database> {
    // The file holds the cluster's private keys.
    let cannot_open = || format!("cannot open {}", path.display());
    if let Err(error) = coord_platform::create_private(path)
        && error.kind() != std::io::ErrorKind::AlreadyExists
    {
        return Err(error).with_context(cannot_open);
    }
    match Database::builder().set_cache_size(32 << 20).create(path) {
        Err(DatabaseError::DatabaseAlreadyOpen) => {
            bail!("another coord is using {}; stop it, or choose another folder", path.display())
        }
        opened => opened.with_context(cannot_open),
    }
}
