//! Supervises one trainer process: fetches its blobs, pipes commands to it, and watches its heartbeats.

use std::sync::Arc;
use std::time::Duration;

use coord_blobs::{Blob, TransferError};
use coord_proto::worker::{Command, Fault, Open, Report, command, fault, report};
use coord_proto::{Silence, Token};
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::ReadyDevice;
use crate::context::AgentContext;
use crate::fetch::fetch_blobs;
use crate::launch::{SpawnError, describe_exit, stderr_tail};
use crate::uploader::ReportUploader;

/// Heartbeats that a trainer may miss before its first, while it loads a vendor's libraries from a cold disk.
const MISSED_AT_STARTUP: u32 = 180;
/// Heartbeats that a trainer may miss while it loads a model, which may make the whole machine swap.
const MISSED_WHILE_LOADING: u32 = 30;
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long uploads go on after a trainer has crashed, so that its last checkpoint is not lost.
const FINAL_UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Worker {
    pub device: usize,
    commands: UnboundedSender<Command>,
    uploader: Arc<ReportUploader>,
    abort: CancellationToken,
}

impl Worker {
    /// Also returns the future that runs the process, and ends when the device is free again.
    pub fn start(
        id: u64,
        open: &Open,
        device: ReadyDevice,
        context: Arc<AgentContext>,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let (commands, inbox) = mpsc::unbounded_channel();
        let (uploader, abort) =
            (Arc::new(ReportUploader::new(id, context.clone())), CancellationToken::new());
        let worker =
            Self { device: open.device as usize, commands, uploader: uploader.clone(), abort: abort.clone() };
        let neighbours = open.cpu_neighbours;
        let span =
            tracing::info_span!(parent: None, "worker", job = open.job, device = device.description.id);
        let trace = coord_telemetry::continue_trace(&span, &open.trace);
        let task = async move {
            let _awake = coord_platform::StayAwake::begin("coord is training");
            let supervisor =
                Supervisor { id, device: device.description.id.clone(), context, uploader, trace };
            match spawn(&device, neighbours, &supervisor.context) {
                Ok(mut child) => {
                    abort.run_until_cancelled(supervisor.supervise(&mut child, inbox)).await;
                    // The device is free only when the process has exited, but one that is stuck in a driver
                    // never does.
                    let _ = timeout(KILL_TIMEOUT, child.kill()).await;
                }
                Err(cause) => supervisor.fail(crashed(cause)),
            }
            if supervisor.uploader.has_failed() {
                supervisor.context.distrust_cache().await;
            }
            supervisor.context.unpin_all(id);
            let _ = supervisor.context.make_room(0).await;
            tracing::info!("{} is free again", supervisor.device);
        };
        (worker, task.instrument(span))
    }

    pub fn deliver(&self, command: Command) {
        match command.body {
            Some(command::Body::Abort(_)) => self.abort(),
            Some(command::Body::Recap(_)) => self.recap(),
            _ => drop(self.commands.send(command)),
        }
    }

    pub fn abort(&self) {
        self.abort.cancel();
    }

    pub fn recap(&self) {
        self.uploader.recap();
    }
}

fn spawn(device: &ReadyDevice, neighbours: u32, context: &AgentContext) -> Result<Child, SpawnError> {
    let ReadyDevice { description, launch } = device;
    // A card is always limited to what the job was planned for. Windows' driver would otherwise move tensors
    // to host memory instead of failing, and training would go on many times slower.
    let driver = description.capability.as_ref().map_or(0, |capability| capability.runtime_bytes);
    let mut command = launch.command(neighbours, Some(description.usable_bytes.saturating_sub(driver)));
    command
        .arg("serve")
        .arg("--blobs")
        .arg(context.folder().root())
        .arg(format!("--duty={}", description.duty));
    let kernels = description.capability.iter().flat_map(|capability| &capability.kernels);
    for check in kernels.filter(|check| check.failure.is_empty()) {
        command.arg(format!("--kernel={}:{}", check.precision().name(), check.name));
    }
    // NCCL and RCCL listen without encryption or a password.
    if context.site.is_empty() && std::env::var_os("NCCL_SOCKET_IFNAME").is_none() {
        command.env("NCCL_SOCKET_IFNAME", "lo");
    }
    if let (Some(limit), None) = (launch.candidate.limits.memory, &launch.candidate.card) {
        command.arg(format!("--memory={limit}"));
    }
    launch.spawn(&mut command)
}

