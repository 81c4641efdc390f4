//! Which checkpoints a job keeps, and going back to one.

use anyhow::Result;
use coord_blobs::Blob;
use coord_proto::worker::Checkpoint;

use crate::cluster::Cluster;
use crate::jobs::Job;
use crate::store::{CheckpointRecord, JobRecord};

pub fn newest_step(job: &Job) -> u32 {
    job.record.borrow().checkpoints.last().map_or(0, |newest| newest.step)
}

/// Rolls the job back to its newest intact checkpoint, or to step 0.
pub async fn rewind(cluster: &Cluster, job: &Job) -> Result<Option<Checkpoint>> {
    let newest = loop {
        let Some(newest) = job.record.borrow().checkpoints.last().cloned() else { break Default::default() };
        if cluster.blobs.verify(&Blob::from_wire(newest.state.as_ref())?).await? {
            break newest;
        }
        job.warn(format!("the checkpoint of step {} is damaged or gone; going back further", newest.step));
        job.record.send_modify(|record| drop(record.checkpoints.pop()));
    };
    job.load_loss().await?;
    job.set_step(newest.step, None, |JobRecord { job, .. }| {
        job.seconds_per_step = 0.0;
        for (position, worker) in job.workers.iter_mut().enumerate() {
            (worker.samples, worker.share) = (newest.samples.get(position).copied().unwrap_or(0), 0);
        }
    });
    Ok(newest.state.is_some().then_some(Checkpoint { step: newest.step, state: newest.state }))
}

/// Returns whether the checkpoint is new and kept. Those that it displaces are deleted once it is saved.
pub(super) fn add(job: &Job, checkpoint: CheckpointRecord, keep: usize) -> bool {
    let mut is_new = false;
    job.discard(|JobRecord { checkpoints, .. }| {
        let Err(position) = checkpoints.binary_search_by_key(&checkpoint.step, |old| old.step) else {
            return states([checkpoint]);
        };
        is_new = checkpoints.len() - position < keep;
        checkpoints.insert(position, checkpoint);
        Vec::new()
    });
    keep_newest(job, keep);
    is_new
}

pub fn keep_newest(job: &Job, keep: usize) {
    job.discard(|JobRecord { checkpoints, .. }| {
        states(checkpoints.drain(..checkpoints.len().saturating_sub(keep)))
    });
}

fn states(checkpoints: impl IntoIterator<Item = CheckpointRecord>) -> Vec<Blob> {
    checkpoints.into_iter().filter_map(|checkpoint| Blob::from_wire(checkpoint.state.as_ref()).ok()).collect()
}
