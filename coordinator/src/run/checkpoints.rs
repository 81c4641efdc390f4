//! Which checkpoints a job keeps, and going back to one.

use std::io::ErrorKind;

use anyhow::{Result, bail};
use coord_blobs::Blob;
use coord_proto::worker::Checkpoint;

use crate::cluster::Cluster;
use crate::jobs::Job;
use crate::lock;
use crate::store::CheckpointRecord;

/// Sets the job back to its newest checkpoint that is whole, or to its start.
pub async fn rewind(cluster: &Cluster, job: &Job) -> Result<Option<Checkpoint>> {
    let mut checkpoints = job.record.borrow().checkpoints.clone();
    while let Some(newest) = checkpoints.last() {
        let blob = Blob::from_wire(newest.state.as_ref())?;
        let path = cluster.blobs.path(&blob);
        match tokio::task::spawn_blocking(move || Blob::of_file(&path)).await? {
            Ok(found) if found == blob => break,
            // Being unable to read it now is no reason to delete it.
            Err(error) if error.kind() != ErrorKind::NotFound => bail!("cannot read a checkpoint: {error}"),
            _ => {}
        }
        job.warn(format!("the checkpoint of step {} is damaged or gone; going back further", newest.step))
            .await;
        // The same step may be saved again, under the same name.
        cluster.blobs.remove(&blob)?;
        checkpoints.pop();
    }
    let newest = checkpoints.last().cloned().unwrap_or_default();
    let mut loss = job.loss_history().await?;
    loss.truncate(newest.step as usize);
    *lock(&job.loss) = Some(loss);
    job.record.send_modify(|record| {
        record.checkpoints = checkpoints;
        (record.job.step, record.job.seconds_per_step) = (newest.step, 0.0);
        for (position, worker) in record.job.workers.iter_mut().enumerate() {
            (worker.samples, worker.share) = (newest.samples.get(position).copied().unwrap_or(0), 0);
        }
    });
    Ok(newest.state.is_some().then_some(Checkpoint { step: newest.step, state: newest.state }))
}

/// Records a checkpoint, and only then deletes those that it makes needless.
pub(super) async fn add(
    cluster: &Cluster,
    job: &Job,
    checkpoint: CheckpointRecord,
    keep: usize,
) -> Result<()> {
    job.record.send_modify(|record| {
        record.checkpoints.push(checkpoint);
        record.checkpoints.sort_by_key(|checkpoint| checkpoint.step);
    });
    keep_newest(cluster, job, keep).await
}

pub async fn discard_all(cluster: &Cluster, job: &Job) {
    if let Err(error) = keep_newest(cluster, job, 0).await {
        tracing::warn!(job = job.id, "its checkpoints were not deleted: {error:#}");
    }
}

async fn keep_newest(cluster: &Cluster, job: &Job, keep: usize) -> Result<()> {
    let mut needless = Vec::new();
    job.record.send_modify(|record| {
        needless.extend(record.checkpoints.drain(..record.checkpoints.len().saturating_sub(keep)));
    });
    job.save().await?;
    for checkpoint in needless {
        cluster.blobs.remove(&Blob::from_wire(checkpoint.state.as_ref())?)?;
    }
    Ok(())
}
