//! One job's state. It changes in memory at once and is saved in the background, so no step waits for the
//! store.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use backon::{ConstantBuilder, Retryable};
use coord_blobs::{Blob, BlobStore, FolderError};
use coord_proto::printable;
use coord_proto::v1::{self, JobState, LogLine, LossHistory, ResultFile};
use coord_proto::worker::Updated;
use tokio::sync::{Notify, OwnedMutexGuard, watch};

use super::history::StepFigures;
use super::unsaved::{SaveSnapshot, Unsaved};
use crate::store::{JobRecord, Store, key};
use crate::{lock, unix_time};

const MAX_TEXT_CHARS: usize = 2000;
const MAX_LOG_LINES: u64 = 200_000;
const RETRY_FOREVER: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_secs(2)).without_max_times();

/// The state that a user has requested for a queued or running job. Later variants override earlier ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DesiredState {
    Run,
    Pause,
    Cancel,
}

/// Only the holder of this lock changes a job's state.
pub type JobLock = OwnedMutexGuard<()>;

pub struct Job {
    pub id: String,
    pub record: watch::Sender<JobRecord>,
    pub desired_state: watch::Sender<DesiredState>,
    /// Set if the job pauses by itself.
    pause_reason: Mutex<Option<String>>,
    /// What a queued job shows instead of the scheduler's reason, while it waits for a rented machine.
    pub rent_status: Mutex<Option<String>>,
    job_lock: Arc<tokio::sync::Mutex<()>>,
    unsaved: Mutex<Unsaved>,
    saving: tokio::sync::Mutex<()>,
    wants_saving: Notify,
    store: Store,
    blobs: Arc<BlobStore>,
}

fn sanitize(text: &str) -> String {
    printable(text).chars().take(MAX_TEXT_CHARS).collect()
}

impl Job {
    pub(super) fn new(record: JobRecord, store: Store, blobs: Arc<BlobStore>) -> Arc<Self> {
        Arc::new(Self {
            id: record.job.id.clone(),
            record: watch::Sender::new(record),
            desired_state: watch::Sender::new(DesiredState::Run),
            pause_reason: Mutex::default(),
            rent_status: Mutex::default(),
            job_lock: Arc::default(),
            unsaved: Mutex::default(),
            saving: Default::default(),
            wants_saving: Notify::new(),
            store,
            blobs,
        })
    }

    pub fn status(&self) -> v1::Job {
        self.record.borrow().status()
    }

    pub fn state(&self) -> JobState {
        self.record.borrow().job.state()
    }

    pub fn step(&self) -> u32 {
        self.record.borrow().job.step
    }

    pub fn manifest(&self) -> Result<Blob> {
        Ok(Blob::from_wire(self.record.borrow().job.manifest.as_ref())?)
    }

    /// Takes the job's lock. Returns `None` while the job is queued or running, since its supervisor holds
    /// it.
    pub async fn acquire(&self) -> Option<JobLock> {
        loop {
            match self.job_lock.clone().try_lock_owned() {
                Ok(job_lock) => return Some(job_lock),
                // The holder is about to release the lock or to restart the job.
                Err(_) if self.state().is_at_rest() => tokio::time::sleep(Duration::from_millis(10)).await,
                Err(_) => return None,
            }
        }
    }

    pub fn request(&self, wanted: DesiredState) {
        self.desired_state.send_modify(|old| *old = wanted.max(*old));
    }

    /// Forgets any earlier request to pause or cancel.
    pub fn request_run(&self) {
        *lock(&self.pause_reason) = None;
        self.desired_state.send_replace(DesiredState::Run);
    }

    /// Pauses the job although no user has asked for it. The first reason is kept.
    pub fn request_pause(&self, reason: String) {
        lock(&self.pause_reason).get_or_insert(reason);
        self.request(DesiredState::Pause);
    }

