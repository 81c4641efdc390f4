//! Garbage collection of blobs. A job pins its inputs and outputs until it is removed, and a draft pins its
//! uploads; all other blobs are a cache.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use coord_blobs::{Blob, BlobStore, Digest, FolderError, Keeper};
use coord_job::{ImageRecord, Manifest};
use coord_proto::v1;
use prost::Message;
use tonic::Status;

use crate::cluster::Cluster;
use crate::jobs::Job;
use crate::store::{Batch, BlobList, DraftFile, key};

const INTERVAL: Duration = Duration::from_secs(3600);

#[tonic::async_trait]
impl Keeper for Cluster {
    fn blobs(&self) -> &BlobStore {
        &self.blobs
    }

    async fn make_room(&self, bytes: u64) -> Result<(), Status> {
        collect(self, bytes).await.map_err(|error| match error.downcast::<FolderError>() {
            Ok(error) => error.into(),
            Err(error) => Status::resource_exhausted(format!("on the coordinator: {error:#}")),
        })
    }
}

pub async fn run_periodically(cluster: &Cluster) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(error) = collect(cluster, 0).await {
            tracing::warn!("blobs were not collected: {error:#}");
        }
    }
}

async fn collect(cluster: &Cluster, room_for: u64) -> Result<()> {
    let _guard = cluster.gc_lock.lock().await;
    let (mut pinned, mut read) = (HashSet::new(), HashSet::new());
    for job in cluster.jobs.all() {
        pinned.extend(outputs(&job).iter().map(|blob| blob.sha256));
        let (manifest, latents) = {
            let record = job.record.borrow();
            (Blob::from_wire(record.job.manifest.as_ref()), Blob::from_wire(record.run.latents.as_ref()))
        };
        if let Some(blob) = manifest.ok().filter(|blob| read.insert(blob.sha256)) {
            let manifest = Manifest::from_json(&read_or_empty(cluster, &blob).await?).ok();
            pinned.extend(manifest.iter().flat_map(inputs));
        }
        if let Some(blob) = latents.ok().filter(|blob| read.insert(blob.sha256)) {
            let list = BlobList::decode(&read_or_empty(cluster, &blob).await?[..])?;
            pinned.extend(list.blobs.iter().filter_map(|latent| latent.sha256.parse::<Digest>().ok()));
        }
    }
    pinned.extend(read);
    let uploads = cluster.store.scan::<DraftFile>(key::DRAFT_FILES, key::DRAFT_FILES).await?;
    pinned.extend(uploads.iter().filter_map(|(_, file)| file.blob.sha256.parse::<Digest>().ok()));

    let mut stale = Batch::default();
    for (cache_key, latent) in cluster.store.scan::<v1::Blob>(key::LATENTS, key::LATENTS).await? {
        if !Blob::try_from(&latent).is_ok_and(|latent| cluster.blobs.holds(&latent)) {
            stale = stale.delete(cache_key);
        }
    }
    // With etcd, a coordinator that was replaced without knowing it fails this write, and so deletes nothing.
    // A single coordinator must go on, since a full disk may be why the write failed.
    let written = cluster.store.write(stale).await;
    if cluster.store.is_shared() {
        written?;
    }
    Ok(cluster.blobs.collect(pinned, room_for).await?)
}

async fn read_or_empty(cluster: &Cluster, blob: &Blob) -> Result<Vec<u8>, FolderError> {
    match cluster.blobs.read(blob).await {
        Err(FolderError::Missing(_) | FolderError::Mismatch(_)) => Ok(Vec::new()),
        outcome => outcome,
    }
}

fn inputs(manifest: &Manifest) -> impl Iterator<Item = Digest> {
    manifest
        .model
        .files
        .values()
        .copied()
        .chain(manifest.all_images().flat_map(ImageRecord::blobs))
        .map(|blob| blob.sha256)
}

fn outputs(job: &Job) -> HashSet<Blob> {
    job.record.borrow().outputs().filter_map(|blob| Blob::try_from(blob).ok()).collect()
}

/// Deletes a removed job's outputs, except those that another job shares. Returns their size.
pub async fn delete_outputs(cluster: &Cluster, removed: &Job) -> Result<u64> {
    let (mut unshared, mut bytes) = (outputs(removed), 0);
    for kept in cluster.jobs.all().iter().flat_map(|job| outputs(job)) {
        unshared.remove(&kept);
    }
    for blob in unshared {
        cluster.blobs.remove(&blob).await?;
        bytes += blob.size;
    }
    Ok(bytes)
}
