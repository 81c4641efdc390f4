//! One supervisor task for each job that is neither paused nor ended. Whenever the job has no trainers, it
//! takes over those that survived a disconnection or a coordinator, or asks for new ones.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use coord_job::Manifest;
use coord_proto::v1::JobState;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use crate::cluster::{Cluster, Uploaded};
use crate::jobs::{DesiredState, Job, JobLock};
use crate::queue::Allocation;
use crate::run::{self, Stage, Stop, WorkerGroup, checkpoints};
use crate::scheduler::{Demand, Unschedulable};

/// How long to wait for the first absent trainer to reconnect, and then for the rest.
const GRACE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(3));

/// Starts a job's supervisor. The job's trainers are claimed before this returns, so that none is killed as
/// unclaimed.
pub fn spawn(cluster: &Arc<Cluster>, job: Arc<Job>, job_lock: JobLock) {
    job.request_run();
    let mut group = WorkerGroup::restore(cluster.clone(), job.clone());
    if group.members.is_empty() {
        job.set_state(JobState::Queued, "");
    }
    job.save_soon();
    let cluster = cluster.clone();
    let span = tracing::info_span!(parent: None, "job", id = job.id);
    coord_telemetry::continue_trace(&span, &job.record.borrow().trace);
    let supervise = async move {
        let (state, reason) = tokio::select! {
            outcome = drive(&mut group) => match outcome {
                Ok(JobState::Paused) => (JobState::Paused, job.pause_reason().unwrap_or_default()),
                Ok(state) => (state, String::new()),
                Err(error) => (JobState::Failed, format!("{error:#}")),
            },
            () = wait_until_desired(&job, DesiredState::Cancel) => (JobState::Cancelled, String::new()),
            never = job.autosave() => match never {},
        };
        drop(group);
        if state == JobState::Succeeded {
            checkpoints::keep_newest(&job, 1);
        } else if state.has_ended() {
            // The steps since the last checkpoint are gone with the trainers. Their losses stay, as evidence.
            let kept = checkpoints::newest_step(&job);
            job.update(|job| (job.reached_step, job.step) = (job.last_step(), kept));
        }
        let is_stored = job.pause_or_end(state, &reason).await;
        // A job that waited for several devices was holding others back.
        cluster.queue.wake();
        if !is_stored {
            job.save_with_retry().await;
        }
        drop(job_lock);
    };
    tokio::spawn(supervise.instrument(span));
}

async fn wait_until_desired(job: &Job, wanted: DesiredState) {
    let _ = job.desired_state.subscribe().wait_for(|&desired_state| desired_state == wanted).await;
}

enum StartMode {
    Survivors,
    Fresh(Allocation),
    Paused,
}

async fn drive(group: &mut WorkerGroup) -> Result<JobState> {
    let (cluster, job) = (group.cluster.clone(), group.job.clone());
    loop {
        let allocation = match begin(group).await? {
            StartMode::Survivors => None,
            StartMode::Fresh(allocation) => Some(allocation),
            StartMode::Paused => {
                group.kill_all();
                job.retry_storage(|| checkpoints::rewind(&cluster, &job)).await?;
                return Ok(JobState::Paused);
            }
        };
        // The manifest is read again after waiting, so that a long queue does not hold every job's list of
        // images.
        let (manifest, demand) = read(&cluster, &job).await?;
        // The future is boxed, so that a queued job does not hold the memory that a run needs.
        let outcome = Box::pin(run::run(group, &manifest, &demand, allocation)).await;
        match outcome {
            Ok(()) => return Ok(JobState::Succeeded),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Yielded) => group.kill_all(),
            Err(Stop::AllWorkersLost) if group.failures.allow_restart() => group.wait_for_leavers().await?,
            Err(Stop::AllWorkersLost) => {
                bail!("it has lost all its workers again and again, and got no further; see its log")
            }
        }
    }
}

#[tracing::instrument(name = "schedule", skip_all)]
async fn begin(group: &mut WorkerGroup) -> Result<StartMode> {
    let (cluster, job) = (group.cluster.clone(), group.job.clone());
    if !group.members.is_empty() {
        job.set_reason("waiting for its workers to reconnect");
        let mut deadline = Instant::now() + GRACE.0;
        while group.has(&[Stage::Absent])
            && let Ok(event) = timeout_at(deadline, group.next_event()).await
        {
            group.handle_event(event)?;
            if group.has(&[Stage::Returned]) {
                deadline = deadline.min(Instant::now() + GRACE.1);
            }
        }
        if group.has(&[Stage::Returned]) {
            return Ok(StartMode::Survivors);
        }
        job.warn("every worker is gone; unless one comes back, the job will go on from its last checkpoint");
    }
    if *job.desired_state.borrow() == DesiredState::Pause {
        return Ok(StartMode::Paused);
    }
    job.set_state(JobState::Queued, "");
    let permit = cluster.manifest_reads.acquire().await?;
    let (_, demand) = read(&cluster, &job).await?;
    drop(permit);
    let mut answer = cluster.queue.submit(group.request(&demand, Vec::new()));
    drop(demand);
    loop {
        tokio::select! {
            biased;
            event = group.next_event() => {
                group.handle_event(event)?;
                if group.has(&[Stage::Returned]) {
                    drop(answer);
                    return Box::pin(begin(group)).await;
                }
            }
            () = wait_until_desired(&job, DesiredState::Pause) => return Ok(StartMode::Paused),
            answer = &mut answer => {
                let refusal = |reason: Arc<Unschedulable>| anyhow!(group.failures.unattributed_failure().map_or(reason.to_string(), str::to_owned));
                return answer?.map(StartMode::Fresh).map_err(refusal);
            }
        }
    }
}

async fn read(cluster: &Arc<Cluster>, job: &Job) -> Result<(Manifest, Demand)> {
    let manifest = job.manifest()?;
    job.retry_storage(|| cluster.read_job(manifest, Uploaded::Configs)).await
}
