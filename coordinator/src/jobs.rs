//! Every job's current state, which the store trails and clients watch.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use coord_blobs::Blob;
use coord_job::Manifest;
use coord_proto::printable;
use coord_proto::v1::{self, JobState, LogLine, LossHistory};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::store::{Batch, JobRecord, Store, key};
use crate::{lock, unix_time};

pub struct Job {
    pub id: String,
    pub cancel: CancellationToken,
    /// Whether a task looks after it. Only that task changes its state, saves it and logs.
    pub supervised: AtomicBool,
    pub record: watch::Sender<JobRecord>,
    /// Each step's loss, while the job is active.
    pub loss: Mutex<Option<Vec<f32>>>,
    store: Store,
}

impl Job {
    fn new(record: JobRecord, store: Store) -> Arc<Self> {
        Arc::new(Self {
            id: record.job.id.clone(),
            cancel: CancellationToken::new(),
            supervised: AtomicBool::new(false),
            record: watch::Sender::new(record),
            loss: Mutex::new(None),
            store,
        })
    }

    pub fn status(&self) -> v1::Job {
        self.record.borrow().job.clone()
    }

    pub fn state(&self) -> JobState {
        self.record.borrow().job.state()
    }

    /// Changes what clients see, without touching the disk.
    pub fn update(&self, change: impl FnOnce(&mut v1::Job)) {
        self.record.send_modify(|record| change(&mut record.job));
    }

    pub fn enter(&self, state: JobState, reason: impl Into<String>) {
        self.update(|job| (job.state, job.reason) = (state.into(), reason.into()));
    }

    pub async fn save(&self) -> Result<()> {
        let record = self.record.borrow().clone();
        self.write(&record).await
    }

    async fn write(&self, record: &JobRecord) -> Result<()> {
        let mut batch = Batch::default().put(key::job(&self.id), record);
        if let Some(loss) = lock(&self.loss).clone() {
            batch = batch.put(key::loss(&self.id), &LossHistory { loss });
        }
        self.store.write(batch).await
    }

    /// Stores the job's end before anyone hears of it: `coord run` exits when it does.
    pub async fn end(&self, state: JobState, reason: String) {
        let text = printable([state.name(), &reason].join(": ").trim_end_matches([':', ' ']));
        self.log(LogLine { text, warning: state == JobState::Failed, is_last: true, ..Default::default() })
            .await;
        let mut record = self.record.borrow().clone();
        (record.job.state, record.job.reason) = (state.into(), reason);
        record.job.workers.iter_mut().for_each(|worker| worker.share = 0);
        match self.write(&record).await {
            Ok(()) => *lock(&self.loss) = None,
            Err(error) => tracing::error!(job = self.id, "its end was not stored: {error:#}"),
        }
        self.record.send_replace(record);
    }

    pub async fn loss_history(&self) -> Result<Vec<f32>> {
        if let Some(loss) = lock(&self.loss).clone() {
            return Ok(loss);
        }
        Ok(self.store.get::<LossHistory>(key::loss(&self.id)).await?.unwrap_or_default().loss)
    }

    pub async fn note(&self, text: impl AsRef<str>) {
        self.log(LogLine { text: printable(text.as_ref()), ..Default::default() }).await;
    }

    pub async fn warn(&self, text: impl AsRef<str>) {
        self.log(LogLine { text: printable(text.as_ref()), warning: true, ..Default::default() }).await;
    }

    /// Saves the job too, so that its count of lines is never behind them.
    async fn log(&self, mut line: LogLine) {
        line.unix_millis = unix_time().as_millis() as u64;
        tracing::info!(job = self.id, "{}", line.text);
        let mut record = self.record.borrow().clone();
        let batch = Batch::default().put(key::log_line(&self.id, record.job.log_lines), &line);
        record.job.log_lines += 1;
        match self.store.write(batch.put(key::job(&self.id), &record)).await {
            Ok(()) => self.update(|job| job.log_lines = record.job.log_lines),
            Err(error) => tracing::error!(job = self.id, "a line of its log was not stored: {error:#}"),
        }
    }

    pub async fn log_from(&self, first: u64) -> Result<Vec<LogLine>> {
        let lines = self.store.scan(&key::log(&self.id), &key::log_line(&self.id, first)).await?;
        Ok(lines.into_iter().map(|(_, line)| line).collect())
    }
}

pub struct Jobs {
    by_id: Mutex<HashMap<String, Arc<Job>>>,
    next_sequence: AtomicU64,
    store: Store,
}

impl Jobs {
    pub async fn load(store: &Store) -> Result<Self> {
        let records = store.scan::<JobRecord>(key::JOBS, key::JOBS).await?;
        let next_sequence = records.iter().map(|(_, record)| record.sequence + 1).max().unwrap_or(0);
        let jobs =
            records.into_iter().map(|(_, record)| (record.job.id.clone(), Job::new(record, store.clone())));
        Ok(Self {
            by_id: Mutex::new(jobs.collect()),
            next_sequence: next_sequence.into(),
            store: store.clone(),
        })
    }

    pub async fn create(&self, manifest: &Manifest, blob: Blob) -> Result<Arc<Job>> {
        let mut id = String::new();
        while id.is_empty() || lock(&self.by_id).contains_key(&id) {
            id = hex::encode(rand::random::<[u8; 4]>());
        }
        let status = v1::Job {
            id: id.clone(),
            name: manifest.name.to_string(),
            state: JobState::Queued.into(),
            steps: manifest.steps(),
            manifest: Some(blob.into()),
            submitted_at: unix_time().as_secs(),
            ..Default::default()
        };
        let sequence = self.next_sequence.fetch_add(1, Ordering::Relaxed);
        let job = Job::new(JobRecord { job: status, sequence, ..Default::default() }, self.store.clone());
        job.save().await?;
        lock(&self.by_id).insert(id, job.clone());
        Ok(job)
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Job>> {
        let mut jobs: Vec<_> = lock(&self.by_id).values().cloned().collect();
        jobs.sort_by_cached_key(|job| job.record.borrow().sequence);
        jobs
    }

    /// By its id, or else the newest of that name.
    pub fn find(&self, wanted: &str) -> Option<Arc<Job>> {
        let by_id = lock(&self.by_id).get(wanted).cloned();
        by_id.or_else(|| self.all().into_iter().rfind(|job| job.record.borrow().job.name == wanted))
    }
}