    pub fn pause_reason(&self) -> Option<String> {
        lock(&self.pause_reason).clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut v1::Job)) {
        self.record.send_modify(|record| change(&mut record.job));
    }

    pub fn set_state(&self, state: JobState, reason: &str) {
        self.update(|job| (job.state, job.reason) = (state.into(), sanitize(reason)));
    }

    /// Shows in the job's status what it is waiting for or busy with.
    pub fn set_reason(&self, reason: &str) {
        self.record.send_if_modified(|JobRecord { job, .. }| {
            let is_new = job.reason != reason && !job.state().is_at_rest();
            if is_new {
                job.reason = sanitize(reason);
            }
            is_new
        });
    }

    pub fn note(&self, text: impl AsRef<str>) {
        self.log(LogLine { text: sanitize(text.as_ref()), ..Default::default() });
    }

    pub fn warn(&self, text: impl AsRef<str>) {
        self.log(LogLine { text: sanitize(text.as_ref()), warning: true, ..Default::default() });
    }

    fn log(&self, line: LogLine) {
        if self.record.borrow().job.log_lines >= MAX_LOG_LINES && !line.is_last {
            return;
        }
        tracing::info!(job = self.id, "{}", line.text);
        let mut unsaved = lock(&self.unsaved);
        unsaved.lines.push_back(LogLine { unix_millis: unix_time().as_millis() as u64, ..line });
        self.update(|job| job.log_lines += 1);
        self.save_soon();
    }

    pub async fn log_from(&self, first: u64) -> Result<Vec<LogLine>> {
        let (unsaved, stored) = {
            let unsaved = lock(&self.unsaved);
            (unsaved.lines.clone(), self.record.borrow().job.log_lines - unsaved.lines.len() as u64)
        };
        let mut lines = Vec::new();
        if first < stored {
            let log = key::log(&self.id);
            let found = self.store.scan(&log, &key::nth(&log, first as usize)).await?;
            lines.extend(found.into_iter().map(|(_, line)| line).take((stored - first) as usize));
        }
        lines.extend(unsaved.into_iter().skip(first.saturating_sub(stored) as usize));
        Ok(lines)
    }

    /// Replaces the result file at `path`, or appends `file` if there is none.
    pub fn put_file(&self, path: &str, file: ResultFile) {
        let mut unsaved = lock(&self.unsaved);
        self.update(|job| {
            let position = job.files.iter().position(|old| old.path == path).unwrap_or(job.files.len());
            job.files.splice(position..job.files.len().min(position + 1), [file]);
            unsaved.files.insert(position);
        });
        self.save_soon();
    }

    /// Applies `change`, and deletes the blobs that it returns once the changed record is saved.
    pub fn discard(&self, change: impl FnOnce(&mut JobRecord) -> Vec<Blob>) {
        let mut unsaved = lock(&self.unsaved);
        self.record.send_modify(|record| unsaved.obsolete.extend(change(record)));
        self.save_soon();
    }

    pub async fn loss_history(&self) -> Result<LossHistory> {
        Ok(StepFigures::to_page(&self.step_figures().await?))
    }

    async fn step_figures(&self) -> Result<Vec<StepFigures>> {
        if let Some(steps) = lock(&self.unsaved).loss.clone() {
            return Ok(steps);
        }
        let pages = key::loss(&self.id);
        let pages = self.store.scan::<LossHistory>(&pages, &pages).await?;
        let mut steps: Vec<_> =
            pages.into_iter().flat_map(|(_, page)| StepFigures::from_page(page)).collect();
        steps.resize(self.record.borrow().job.last_step() as usize, StepFigures::UNKNOWN);
        Ok(steps)
    }

    /// Adds to a committed step what its update has shown.
    pub fn record_update(&self, Updated { step, learning_rate, gradient_norm }: Updated) {
        let mut unsaved = lock(&self.unsaved);
        let Some(index) = (step as usize).checked_sub(1) else { return };
        if let Some(figures) = unsaved.loss.as_mut().and_then(|steps| steps.get_mut(index)) {
            (figures.learning_rate, figures.gradient_norm) = (learning_rate as f32, gradient_norm as f32);
        }
    }

    /// Loads the loss history into memory. Call this before [`Self::set_step`].
    pub async fn load_loss(&self) -> Result<()> {
        let loss = self.step_figures().await?;
        let mut unsaved = lock(&self.unsaved);
        if unsaved.loss.is_none() {
            (unsaved.stored_steps, unsaved.loss) = (loss.len(), Some(loss));
        }
        Ok(())
    }

    /// Moves the job forwards to `step` with that step's loss, or backwards, and applies `change` in the same
    /// update.
    pub fn set_step(&self, step: u32, loss: Option<f64>, change: impl FnOnce(&mut JobRecord)) {
        let mut unsaved = lock(&self.unsaved);
        let history = unsaved.loss.get_or_insert_default();
        let goes_back = history.len() > step as usize;
        history.resize(step as usize, StepFigures::UNKNOWN);
        if let Some((last, loss)) = history.last_mut().zip(loss) {
            last.loss = loss as f32;
        }
        if goes_back {
            (unsaved.stored_steps, unsaved.rewinds) =
                (unsaved.stored_steps.min(step as usize), unsaved.rewinds + 1);
        }
        self.record.send_modify(|record| {
            change(record);
            (record.job.step, record.job.reached_step) = (step, 0);
        });
    }

    pub fn stored_step(&self) -> u32 {
        lock(&self.unsaved).stored_steps as u32
    }

    pub fn save_soon(&self) {
        self.wants_saving.notify_one();
    }

    pub async fn autosave(&self) -> Infallible {
        loop {
            self.wants_saving.notified().await;
            self.save_with_retry().await;
        }
    }

    /// Retries until the save succeeds: a full or unreachable store must not lose a job.
    pub async fn save_with_retry(&self) {
        let mut has_warned = false;
        let warn_once = |error: &anyhow::Error, _| {
            if !std::mem::replace(&mut has_warned, true) {
                self.warn(format!("{error:#}; trying again"));
            }
        };
        let _ = (|| self.save()).retry(RETRY_FOREVER).notify(warn_once).await;
    }

    /// Retries `work` while the object store is unreachable or the disk is full, and shows the cause in the
    /// job's status.
    pub async fn retry_storage<T, F: Future<Output = Result<T>>>(&self, work: impl Fn() -> F) -> Result<T> {
        let is_transient =
            |error: &FolderError| error.is_full() || matches!(error, FolderError::Archive { .. });
        work.retry(RETRY_FOREVER)
            .when(|error| error.downcast_ref().is_some_and(is_transient))
            .notify(|error, _| self.set_reason(&format!("{error:#}")))
            .await
    }

    pub async fn save(&self) -> Result<()> {
        self.save_as(|_| ()).await
    }

    async fn save_as(&self, amend: impl FnOnce(&mut v1::Job)) -> Result<()> {
        let _guard = self.saving.lock().await;
        let (batch, snapshot) = {
            let unsaved = lock(&self.unsaved);
            let mut record = self.record.borrow().clone();
            amend(&mut record.job);
            let snapshot = SaveSnapshot::of(&unsaved, &record);
            (unsaved.changes(record), snapshot)
        };
        self.store.write(batch).await?;
        let obsolete = lock(&self.unsaved).mark_saved(snapshot, &self.record.borrow());
        for blob in obsolete {
            if let Err(error) = self.blobs.remove(&blob).await {
                tracing::warn!(job = self.id, "a checkpoint is left to the next collection: {error}");
            }
        }
        Ok(())
    }

    /// Saves a paused or final state before publishing it, since `coord run` exits as soon as it sees one.
    /// Returns whether the save succeeded.
    pub async fn pause_or_end(&self, state: JobState, reason: &str) -> bool {
        let text = match state {
            JobState::Paused => {
                sanitize(format!("paused at step {}: {reason}", self.step()).trim_end_matches([':', ' ']))
            }
            _ => sanitize([state.name(), reason].join(": ").trim_end_matches([':', ' '])),
        };
        self.log(LogLine {
            text,
            warning: !reason.is_empty(),
            is_last: state.has_ended(),
            ..Default::default()
        });
        self.record.send_modify(|record| {
            record.run = Default::default();
            record.job.workers.iter_mut().for_each(|worker| worker.share = 0);
        });
        let apply_state = |job: &mut v1::Job| (job.state, job.reason) = (state.into(), sanitize(reason));
        let is_stored = self.save_as(apply_state).await.is_ok();
        lock(&self.unsaved).loss.take_if(|_| is_stored);
        self.update(apply_state);
        is_stored
    }
}
