//! What users do to jobs: submit, pause, resume, cancel and remove them.

use std::sync::Arc;

use anyhow::anyhow;
use coord_blobs::{Blob, Keeper};
use coord_job::Manifest;
use coord_job::settings::{Count, JobName, MAX_STEPS, NonNegative};
use coord_proto::v1::{self, JobState};
use tonic::Status;

use crate::access::{Caller, MAX_UNFINISHED_JOBS, Role};
use crate::cluster::{Cluster, Uploaded};
use crate::continuing::{self, EarlierRun};
use crate::jobs::{DesiredState, Job, JobLock, Origin, begin_renting};
use crate::run::checkpoints;
use crate::status::{internal, invalid};
use crate::{gc, lock, renting, supervise};

/// They are part of the job's record, which must fit one of etcd's values.
const MAX_INPUTS_BYTES: usize = 256 << 10;

/// In the returned status, `log_lines` is the number of this attempt's first line.
pub async fn submit(
    cluster: Arc<Cluster>,
    blob: Blob,
    caller: Caller,
    origin: Origin,
) -> Result<v1::Job, Status> {
    if origin.inputs.len() > MAX_INPUTS_BYTES {
        return Err(Status::invalid_argument(
            "the job's [model] and [[data]] tables are over 256 KiB; use fewer or shorter ones",
        ));
    } else if !origin.sweep.is_empty() {
        JobName::try_from(origin.sweep.clone())
            .map_err(|error| Status::invalid_argument(format!("the sweep's name cannot be used: {error}")))?;
    }
    let (manifest, demand) = cluster.read_job(blob, Uploaded::Everything).await.map_err(invalid)?;
    if caller.role != Role::Admin {
        check_user_limits(&cluster, &manifest, &caller)?;
    }
    if let Some(rent) = origin.rent {
        renting::check(&cluster, &manifest, &demand, rent, &caller).await?;
    }
    let earlier = continuing::find(&cluster, &manifest).await;
    let (job, job_lock) = match &earlier {
        EarlierRun::Continues(job, _) => (job.clone(), job.acquire().await),
        _ => cluster.jobs.create(&manifest, blob, &caller.name, origin.clone()).await.map_err(internal)?,
    };
    let v1::Job { log_lines, steps, .. } = job.status();
    let Some(job_lock) = job_lock else { return Ok(job.status()) };
    job.record.send_modify(|record| (record.inputs, record.job.sweep) = (origin.inputs, origin.sweep));
    *lock(&job.rent_status) = origin.rent.map(|_| renting::CHOOSING.into());
    let has_other_outputs = match earlier {
        EarlierRun::Continues(_, old) => note_output_changes(&job, &old, &manifest),
        EarlierRun::Differs(reason) => {
            job.note(reason);
            false
        }
        EarlierRun::None => false,
    };
    if job.state() != JobState::Succeeded || steps != manifest.steps() || has_other_outputs {
        replace_manifest(&job, &manifest, blob);
        supervise::spawn(&cluster, job.clone(), job_lock);
    }
    Ok(v1::Job { log_lines, ..job.status() })
}

/// Submits a manifest that the coordinator has made itself.
pub async fn submit_manifest(
    cluster: &Arc<Cluster>,
    manifest: &Manifest,
    caller: &Caller,
    origin: Origin,
) -> Result<v1::Job, Status> {
    let json = serde_json::to_vec(manifest).map_err(|error| internal(error.into()))?;
    cluster.reserve(json.len() as u64).await?;
    submit(cluster.clone(), cluster.blobs.put(json).await?, caller.clone(), origin).await
}

fn check_user_limits(cluster: &Cluster, manifest: &Manifest, user: &Caller) -> Result<(), Status> {
    let is_unfinished =
        |job: &Arc<Job>| !job.state().has_ended() && job.record.borrow().job.owner == *user.name;
    if manifest.settings.cluster.priority > 0 {
        Err(Status::invalid_argument(
            "a `priority` above 0 goes before other users' jobs, and takes an admin's token",
        ))
    } else if cluster.jobs.all().into_iter().filter(is_unfinished).count() >= MAX_UNFINISHED_JOBS {
        Err(Status::resource_exhausted(format!(
            "you have {MAX_UNFINISHED_JOBS} unfinished jobs; wait for some, or cancel them"
        )))
    } else {
        Ok(())
    }
}

/// Returns whether the job's samples or models have other settings now.
fn note_output_changes(job: &Job, old: &Manifest, new: &Manifest) -> bool {
    let step = checkpoints::newest_step(job);
    let [samples, models] = [new.settings.samples != old.settings.samples, !new.exports_like(old)];
    job.record.send_modify(|record| {
        record.samples_changed_at = samples.then_some(step).or(record.samples_changed_at);
        record.models_changed_at = models.then_some(step).or(record.models_changed_at);
    });
    samples || models
}

fn with_steps(mut manifest: Manifest, steps: Option<Count<1, MAX_STEPS>>) -> Manifest {
    (manifest.settings.train.steps, manifest.settings.train.epochs) = (steps, None);
    manifest
}