struct Supervisor {
    trace: String,
    id: u64,
    device: String,
    context: Arc<AgentContext>,
    uploader: Arc<ReportUploader>,
}

fn framing() -> tokio_util::codec::length_delimited::Builder {
    *LengthDelimitedCodec::builder().max_frame_length(coord_proto::MAX_MESSAGE_BYTES)
}

fn crashed(cause: impl ToString) -> Fault {
    Fault { kind: fault::Kind::Crashed.into(), cause: cause.to_string() }
}

impl Supervisor {
    fn fail(&self, fault: Fault) {
        tracing::warn!("{} stopped: {}", self.device, fault.cause);
        self.uploader.fail(fault);
    }

    async fn supervise(&self, child: &mut Child, inbox: UnboundedReceiver<Command>) {
        let live = async {
            let outcome = self.communicate(child, inbox).await;
            self.uploader.close();
            let Err(fault) = outcome else { return std::future::pending().await };
            // The fault is reported before the uploads finish, since the other members are waiting for this
            // one.
            self.fail(fault);
            let _ = child.start_kill();
            tokio::time::sleep(FINAL_UPLOAD_TIMEOUT).await;
        };
        tokio::select! {
            () = live => {}
            delivered = self.uploader.deliver() => {
                delivered.unwrap_or_else(|error| self.fail(crashed(format!("a result was not delivered: {error}"))));
            }
        }
    }

    async fn communicate(&self, child: &mut Child, inbox: UnboundedReceiver<Command>) -> Result<(), Fault> {
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.ok_or(crashed("the trainer has no pipes"))?;
        let watch = async {
            let ((), stderr) =
                tokio::try_join!(self.read_reports(stdout), async { Ok(stderr_tail(stderr).await) })?;
            let status =
                child.wait().await.map_err(|error| crashed(format!("the trainer was lost: {error}")))?;
            if status.success() { Ok(()) } else { Err(crashed(describe_exit(status, &stderr))) }
        };
        tokio::select! { Err(fault) = self.write_commands(stdin, inbox) => Err(fault), outcome = watch => outcome }
    }

    async fn write_commands(
        &self,
        stdin: ChildStdin,
        mut inbox: UnboundedReceiver<Command>,
    ) -> Result<(), Fault> {
        let mut frames = framing().new_write(stdin);
        while let Some(mut command) = inbox.recv().await {
            let needs = command.needs.drain(..).map(|blob| Blob::try_from(&blob));
            let needs: Vec<_> = needs.collect::<Result<_, _>>().map_err(crashed)?;
            if !needs.is_empty() {
                fetch_blobs(self.id, &self.context, needs, command.sources.take().unwrap_or_default())
                    .await
                    .map_err(|error| {
                        let is_full = matches!(&error, TransferError::Local(local) if local.is_full());
                        let kind = if is_full { fault::Kind::Unsuited } else { fault::Kind::Crashed };
                        Fault { kind: kind.into(), cause: format!("the job's files did not arrive: {error}") }
                    })?;
            }
            if let Some(command::Body::Open(open)) = &mut command.body {
                open.trace.clone_from(&self.trace);
            }
            if let Some(command::Body::Open(open)) = &mut command.body
                && let Some(ticket) = &open.ticket
            {
                open.relay_token =
                    Token { secret: ticket.relay_secret.clone(), ..self.context.token() }.reveal();
            }
            // A write fails only if the trainer is exiting, and its standard error says why.
            let _ = frames.send(prost::bytes::Bytes::from(command.encode_to_vec())).await;
        }
        Ok(())
    }

    async fn read_reports(&self, stdout: ChildStdout) -> Result<(), Fault> {
        let (mut frames, mut silence, mut max_missed) =
            (framing().new_read(stdout), Silence::start(), MISSED_AT_STARTUP);
        loop {
            let frame = tokio::select! {
                frame = frames.next() => frame,
                missed = silence.tick() => match missed < max_missed {
                    true => continue,
                    false => return Err(crashed(format!("the trainer froze: nothing was heard for {max_missed} s"))),
                },
            };
            let Some(Ok(frame)) = frame else { return Ok(()) };
            let report = Report::decode(frame).map_err(|error| {
                crashed(format!("the trainer sent a report that does not decode: {error}"))
            })?;
            silence.heard();
            let is_loaded = matches!(report.body, Some(report::Body::Loaded(_)));
            max_missed = max_missed.min(if is_loaded { Silence::LIMIT } else { MISSED_WHILE_LOADING });
            self.uploader.take(Report { worker: self.id, ..report });
        }
    }
}
