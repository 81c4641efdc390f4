//! Moves a single coordinator's cluster into etcd and a shared blob store, with its jobs and tokens.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coord_blobs::{ArchiveLocation, BlobFolder, BlobStore, Limit};

use crate::server::{MIGRATED_FILE, STORE_FILE};
use crate::store::{Batch, Candidate, EtcdConfig, Store, key};

/// Long enough for the lease of a coordinator that has just been killed to run out.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(12);

/// It can be run again after any failure. The old records stay in the data folder, under another name.
pub async fn migrate_to_etcd(data_dir: &Path, archive: ArchiveLocation, etcd: EtcdConfig) -> Result<()> {
    let file = data_dir.join(STORE_FILE);
    ensure!(
        file.exists() || !data_dir.join(MIGRATED_FILE).exists(),
        "this cluster has moved already; start `coord serve` with --etcd and --blobs"
    );
    ensure!(
        file.exists(),
        "{} holds no cluster to move; give the --data-dir of its `coord serve`",
        data_dir.display()
    );
    let old = Store::in_file(&file).await?;
    archive.check().await?;
    let candidate = Candidate::register(etcd, &[]).await?;
    let copy = async {
        let elected = tokio::time::timeout(ELECTION_TIMEOUT, candidate.campaign()).await.ok();
        elected.context("a coordinator leads on that etcd; stop it, or choose another --etcd-prefix")??;
        copy(&old, &candidate.store().await?, data_dir, archive).await
    };
    let outcome = tokio::select! {
        outcome = copy => outcome,
        () = candidate.renew_until_lost() => bail!("the connection to etcd was lost; run the command again"),
    };
    candidate.resign().await;
    outcome?;
    drop(old);
    // A coordinator that was started on the old file by mistake would be a second cluster with the same tokens.
    std::fs::rename(&file, data_dir.join(MIGRATED_FILE))
        .with_context(|| format!("cannot rename {}", file.display()))
}

async fn copy(old: &Store, new: &Store, data_dir: &Path, archive: ArchiveLocation) -> Result<()> {
    let identities = [old.raw(key::IDENTITY).await?, new.raw(key::IDENTITY).await?];
    let is_unfinished = new.get::<bool>(key::MIGRATING).await?.is_some();
    match &identities {
        [_, theirs] if theirs.is_empty() => {}
        [ours, theirs] if ours != theirs => {
            bail!("that etcd holds another cluster; choose another --etcd-prefix")
        }
        _ if is_unfinished => {}
        // The records are there, and may be newer than the file's by now.
        _ => return Ok(()),
    }
    let (url, before) = (archive.to_string(), old.get::<String>(key::BLOBS_URL).await?.unwrap_or_default());
    ensure!(before.is_empty() || before == url, "this cluster's blobs are in {before}; give that as --blobs");
    if before.is_empty() {
        let folder = BlobFolder::open(data_dir.join("blobs"))?;
        let (entries, unlimited) =
            (folder.list()?, Limit { bytes: u64::MAX, grace: Duration::MAX, remedy: "" });
        let blobs = BlobStore::open(folder, Some(archive), unlimited).await?;
        tracing::info!("copying {} blobs to {url}", entries.len());
        for entry in entries {
            blobs.persist(&entry.blob).await?;
        }
    }
    // No coordinator starts while the mark is there. What an earlier attempt wrote may be outdated.
    let start = [key::JOBS, key::FILES, key::TOKENS, key::RENTALS].into_iter().map(String::from);
    let mut batch = start.fold(Batch::default().put(key::MIGRATING, &true), Batch::delete_under);
    for (key, record) in old.raw("").await? {
        batch = batch.put_raw(key, record);
    }
    new.write(batch.put(key::BLOBS_URL, &url)).await?;
    new.write(Batch::default().delete(key::MIGRATING.into())).await
}
