//! One trainer process: feeds it commands and their blobs, and passes on its reports and products.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use coord_blobs::{Blob, BlobFolder, Remote, Tally};
use coord_proto::worker::{Command, Fetching, Open, Report, command, from_agent, report};
use coord_proto::{Token, v1};
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::sync::CancellationToken;

use crate::ReadyDevice;
use crate::launch::{cause_of_death, last_words};

/// Loading a vendor's libraries from a cold disk comes before the first heartbeat.
const FIRST_WORD: Duration = Duration::from_secs(180);
const SILENCE: Duration = Duration::from_secs(30);
const DYING: Duration = Duration::from_secs(10);
const FETCH_REPORT_BYTES: u64 = 16 << 20;

/// What every worker of one connection shares.
pub(crate) struct Surroundings {
    pub cache: BlobFolder,
    pub remote: Remote,
    pub coordinator: Token,
    pub outbox: UnboundedSender<from_agent::Body>,
}

impl Surroundings {
    pub fn send(&self, body: from_agent::Body) {
        // If the connection has gone, so will this worker in a moment.
        let _ = self.outbox.send(body);
    }

    fn report(&self, worker: u64, body: report::Body) {
        self.send(from_agent::Body::Report(Report { worker, body: Some(body), ..Default::default() }));
    }

    pub fn exited(&self, worker: u64, cause: String) {
        self.report(worker, report::Body::Exited(cause));
    }
}

pub(crate) struct Worker {
    pub device: usize,
    commands: UnboundedSender<Command>,
    abort: CancellationToken,
}

impl Worker {
    /// The future is the process's life. It ends with the cause of death, empty if it was asked for.
    pub fn start(
        id: u64,
        open: &Open,
        device: ReadyDevice,
        surroundings: Arc<Surroundings>,
    ) -> (Self, impl Future<Output = String> + use<>) {
        let (commands, inbox) = mpsc::unbounded_channel();
        let abort = CancellationToken::new();
        let worker = Self { device: open.device as usize, commands, abort: abort.clone() };
        let neighbours = open.cpu_neighbours;
        let life = async move {
            let mut child = match spawn(&device, neighbours, &surroundings.cache) {
                Ok(child) => child,
                Err(cause) => return cause,
            };
            let attendant = Attendant { id, surroundings };
            let outcome = abort.run_until_cancelled(attendant.attend(&mut child, inbox)).await;
            // The device is free only when the process is gone, but one that is stuck in a driver never goes.
            let _ = timeout(DYING, child.kill()).await;
            let cause = outcome.and_then(Result::err).unwrap_or_default();
            match cause.as_str() {
                "" => tracing::info!("{} is free again", device.description.id),
                cause => tracing::warn!("{} stopped: {cause}", device.description.id),
            }
            cause
        };
        (worker, life)
    }

    pub fn deliver(&self, command: Command) {
        match command.body {
            Some(command::Body::Abort(_)) => self.abort.cancel(),
            _ => drop(self.commands.send(command)),
        }
    }
}

fn spawn(device: &ReadyDevice, neighbours: u32, cache: &BlobFolder) -> Result<Child, String> {
    let ReadyDevice { description, launch } = device;
    let mut command = launch.command(neighbours);
    command.arg("serve").arg("--blobs").arg(cache.root()).arg(format!("--duty={}", description.duty));
    match (launch.candidate.loan.memory, &launch.candidate.card) {
        (Some(lent), None) => drop(command.arg(format!("--memory={lent}"))),
        (Some(lent), Some(card)) => {
            let driver = description.capability.as_ref().map_or(0, |capability| capability.runtime_bytes);
            let fraction = (lent.saturating_sub(driver) as f64 / card.total_bytes as f64).clamp(0.001, 1.0);
            command.env("PYTORCH_ALLOC_CONF", format!("per_process_memory_fraction:{fraction:.4}"));
            command.env_remove("PYTORCH_CUDA_ALLOC_CONF").env_remove("PYTORCH_HIP_ALLOC_CONF");
        }
        (None, _) => {}
    }
    launch.spawn(&mut command)
}

struct Attendant {
    id: u64,
    surroundings: Arc<Surroundings>,
}

fn framing() -> tokio_util::codec::length_delimited::Builder {
    *LengthDelimitedCodec::builder().max_frame_length(coord_proto::MAX_MESSAGE_BYTES)
}

