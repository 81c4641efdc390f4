//! Makes again the models and samples that a lost worker had not delivered, wherever their weights still
//! exist: on the other workers, in a checkpoint, or in a saved model.

use std::collections::{BTreeMap, HashSet};

use coord_blobs::Blob;
use coord_job::{Manifest, Output};
use coord_proto::worker::{Checkpoint, Empty, Load, Task, command, task};
use coord_step::MemberId;

use super::job_run::JobRun;
use super::{Stop, prepare};
use crate::store::JobRecord;

/// The outputs that are due at `steps`, and have not been delivered. With `counts_outdated`, so are those
/// of the step at which their settings changed.
fn undelivered(
    manifest: &Manifest,
    record: &JobRecord,
    steps: impl Iterator<Item = u32>,
    counts_outdated: bool,
) -> Vec<(u32, Output)> {
    let made: HashSet<_> = record.job.files.iter().map(|file| file.path.as_str()).collect();
    let due = steps.flat_map(|step| manifest.outputs_at(step).into_iter().map(move |output| (step, output)));
    let is_missing = |&(step, output): &(u32, Output)| match if output == Output::Model {
        record.models_changed_at
    } else {
        record.samples_changed_at
    } {
        Some(changed) if step < changed => false,
        Some(changed) if step == changed && counts_outdated => true,
        _ => !made.contains(&*manifest.output_path(step, output)),
    };
    due.filter(is_missing).collect()
}

fn task_for(output: Output) -> task::Kind {
    match output {
        Output::Model => task::Kind::Export(Empty {}),
        Output::Sample(prompt) => task::Kind::Sample(prompt),
    }
}

/// The tasks for what the job still lacks of its current step.
pub fn at_current_step(run: &JobRun) -> Vec<task::Kind> {
    let record = run.job.record.borrow();
    let missing = undelivered(run.manifest, &record, [record.job.step].into_iter(), true);
    missing.into_iter().map(|(_, output)| task_for(output)).collect()
}

/// Passes a lost member's outputs of the last commit to the others. The leader plans no step ahead near
/// outputs, so they still have its weights. `ranks` are the members of that commit.
pub fn hand_over(run: &JobRun, ranks: &mut [MemberId], lost: MemberId, survivors: &[MemberId]) {
    let Some(&heir) = survivors.iter().find(|&&member| member != lost) else { return };
    let step = run.job.step();
    let missing = undelivered(run.manifest, &run.job.record.borrow(), [step].into_iter(), false);
    for (_, output) in missing {
        if step < run.manifest.steps() && ranks.get(output.rank(ranks.len())) == Some(&lost) {
            run.send(heir, command::Body::Task(Task { id: 0, kind: Some(task_for(output)) }), []);
        }
    }
    ranks.iter_mut().filter(|member| **member == lost).for_each(|member| *member = heir);
}

/// The path of every output that a finished job lacks.
pub fn paths(run: &JobRun) -> Vec<String> {
    let missing = undelivered(run.manifest, &run.job.record.borrow(), 0..=run.manifest.steps(), false);
    missing.into_iter().map(|(step, output)| run.manifest.output_path(step, output)).collect()
}

fn of_earlier_steps(run: &JobRun) -> Vec<(u32, Output)> {
    undelivered(run.manifest, &run.job.record.borrow(), 0..run.manifest.steps(), false)
}

/// Runs after the final checkpoint, since it replaces the workers' weights.
pub async fn make_from_stored_weights(run: &mut JobRun<'_>) -> Result<(), Stop> {
    if of_earlier_steps(run).is_empty() {
        return Ok(());
    }
    run.flush().await?;
    for missing in of_earlier_steps(run).chunk_by(|a, b| a.0 == b.0) {
        let step = missing[0].0;
        let load = stored_weights(run.manifest, &run.job.record.borrow(), step);
        if let Some(load) = load {
            run.job.note(format!("making again what was not delivered of step {step}"));
            prepare::load_on_all(run, load).await?;
            run.run_tasks(
                missing.iter().map(|&(_, output)| task_for(output)).collect(),
                "making missing results",
            )
            .await?;
        }
    }
    Ok(())
}

fn stored_weights(manifest: &Manifest, record: &JobRecord, step: u32) -> Option<Load> {
    let load = Load { origin: step, ..Default::default() };
    if let Some(kept) = record.checkpoints.iter().find(|checkpoint| checkpoint.step == step) {
        return Some(Load { checkpoint: Some(Checkpoint { step, state: kept.state.clone() }), ..load });
    }
    let files = record.job.files.iter().filter(|file| file.step == step);
    let results: BTreeMap<_, _> = files
        .filter_map(|file| Some((file.path.clone(), Blob::from_wire(file.blob.as_ref()).ok()?)))
        .collect();
    let saved_model =
        manifest.model_saved_at(step, &results)?.into_iter().map(|(name, blob)| (name, blob.into()));
    Some(Load { saved_model: saved_model.collect(), ..load })
}
