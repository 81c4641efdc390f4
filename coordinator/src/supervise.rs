//! One task for each job that is neither paused nor ended. It finds the job trainers, whether
//! those that outlived a connection or a coordinator or new ones, for as long as it loses them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use coord_blobs::FolderError;
use coord_job::Manifest;
use coord_proto::v1::JobState;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use crate::cluster::{Cluster, Uploaded};
use crate::dispatch::Grant;
use crate::jobs::{Control, Job, Wish};
use crate::run::{self, Roster, Stage, Stop, checkpoints};
use crate::scheduler::Demand;

/// How long absent trainers are waited for: the first of them, and then the rest.
const GRACE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(3));
const ARCHIVE_PAUSE: Duration = Duration::from_secs(2);

/// Claims the job's trainers before it returns, so that none is killed as a stray.
pub fn adopt(cluster: &Arc<Cluster>, job: Arc<Job>, control: Control) {
    job.wish.send_replace(Wish::Run);
    let mut roster = Roster::restore(cluster.clone(), job.clone());
    if roster.members.is_empty() {
        job.enter(JobState::Queued, "");
    }
    job.save_soon();
    let cluster = cluster.clone();
    let span = tracing::info_span!(parent: None, "job", id = job.id);
    coord_telemetry::continue_trace(&span, &job.record.borrow().trace);
    let supervise = async move {
        let (state, reason) = tokio::select! {
            outcome = drive(&mut roster) => match outcome {
                Ok(state) => (state, String::new()),
                Err(error) => (JobState::Failed, format!("{error:#}")),
            },
            () = wished(&job, Wish::Cancel) => (JobState::Cancelled, String::new()),
            never = job.keep_saved() => match never {},
        };
        drop(roster);
        if state == JobState::Succeeded {
            checkpoints::keep_newest(&job, 1);
        }
        let is_stored = job.come_to_rest(state, &reason).await;
        // A job that waited for several devices was holding others back.
        cluster.queue.wake();
        if !is_stored {
            job.save_patiently().await;
        }
        drop(control);
    };
    tokio::spawn(supervise.instrument(span));
}

async fn wished(job: &Job, wanted: Wish) {
    let _ = job.wish.subscribe().wait_for(|&wish| wish == wanted).await;
}

enum Beginning {
    Survivors,
    Afresh(Grant),
    Paused,
}

async fn drive(roster: &mut Roster) -> Result<JobState> {
    let (cluster, job) = (roster.cluster.clone(), roster.job.clone());
    loop {
        let grant = match begin(roster).await? {
            Beginning::Survivors => None,
            Beginning::Afresh(grant) => Some(grant),
            Beginning::Paused => {
                roster.disband();
                patiently(&job, || checkpoints::rewind(&cluster, &job)).await?;
                return Ok(JobState::Paused);
            }
        };
        // Read again after waiting: a long queue should not hold every job's list of images.
        let (manifest, demand) = read(&cluster, &job).await?;
        // Boxed, so that a queued job does not hold the room that a run needs.
        let outcome = Box::pin(run::run(roster, &manifest, &demand, grant)).await;
        match outcome {
            Ok(()) => return Ok(JobState::Succeeded),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Yielded) => roster.disband(),
            Err(Stop::Deserted) if roster.blame.deserted() => roster.see_off().await?,
            Err(Stop::Deserted) => {
                bail!("it has lost all its workers again and again, and got no further; see its log")
            }
        }
    }
}

#[tracing::instrument(name = "schedule", skip_all)]
async fn begin(roster: &mut Roster) -> Result<Beginning> {
    let (cluster, job) = (roster.cluster.clone(), roster.job.clone());
    if !roster.members.is_empty() {
        job.explain("waiting for its workers to reconnect");
        let mut deadline = Instant::now() + GRACE.0;
        while roster.has(&[Stage::Absent])
            && let Ok(event) = timeout_at(deadline, roster.next_event()).await
        {
            roster.digest(event)?;
            if roster.has(&[Stage::Returned]) {
                deadline = deadline.min(Instant::now() + GRACE.1);
            }
        }
        if roster.has(&[Stage::Returned]) {
            return Ok(Beginning::Survivors);
        }
        job.warn("every worker is gone; unless one comes back, the job will go on from its last checkpoint");
    }
    if *job.wish.borrow() == Wish::Pause {
        return Ok(Beginning::Paused);
    }
    job.enter(JobState::Queued, "");
    let reading = cluster.reading.acquire().await?;
    let (_, demand) = read(&cluster, &job).await?;
    drop(reading);
    let mut answer = cluster.queue.ask(roster.request(&demand, Vec::new()));
    drop(demand);
    loop {
        tokio::select! {
            biased;
            event = roster.next_event() => {
                roster.digest(event)?;
                if roster.has(&[Stage::Returned]) {
                    drop(answer);
                    return Box::pin(begin(roster)).await;
                }
            }
            () = wished(&job, Wish::Pause) => return Ok(Beginning::Paused),
            answer = &mut answer => {
                let refusal = |reason| anyhow!(roster.blame.open_failure().map_or(reason, str::to_owned));
                return answer?.map(Beginning::Afresh).map_err(refusal);
            }
        }
    }
}

async fn read(cluster: &Arc<Cluster>, job: &Job) -> Result<(Manifest, Demand)> {
    let manifest = job.manifest()?;
    patiently(job, || cluster.read_job(manifest, Uploaded::Configs)).await
}

/// An object store that is away, or a disk that is full, is waited for.
pub async fn patiently<T, F: Future<Output = Result<T>>>(job: &Job, work: impl Fn() -> F) -> Result<T> {
    let may_pass = |error: &FolderError| error.is_full() || matches!(error, FolderError::Archive { .. });
    loop {
        match work().await {
            Err(error) if error.downcast_ref().is_some_and(may_pass) => job.explain(&format!("{error:#}")),
            outcome => return outcome,
        }
        tokio::time::sleep(ARCHIVE_PAUSE).await;
    }
}
