//! Tracks the changes to a job that are in memory but not yet in the store.

use std::collections::{BTreeSet, VecDeque};

use coord_blobs::Blob;
use coord_proto::v1::{LogLine, ResultFile};

use super::history::StepFigures;
use crate::store::{Batch, JobRecord, LOSS_PAGE, key};

#[derive(Default)]
pub(super) struct Unsaved {
    /// The last lines of the log.
    pub lines: VecDeque<LogLine>,
    /// The positions of the result files that are new or changed.
    pub files: BTreeSet<usize>,
    /// Each step's loss and other figures, while the job has trainers.
    pub loss: Option<Vec<StepFigures>>,
    /// The losses up to here are in the store.
    pub stored_steps: usize,
    /// Counts rollbacks of the loss history, so that a save in progress can tell that its step count is
    /// stale.
    pub rewinds: u64,
    /// Blobs to delete once no stored record names them.
    pub obsolete: Vec<Blob>,
}

/// How much of an [`Unsaved`] one save covers.
pub(super) struct SaveSnapshot {
    lines: usize,
    files: Vec<(usize, ResultFile)>,
    steps: usize,
    rewinds: u64,
    obsolete: usize,
}

impl SaveSnapshot {
    pub fn of(unsaved: &Unsaved, record: &JobRecord) -> Self {
        Self {
            lines: unsaved.lines.len(),
            files: unsaved
                .files
                .iter()
                .map(|&position| (position, record.job.files[position].clone()))
                .collect(),
            steps: record.job.step as usize,
            rewinds: unsaved.rewinds,
            obsolete: unsaved.obsolete.len(),
        }
    }
}

impl Unsaved {
    pub fn changes(&self, mut record: JobRecord) -> Batch {
        let (id, files) = (record.job.id.clone(), std::mem::take(&mut record.job.files));
        let mut batch = Batch::default();
        for (line, number) in self.lines.iter().zip(record.job.log_lines as usize - self.lines.len()..) {
            batch = batch.put(key::nth(&key::log(&id), number), line);
        }
        for &position in &self.files {
            batch = batch.put(key::nth(&key::files(&id), position), &files[position]);
        }
        // The newest step that was stored may have got its learning rate and its gradient's norm since.
        let (steps, unchanged) =
            (self.loss.as_deref().unwrap_or_default(), self.stored_steps.saturating_sub(1));
        for (number, page) in steps.chunks(LOSS_PAGE).enumerate().skip(unchanged / LOSS_PAGE) {
            batch = batch.put(key::nth(&key::loss(&id), number), &StepFigures::to_page(page));
        }
        batch.put(key::job(&id), &record)
    }

    /// Returns the blobs that can now be deleted.
    pub fn mark_saved(&mut self, snapshot: SaveSnapshot, now: &JobRecord) -> Vec<Blob> {
        self.lines.drain(..snapshot.lines);
        for (position, _) in
            snapshot.files.iter().filter(|(position, file)| now.job.files[*position] == *file)
        {
            self.files.remove(position);
        }
        if self.rewinds == snapshot.rewinds {
            self.stored_steps = snapshot.steps;
        }
        // A step that is trained again can give the same checkpoint again.
        let is_kept = |blob: &Blob| now.checkpoints.iter().any(|kept| kept.state == Some((*blob).into()));
        self.obsolete.drain(..snapshot.obsolete).filter(|blob| !is_kept(blob)).collect()
    }
}
