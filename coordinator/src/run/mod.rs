//! One leader's part in a job: it starts trainers or takes them over, trains, and collects what they leave.

pub mod checkpoints;
mod crew;
mod deliveries;
mod ledger;
mod peers;
mod prepare;
mod roster;
mod routes;
mod train;

use std::collections::HashSet;

use anyhow::anyhow;
use coord_job::Manifest;
use coord_proto::v1::JobState;
use coord_proto::worker::{Empty, command, task};
use coord_step::{Leader, LeaderConfig, Step};
use crew::Crew;
pub use roster::{Roster, Stage};

use crate::dispatch::Grant;
use crate::scheduler::{Demand, forecast};
use crate::supervise::patiently;

pub enum Stop {
    Failed(anyhow::Error),
    /// No member that is connected has the state.
    Deserted,
    /// The job has given up its devices, and its newest checkpoint has all that it has done.
    Yielded,
}

impl<E: Into<anyhow::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// Without a grant, it goes on with the trainers that have returned.
pub async fn run(
    roster: &mut Roster,
    manifest: &Manifest,
    demand: &Demand,
    grant: Option<Grant>,
) -> Result<(), Stop> {
    if grant.is_some() {
        roster.disband();
    }
    let mut crew = Crew::new(roster, manifest, demand).await;
    let config = |crew: &Crew| LeaderConfig {
        term: crew.term,
        batch: crew.cadence.slots(),
        last: Step(crew.cadence.last_round()),
        sharing: demand.sharing(),
    };
    let paces = |crew: &Crew| {
        Vec::from_iter(
            crew.roster.at(&[Stage::Active]).map(|(member, one)| (member, demand.slot_pace(one.pace))),
        )
    };
    let leader = match grant {
        Some(grant) => {
            start(&mut crew, grant).await?;
            Leader::start(config(&crew), Step(crew.job.step()), paces(&crew))
        }
        None => {
            take_over(&mut crew).await?;
            Leader::adopt(config(&crew), paces(&crew))
        }
    };
    crew.job.enter(JobState::Running, "");
    tracing::debug!(job = crew.job.id, "the steps begin");
    let has_finished = train::train(&mut crew, leader).await?;
    crew.roster.ids(&[Stage::Starting]).into_iter().for_each(|member| crew.roster.drop_member(member));
    if has_finished { finish(&mut crew).await } else { Err(give_way(&mut crew).await?) }
}

fn draws(manifest: &Manifest) -> impl Iterator<Item = task::Kind> + use<> {
    (0..manifest.settings.samples.prompts.len() as u32).map(task::Kind::Sample)
}

#[tracing::instrument(name = "prepare", skip_all)]
async fn start(crew: &mut Crew<'_>, grant: Grant) -> Result<(), Stop> {
    let (cluster, job, reached) = (crew.cluster.clone(), crew.job.clone(), crew.job.step());
    job.enter(JobState::Preparing, "starting the trainers");
    let checkpoint = patiently(&job, || checkpoints::rewind(&cluster, &job)).await?;
    match &checkpoint {
        Some(checkpoint) => job.note(format!("resuming from the checkpoint of step {}", checkpoint.step)),
        None if reached > 0 => job.warn("there is no checkpoint; starting again from step 0"),
        None => {}
    }
    crew.roster.found(crew.demand)?;
    let team: Vec<_> = grant.seats.iter().map(|(seat, _)| (&seat.offer, seat.fit.pace)).collect();
    let (origin, interval) = (job.step(), forecast(crew.demand, &team).interval);
    job.record.send_modify(|record| (record.run.origin, record.run.interval) = (origin, interval));
    crew.cadence = crew::cadence_of(&job, crew.manifest);
    if interval > 0 {
        job.note(format!("the workers will exchange what they have learnt every {interval} steps"));
    }
    prepare::open(crew, grant)?;
    prepare::first_members(crew, checkpoint).await?;
    if job.step() == 0 && !crew.manifest.only_samples {
        let validate = crew.manifest.validation_images.first().map(|_| task::Kind::Validate(Empty {}));
        let draws = draws(crew.manifest).filter(|_| crew.manifest.settings.samples.at_start);
        crew.share_out(validate.into_iter().chain(draws).collect(), "trying the untrained model").await?;
    }
    Ok(())
}

#[tracing::instrument(skip_all)]
async fn take_over(crew: &mut Crew<'_>) -> Result<(), Stop> {
    crew.job.load_loss().await?;
    prepare::recall_latents(crew).await;
    for member in crew.roster.ids(&[Stage::Returned]) {
        crew.roster.set_stage(member, Stage::Active);
        crew.send(member, command::Body::Recap(Empty {}), []);
    }
    peers::introduce(crew);
    Ok(())
}

async fn give_way(crew: &mut Crew<'_>) -> Result<Stop, Stop> {
    if checkpoints::newest_step(&crew.job) < crew.job.step() {
        crew.share_out(vec![task::Kind::Checkpoint(Empty {})], "saving a checkpoint").await?;
    }
    crew.dismiss_all().await.map(|()| Stop::Yielded)
}

/// The last checkpoint is kept so that the job can be trained on.
#[tracing::instrument(skip_all)]
async fn finish(crew: &mut Crew<'_>) -> Result<(), Stop> {
    let (manifest, saves) = (crew.manifest, [task::Kind::Export(Empty {}), task::Kind::Checkpoint(Empty {})]);
    crew.share_out(
        saves.into_iter().filter(|_| !manifest.only_samples).chain(draws(manifest)).collect(),
        "making the results",
    )
    .await?;
    crew.dismiss_all().await?;
    let made: HashSet<_> = crew.job.status().files.into_iter().map(|file| file.path).collect();
    let missing: Vec<_> = manifest.due_files().filter(|path| !made.contains(path)).collect();
    if missing.contains(&manifest.model_path(manifest.steps())) {
        return Err(anyhow!("no worker delivered the trained weights").into());
    }
    if !missing.is_empty() {
        crew.job.warn(format!("never delivered: {}", missing.join(", ")));
    }
    Ok(())
}
