//! Uploads the blobs that a trainer's reports name, and then forwards the reports in order, however long the
//! coordinator is away.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use backon::Retryable;
use coord_blobs::{Blob, TransferError};
use coord_proto::RETRY_PAUSE;
use coord_proto::worker::report::Body;
use coord_proto::worker::{Fault, Report, from_agent};
use tokio::sync::Notify;

use crate::context::{AgentContext, Pin};
use crate::lock;

/// While the coordinator is slow or away, only this many of the newest checkpoints stay queued.
const MAX_QUEUED_CHECKPOINTS: usize = 3;
const STORE_FULL_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct ReportUploader {
    worker: u64,
    context: Arc<AgentContext>,
    /// Reports that wait for their uploads. `None` marks the end.
    queue: Mutex<VecDeque<Option<Report>>>,
    arrived: Notify,
    /// What `recap` sends again: every delivered file, the newest delivered checkpoint, and why the trainer
    /// stopped.
    replayable: Mutex<Vec<Body>>,
}

fn produced_blobs(report: &Report) -> Vec<Blob> {
    report.made.iter().filter_map(|blob| blob.try_into().ok()).collect()
}

fn is_checkpoint(report: &Report) -> bool {
    matches!(report.body, Some(Body::Checkpoint(_)))
}

fn is_ending(body: &Body) -> bool {
    matches!(body, Body::Fault(_) | Body::JobFailed(_))
}

impl ReportUploader {
    pub fn new(worker: u64, context: Arc<AgentContext>) -> Self {
        Self {
            worker,
            context,
            queue: Mutex::default(),
            arrived: Notify::new(),
            replayable: Mutex::default(),
        }
    }

    /// Queues a report that depends on an upload, and forwards any other at once.
    pub fn take(&self, report: Report) {
        match report.body {
            Some(Body::File(_) | Body::Checkpoint(_) | Body::TaskDone(_)) => self.enqueue(report),
            Some(ending) if is_ending(&ending) => self.end(ending),
            Some(Body::Heartbeat(_)) => {}
            _ => self.context.send(from_agent::Body::Report(report)),
        }
    }

    fn enqueue(&self, report: Report) {
        self.context.pin(self.worker, Pin::Undelivered, &produced_blobs(&report));
        let mut queue = lock(&self.queue);
        queue.push_back(Some(report));
        let mut waiting = (0..queue.len()).rev().filter(|&at| queue[at].as_ref().is_some_and(is_checkpoint));
        if let Some(stale) = waiting.nth(MAX_QUEUED_CHECKPOINTS).and_then(|at| queue.remove(at)).flatten() {
            produced_blobs(&stale).iter().for_each(|blob| self.context.discard(self.worker, blob));
        }
        self.arrived.notify_one();
    }

    pub fn fail(&self, fault: Fault) {
        self.end(Body::Fault(fault));
    }

    /// Only the first reason for stopping is reported, since later ones follow from it.
    fn end(&self, ending: Body) {
        let mut replayable = lock(&self.replayable);
        if !replayable.iter().any(is_ending) {
            replayable.push(ending.clone());
            self.context.report(self.worker, ending);
        }
    }

    pub fn has_failed(&self) -> bool {
        lock(&self.replayable).iter().any(is_ending)
    }

    pub fn recap(&self) {
        lock(&self.replayable).iter().for_each(|body| self.context.report(self.worker, body.clone()));
    }

    pub fn close(&self) {
        lock(&self.queue).push_back(None);
        self.arrived.notify_one();
    }

    /// Returns once `close` has been called and every queued report is delivered.
    pub async fn deliver(&self) -> Result<(), TransferError> {
        loop {
            let next = lock(&self.queue).pop_front();
            match next {
                Some(Some(report)) => self.upload_and_send(report).await?,
                Some(None) => return Ok(()),
                None => self.arrived.notified().await,
            }
        }
    }

    async fn upload_and_send(&self, report: Report) -> Result<(), TransferError> {
        let files: Vec<_> = produced_blobs(&report)
            .into_iter()
            .map(|blob| (blob, self.context.folder().path(&blob)))
            .collect();
        if !files.is_empty() {
            self.upload(&files).await?;
        }
        if let Some(body @ (Body::File(_) | Body::Checkpoint(_))) = &report.body {
            files.iter().for_each(|(blob, _)| self.context.discard(self.worker, blob));
            let mut replayable = lock(&self.replayable);
            replayable.retain(|old| !(is_checkpoint(&report) && matches!(old, Body::Checkpoint(_))));
            replayable.push(body.clone());
        }
        self.context.send(from_agent::Body::Report(report));
        Ok(())
    }

    /// Retries for as long as the coordinator is unreachable or its store is full, and warns once.
    async fn upload(&self, files: &[(Blob, PathBuf)]) -> Result<(), TransferError> {
        let warned = Once::new();
        (|| self.context.remote.upload(files.to_vec(), &|_, _| ()))
            .retry(std::iter::repeat(RETRY_PAUSE))
            .when(TransferError::is_retryable)
            .adjust(|error, pause| if error.is_full() { Some(STORE_FULL_PAUSE) } else { pause })
            .notify(|error, _| {
                let warning = Body::Warning(format!("{error}; the results wait on the agent until then"));
                warned.call_once(|| self.context.report(self.worker, warning));
            })
            .await
    }
}
