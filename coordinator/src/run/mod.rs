//! Runs a job for one leader term: starts trainers or takes them over, trains, and collects the results.

pub mod checkpoints;
mod job_run;
mod missing;
mod outputs;
mod peers;
mod prepare;
mod routes;
mod stats;
mod train;
mod worker_group;

use std::sync::Arc;

use anyhow::anyhow;
use coord_job::Manifest;
use coord_proto::v1::JobState;
use coord_proto::worker::{Empty, command, task};
use coord_step::{Leader, LeaderConfig, Step};
use job_run::JobRun;
pub use worker_group::{Stage, WorkerGroup};

use crate::queue::Allocation;
use crate::scheduler::{Demand, forecast};

pub enum Stop {
    Failed(anyhow::Error),
    /// No connected member has the training state.
    AllWorkersLost,
    /// The job has released its devices, and its newest checkpoint holds all its progress.
    Yielded,
}

impl<E: Into<anyhow::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// Without an allocation, takes over the trainers that have reconnected.
pub async fn run(
    group: &mut WorkerGroup,
    manifest: &Manifest,
    demand: &Demand,
    allocation: Option<Allocation>,
) -> Result<(), Stop> {
    let _awake = coord_platform::StayAwake::begin("coord is coordinating a job");
    if allocation.is_some() {
        group.kill_all();
    }
    let mut run = JobRun::new(group, manifest, demand).await;
    let schedules = [manifest.model_schedule(), manifest.sample_schedule()];
    let config = |run: &JobRun| LeaderConfig {
        term: run.term,
        batch: run.cadence.slots(),
        last: Step(run.cadence.last_round()),
        sharing: demand.sharing(),
        has_outputs: Arc::new(move |Step(step)| schedules.iter().any(|schedule| schedule.is_due(step))),
        is_local: run.cadence.is_local(),
    };
    let paces = |run: &JobRun| {
        Vec::from_iter(
            run.group.at(&[Stage::Active]).map(|(member, trainer)| (member, demand.slot_pace(trainer.pace))),
        )
    };
    let leader = match allocation {
        Some(allocation) => {
            start(&mut run, allocation).await?;
            Leader::start(config(&run), Step(run.job.step()), paces(&run))
        }
        None => {
            take_over(&mut run).await?;
            Leader::adopt(config(&run), paces(&run))
        }
    };
    run.job.set_state(JobState::Running, "");
    tracing::debug!(job = run.job.id, "the steps begin");
    let has_finished = train::train(&mut run, leader).await?;
    run.group.ids(&[Stage::Starting]).into_iter().for_each(|member| run.group.drop_member(member));
    if has_finished { finish(&mut run).await } else { Err(yield_devices(&mut run).await?) }
}

#[tracing::instrument(name = "prepare", skip_all)]
async fn start(run: &mut JobRun<'_>, allocation: Allocation) -> Result<(), Stop> {
    let (cluster, job, reached) = (run.cluster.clone(), run.job.clone(), run.job.status().last_step());
    job.set_state(JobState::Preparing, "starting the trainers");
    let checkpoint = job.retry_storage(|| checkpoints::rewind(&cluster, &job)).await?;
    match &checkpoint {
        Some(checkpoint) => job.note(format!("resuming from the checkpoint of step {}", checkpoint.step)),
        None if reached > 0 => job.warn("there is no checkpoint; starting again from step 0"),
        None => {}
    }
    run.group.begin_run(run.demand)?;
    let team: Vec<_> = allocation
        .assignments
        .iter()
        .map(|(assignment, _)| (&assignment.device, assignment.fit.pace))
        .collect();
    let (origin, interval) = (job.step(), forecast(run.demand, &team).interval);
    job.record.send_modify(|record| (record.run.origin, record.run.interval) = (origin, interval));
    run.cadence = job_run::cadence_of(&job, run.manifest);
    if interval > 0 {
        job.note(format!("the workers will exchange their weight updates every {interval} steps"));
    }
    prepare::open(run, allocation)?;
    prepare::load_initial_members(run, checkpoint).await?;
    if job.step() < run.manifest.steps() {
        let is_untrained = job.step() == 0;
        let validates = is_untrained && !run.manifest.validation_images.is_empty();
        let tasks = validates
            .then_some(task::Kind::Validate(Empty {}))
            .into_iter()
            .chain(missing::at_current_step(run));
        let title = if is_untrained { "evaluating the untrained model" } else { "making missing results" };
        run.run_tasks(tasks.collect(), title).await?;
    }
    Ok(())
}

#[tracing::instrument(skip_all)]
async fn take_over(run: &mut JobRun<'_>) -> Result<(), Stop> {
    run.job.load_loss().await?;
    prepare::restore_encodings(run).await;
    for member in run.group.ids(&[Stage::Returned]) {
        run.group.set_stage(member, Stage::Active);
        run.send(member, command::Body::Recap(Empty {}), []);
    }
    peers::send_addresses(run);
    Ok(())
}

async fn yield_devices(run: &mut JobRun<'_>) -> Result<Stop, Stop> {
    let checkpoint =
        (checkpoints::newest_step(&run.job) < run.job.step()).then_some(task::Kind::Checkpoint(Empty {}));
    // A paused job may never be resumed, so it leaves a model that can be used.
    let export = (run.is_pausing() && !run.has_model_of_step()).then_some(task::Kind::Export(Empty {}));
    run.run_tasks(checkpoint.into_iter().chain(export).collect(), "saving its progress").await?;
    run.close_all().await.map(|()| Stop::Yielded)
}

/// Exports the model and generates the samples. The final checkpoint lets the job be resumed with more steps.
#[tracing::instrument(skip_all)]
async fn finish(run: &mut JobRun<'_>) -> Result<(), Stop> {
    let (manifest, mut tasks) = (run.manifest, missing::at_current_step(run));
    if checkpoints::newest_step(&run.job) < manifest.steps() {
        tasks.insert(0, task::Kind::Checkpoint(Empty {}));
    }
    run.run_tasks(tasks, "saving the results").await?;
    missing::make_from_stored_weights(run).await?;
    run.close_all().await?;
    let paths = missing::paths(run);
    if paths.contains(&manifest.model_path(manifest.steps())) {
        return Err(anyhow!("no worker delivered the trained weights").into());
    }
    if !paths.is_empty() {
        run.job.warn(format!("never delivered: {}", paths.join(", ")));
    }
    Ok(())
}
