//! One run of a job on one set of devices: prepare, train, and collect the results.

pub mod checkpoints;
mod crew;
mod ledger;
mod prepare;
mod train;

use std::collections::HashSet;

use anyhow::anyhow;
use coord_job::Manifest;
use coord_proto::v1::JobState;
use coord_proto::worker::{Checkpoint, Empty, task};
use crew::Crew;

use crate::cluster::Cluster;
use crate::dispatch::Grant;
use crate::jobs::Job;
use crate::scheduler::Demand;

pub enum Stop {
    Failed(anyhow::Error),
    /// Every member is gone, the last through no fault of the job's.
    Deserted,
}

impl<E: Into<anyhow::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub async fn run(
    cluster: &Cluster,
    job: &Job,
    manifest: &Manifest,
    demand: &Demand,
    grant: Grant,
    checkpoint: Option<Checkpoint>,
) -> Result<(), Stop> {
    job.record.send_modify(|record| record.runs += 1);
    job.enter(JobState::Preparing, "starting the trainers");
    let resuming = checkpoint.as_ref().map(|checkpoint| checkpoint.step);
    if let Some(step) = resuming {
        job.note(format!("resuming from the checkpoint of step {step}")).await;
    }
    for line in grant.placement.describe() {
        job.note(line).await;
    }
    let mut crew = Crew::new(cluster, job, manifest, grant);
    job.save().await?;

    let (ports, _ticket) = prepare::open(&mut crew).await?;
    let latents = prepare::encode(&mut crew).await?;
    prepare::load(&mut crew, &ports, latents, checkpoint).await?;
    let samples = &manifest.settings.samples;
    let draws = || (0..samples.prompts.len() as u32).map(task::Kind::Draw);
    if samples.at_start && resuming.is_none() {
        crew.share_out(draws().collect(), "drawing samples").await?;
    }

    job.enter(JobState::Running, "");
    job.save().await?;
    train::train(&mut crew, demand).await?;

    crew.share_out([task::Kind::Export(Empty {})].into_iter().chain(draws()).collect(), "saving the results")
        .await?;
    crew.dismiss_all().await?;
    let made: HashSet<_> = job.status().files.into_iter().map(|file| file.path).collect();
    let missing: Vec<_> = manifest.due_files().filter(|path| !made.contains(path)).collect();
    if missing.contains(&manifest.model_path(manifest.steps())) {
        return Err(anyhow!("no worker delivered the trained weights").into());
    }
    if !missing.is_empty() {
        job.warn(format!("never delivered: {}", missing.join(", "))).await;
    }
    Ok(())
}
