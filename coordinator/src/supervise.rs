//! One task for each job that has not ended: queues it, runs it, and queues it again if it loses
//! every machine.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use coord_blobs::Blob;
use coord_job::settings::{Count, Workers};
use coord_proto::v1::JobState;

use crate::cluster::{Cluster, Uploaded};
use crate::jobs::Job;
use crate::run::{self, Stop, checkpoints};

/// Starts looking after a job, unless a task does already.
pub fn adopt(cluster: &Arc<Cluster>, job: Arc<Job>) {
    if job.supervised.swap(true, Ordering::SeqCst) {
        return;
    }
    job.enter(JobState::Queued, "");
    let cluster = cluster.clone();
    tokio::spawn(async move {
        match job.cancel.run_until_cancelled(drive(&cluster, &job)).await {
            Some(Ok(())) => job.end(JobState::Succeeded, String::new()).await,
            Some(Err(error)) => job.end(JobState::Failed, format!("{error:#}")).await,
            None => job.end(JobState::Cancelled, String::new()).await,
        }
        if job.state() == JobState::Succeeded {
            checkpoints::discard_all(&cluster, &job).await;
        }
        // A job that waited for several devices was holding others back.
        cluster.queue.wake();
    });
}

async fn drive(cluster: &Cluster, job: &Arc<Job>) -> Result<()> {
    let blob = Blob::from_wire(job.status().manifest.as_ref())?;
    loop {
        let (_, mut demand) = cluster.read_job(blob, Uploaded::Configs).await?;
        // A job that went on without some of its workers should not wait for them now.
        let last_team = job.status().workers.iter().filter(|worker| worker.share > 0).count();
        if let (Workers::Exactly(_), Some(count)) = (demand.cluster.workers, Count::new(last_team as u32)) {
            demand.cluster.workers = Workers::Exactly(count);
        }
        let checkpoint = checkpoints::rewind(cluster, job).await?;
        let status = job.status();
        (demand.steps, demand.spent) = (status.steps - status.step, status.cost);
        let grant = cluster.queue.wait(job.clone(), demand).await.map_err(anyhow::Error::msg)?;

        // Read again after waiting: a long queue should not hold every job's list of pictures.
        let (manifest, demand) = cluster.read_job(blob, Uploaded::Configs).await?;
        match run::run(cluster, job, &manifest, &demand, grant, checkpoint).await {
            Ok(()) => return Ok(()),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Deserted) => {
                job.warn("every worker is gone; the job will go on from its last checkpoint").await;
                job.enter(JobState::Queued, "");
            }
        }
    }
}
