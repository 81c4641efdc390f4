//! Records what trainers report besides steps: result files, checkpoints and log lines.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use coord_proto::v1::{JobState, ResultFile};
use coord_proto::worker::report::Body;
use coord_proto::worker::{Checkpoint, Updated};
use coord_step::{Committed, Step};

use super::checkpoints;
use super::stats::RunStats;
use crate::jobs::Job;
use crate::store::CheckpointRecord;

const MAX_FILES: usize = 100_000;

#[derive(Default)]
pub struct Outputs {
    /// How many checkpoints the job keeps; unknown until a leader has read its manifest.
    pub keep: Option<usize>,
    /// Checkpoints of steps that a worker applied before their commit. They are accepted once a leader has
    /// committed those steps.
    provisional: Vec<Checkpoint>,
    /// The figures of such a step's update.
    provisional_update: Option<Updated>,
    stats: RunStats,
}

impl Outputs {
    /// Records an output. Any other report is returned to the caller.
    pub fn handle(&mut self, job: &Job, from: &str, report: Body) -> Result<Option<Body>> {
        match report {
            Body::Note(text) => job.note(format!("{from}: {text}")),
            Body::Warning(text) => job.warn(format!("{from}: {text}")),
            Body::Fetching(progress) if job.state() == JobState::Preparing => {
                let [done, total] = [progress.done_bytes, progress.total_bytes].map(ByteSize);
                job.set_reason(&format!("sending the job to {from}: {done} of {total}"));
            }
            Body::Blocked(text) => job.set_reason(&format!("saving on {from} waits: {text}")),
            Body::Fetching(_) | Body::Heartbeat(_) => {}
            Body::UntrainedLoss(loss) => {
                job.update(|job| job.untrained_validation_loss = Some(loss));
                job.note(format!("the held-out loss is {loss:.5} before training"));
            }
            Body::Updated(update) if update.step > job.step() => self.provisional_update = Some(update),
            Body::Updated(update) => job.record_update(update),
            Body::File(file) => add_file(job, file)?,
            Body::Checkpoint(checkpoint) => {
                self.provisional.push(checkpoint);
                self.accept_checkpoints(job);
            }
            answer => return Ok(Some(answer)),
        }
        Ok(None)
    }

    fn accept_checkpoints(&mut self, job: &Job) {
        let (Some(keep), committed) = (self.keep, job.step()) else { return };
        for Checkpoint { step, state } in
            self.provisional.extract_if(.., |checkpoint| checkpoint.step <= committed)
        {
            let samples = self.stats.samples_at(&job.record.borrow(), step);
            if checkpoints::add(job, CheckpointRecord { step, state, samples }, keep) {
                job.note(format!("saved a checkpoint at step {step}"));
            }
        }
    }

    pub fn commit(&mut self, job: &Job, step: Committed, seconds: Option<f64>) {
        job.set_step(step.step.0, Some(step.loss), |record| self.stats.commit(record, step, seconds));
        self.provisional_update
            .take_if(|update| update.step <= job.step())
            .inspect(|&update| job.record_update(update));
        self.accept_checkpoints(job);
    }

    /// Moves the job to the step at which a new leader has found its members.
    pub fn adopt(&mut self, job: &Job, applied: Step, journal: Vec<Committed>) {
        for step in journal {
            if (job.step() + 1..=applied.0).contains(&step.step.0) {
                self.commit(job, step, None);
            }
        }
        job.set_step(applied.0, None, |record| self.stats.undo(record, applied.0));
        self.accept_checkpoints(job);
        self.provisional.clear();
    }
}

fn add_file(job: &Job, file: ResultFile) -> Result<()> {
    ensure!(coord_job::is_result_path(&file.path), "a worker delivered a file with a forbidden name");
    ensure!(
        job.record.borrow().job.files.len() < MAX_FILES,
        "it has made {MAX_FILES} files; save models and generate samples less often"
    );
    // An output that is made twice differs in its dates, and a user may have fetched the first. So it is
    // replaced only under new settings, or in a diffusers folder, whose files must come from one export.
    let may_replace = match file.path.ends_with(".png") {
        true => job.record.borrow().samples_changed_at.is_some(),
        false => job.record.borrow().models_changed_at.is_some() || file.path.contains('/'),
    };
    let is_duplicate =
        |old: &ResultFile| *old == file || !may_replace && (&old.path, old.step) == (&file.path, file.step);
    if !job.record.borrow().job.files.iter().any(is_duplicate) {
        let loss = file.validation_loss.map(|loss| format!(", whose held-out loss is {loss:.5}"));
        job.note(format!("made {}{}", file.path, loss.unwrap_or_default()));
        job.put_file(&file.path.clone(), file);
    }
    Ok(())
}