fn blobs(listed: &[v1::Blob]) -> Result<Vec<Blob>, String> {
    listed.iter().map(Blob::try_from).collect::<Result<_, _>>().map_err(|error| error.to_string())
}

impl Attendant {
    async fn attend(&self, child: &mut Child, inbox: UnboundedReceiver<Command>) -> Result<(), String> {
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.ok_or("the trainer has no pipes")?;
        let (queue, queued) = mpsc::unbounded_channel();
        let watch = async {
            let ((), words) =
                tokio::try_join!(self.listen(stdout, queue), async { Ok(last_words(stderr).await) })?;
            let status = child.wait().await.map_err(|error| format!("the trainer was lost: {error}"))?;
            if status.success() { Ok(()) } else { Err(cause_of_death(status, &words)) }
        };
        // After a crash, uploads are dropped: the other members are waiting to hear of it.
        tokio::select! {
            Err(cause) = self.feed(stdin, inbox) => Err(cause),
            outcome = async { tokio::try_join!(watch, self.upload(queued)) } => outcome.map(drop),
        }
    }

    async fn feed(&self, stdin: ChildStdin, mut inbox: UnboundedReceiver<Command>) -> Result<(), String> {
        let mut frames = framing().new_write(stdin);
        while let Some(mut command) = inbox.recv().await {
            self.fetch(blobs(&std::mem::take(&mut command.needs))?).await?;
            if let Some(command::Body::Open(open)) = &mut command.body
                && let Some(ticket) = &open.ticket
            {
                let secret = ticket.relay_secret.clone();
                open.relay_token = Token { secret, ..self.surroundings.coordinator.clone() }.reveal();
            }
            // A trainer that cannot be written to is dying, and its own words say why.
            let _ = frames.send(prost::bytes::Bytes::from(command.encode_to_vec())).await;
        }
        Ok(())
    }

    async fn fetch(&self, needs: Vec<Blob>) -> Result<(), String> {
        let Surroundings { cache, remote, .. } = &*self.surroundings;
        let missing: Vec<_> = needs.into_iter().filter(|blob| !cache.contains(blob)).collect();
        let tally = Tally::new(missing.iter().copied());
        let reported = AtomicU64::new(0);
        let progress = |blob: &Blob, bytes| {
            let done_bytes = tally.advance(blob, bytes);
            if reported.swap(done_bytes / FETCH_REPORT_BYTES, Ordering::Relaxed)
                != done_bytes / FETCH_REPORT_BYTES
            {
                let fetching = Fetching { done_bytes, total_bytes: tally.total_bytes };
                self.surroundings.report(self.id, report::Body::Fetching(fetching));
            }
        };
        remote
            .fill(cache, missing, &progress)
            .await
            .map_err(|error| format!("the job's files did not arrive: {error}"))
    }

    /// Passes on at once whatever a step waits for. The rest keeps its order behind the uploads.
    async fn listen(&self, stdout: ChildStdout, queue: UnboundedSender<Report>) -> Result<(), String> {
        use report::Body::{Heartbeat, Holding, JobFailed, ReduceFailed};
        let mut frames = framing().new_read(stdout);
        let mut patience = FIRST_WORD;
        let frozen =
            |patience: Duration| format!("the trainer froze: nothing was heard for {} s", patience.as_secs());
        while let Some(Ok(frame)) = timeout(patience, frames.next()).await.map_err(|_| frozen(patience))? {
            patience = SILENCE;
            let report =
                Report::decode(frame).map_err(|error| format!("the trainer talks nonsense: {error}"))?;
            let report = Report { worker: self.id, ..report };
            match report.body {
                Some(Holding(_) | ReduceFailed(_) | Heartbeat(_) | JobFailed(_)) => {
                    self.surroundings.send(from_agent::Body::Report(report));
                }
                _ => drop(queue.send(report)),
            }
        }
        Ok(())
    }

    async fn upload(&self, mut queued: UnboundedReceiver<Report>) -> Result<(), String> {
        let Surroundings { cache, remote, .. } = &*self.surroundings;
        while let Some(report) = queued.recv().await {
            let made: Vec<_> =
                blobs(&report.made)?.into_iter().map(|blob| (blob, cache.path(&blob))).collect();
            if !made.is_empty() {
                remote
                    .upload(made, &|_, _| ())
                    .await
                    .map_err(|error| format!("a result was not delivered: {error}"))?;
            }
            self.surroundings.send(from_agent::Body::Report(report));
        }
        Ok(())
    }
}