/// Gives the job a manifest that trains the same weights. The former final model is kept, renamed after
/// its step.
fn replace_manifest(job: &Job, manifest: &Manifest, blob: Blob) {
    let v1::Job { steps, files, .. } = job.status();
    for file in files.into_iter().filter(|_| steps != manifest.steps()) {
        if let Some(rest) = manifest.within_final_model(&file.path) {
            job.put_file(
                &file.path,
                v1::ResultFile { path: manifest.model_stem(steps) + rest, ..file.clone() },
            );
        }
    }
    job.update(|job| (job.manifest, job.steps) = (Some(blob.into()), manifest.steps()));
}

/// Sets the state that the job's supervisor should reach, and waits until the job is paused or has ended.
async fn request_state(job: &Job, wanted: DesiredState) {
    job.request(wanted);
    let _ = job.record.subscribe().wait_for(|record| record.job.state().is_at_rest()).await;
}

pub async fn pause(job: Arc<Job>) -> Result<v1::Job, Status> {
    if job.acquire().await.is_none() {
        request_state(&job, DesiredState::Pause).await;
    }
    Ok(job.status())
}

pub async fn cancel(job: Arc<Job>) -> Result<v1::Job, Status> {
    while !job.state().has_ended() {
        match job.acquire().await {
            Some(_) if job.state().has_ended() => {}
            Some(_job_lock) => {
                if !job.pause_or_end(JobState::Cancelled, "").await {
                    job.save().await.map_err(internal)?;
                }
            }
            None => request_state(&job, DesiredState::Cancel).await,
        }
    }
    Ok(job.status())
}

async fn lock_if_stopped(cluster: &Cluster, job: &Job, remedy: &str) -> Result<JobLock, Status> {
    let job_lock = job.acquire().await;
    let status = job.status();
    if cluster.jobs.find(&job.id, "").is_none() {
        return Err(Status::not_found(format!("{} has just been removed", status.name)));
    }
    job_lock.ok_or_else(|| {
        Status::invalid_argument(format!("{} is {}; {remedy}", status.name, status.state().name()))
    })
}

pub async fn resume(
    cluster: Arc<Cluster>,
    job: Arc<Job>,
    steps: Option<u32>,
    max_cost: Option<f64>,
) -> Result<v1::Job, Status> {
    if max_cost.is_some() && !job.state().is_at_rest() {
        // A request that will be refused must not stop the job.
        changed_manifest(&cluster, &job, steps, max_cost).await?;
        pause(job.clone()).await?;
    }
    let job_lock =
        lock_if_stopped(&cluster, &job, "only a job that is paused or has ended can be resumed").await?;
    let (manifest, is_changed) = changed_manifest(&cluster, &job, steps, max_cost).await?;
    if is_changed {
        let json = serde_json::to_vec(&manifest).map_err(|error| internal(error.into()))?;
        replace_manifest(&job, &manifest, cluster.blobs.put(json).await?);
    }
    job.record.send_modify(|record| begin_renting(record, &manifest));
    job.note(format!("resumed, to train until step {}", job.status().steps));
    supervise::spawn(&cluster, job.clone(), job_lock);
    job.save().await.map_err(internal)?;
    Ok(job.status())
}

/// Checks that the job can go on with these settings. Also returns whether they differ from those that it has.
async fn changed_manifest(
    cluster: &Cluster,
    job: &Job,
    steps: Option<u32>,
    max_cost: Option<f64>,
) -> Result<(Manifest, bool), Status> {
    let as_limit =
        |cost: f64| NonNegative::new(cost).ok_or(Status::invalid_argument("--max-cost is zero or more"));
    let (max_cost, status) = (max_cost.map(as_limit).transpose()?, job.status());
    if status.steps == 0 {
        return Err(Status::invalid_argument("the job only generated images; run `coord sample` again"));
    }
    let least = status.step.max(1) + u32::from(status.state() == JobState::Succeeded);
    let total = steps.unwrap_or(status.steps);
    let Some(count) = Count::new(total).filter(|_| total >= least) else {
        let message = format!(
            "{} has taken {} steps; give --steps a new total from {least} to {MAX_STEPS}",
            status.name, status.step
        );
        return Err(Status::invalid_argument(message));
    };
    let old = cluster.read_manifest(job.manifest().map_err(internal)?).await.map_err(internal)?;
    let mut manifest = if total == status.steps { old.clone() } else { with_steps(old.clone(), Some(count)) };
    manifest.settings.cluster.max_cost = max_cost.or(old.settings.cluster.max_cost);
    if manifest.steps() != total {
        return Err(invalid(anyhow!(
            "its list of learning rates ends at step {}; submit a job with a longer one",
            manifest.steps()
        )));
    }
    if manifest.settings.cluster.max_cost.is_some_and(|limit| status.cost > limit.get()) {
        return Err(invalid(anyhow!(
            "{} has cost {:.2} already; give a --max-cost above that",
            status.name,
            status.cost
        )));
    }
    let is_changed = manifest != old;
    Ok((manifest, is_changed))
}

pub async fn remove(cluster: Arc<Cluster>, job: Arc<Job>) -> Result<v1::Job, Status> {
    let job_lock = lock_if_stopped(&cluster, &job, "cancel or pause it first").await?;
    cluster.jobs.remove(&job, &job_lock).await.map_err(internal)?;
    if !job.state().has_ended() {
        // This ends the streams of the clients that watch the job.
        job.set_state(JobState::Cancelled, "it was removed");
    }
    let freed_bytes = gc::delete_outputs(&cluster, &job).await.map_err(internal)?;
    Ok(v1::Job { freed_bytes, ..job.status() })
}
