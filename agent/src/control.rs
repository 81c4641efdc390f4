//! The agent's control stream to the leading coordinator, which it reopens for as long as it runs.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use coord_blobs::{BlobFolder, Remote};
use coord_proto::worker::{Empty, FromAgent, Hello, Link, ToAgent, from_agent, to_agent};
use coord_proto::{ConnectError, Connection, PROTOCOL_VERSION, Silence, Token, connect, explain, printable};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};

use crate::context::AgentContext;
use crate::peer_blobs::PeerBlobServer;
use crate::pool::{SIGNIFICANT_BYTES, WorkerPool};
use crate::probe::measure_link;
use crate::{ReadyDevice, host_name};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long trainers are kept without a coordinator.
const DISCONNECTED_LIMIT: Duration = Duration::from_secs(3600);
/// How long an agent that is stopping keeps its trainers without a coordinator.
const STOPPING_LIMIT: Duration = Duration::from_secs(10);

/// Why the agent could not connect. `Agent::run` returns only those errors that a retry would not fix.
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("{}", explain(.0))]
    Call(Status),
}

impl From<Status> for AttachError {
    fn from(status: Status) -> Self {
        Self::Call(status)
    }
}

impl AttachError {
    fn is_final(&self, was_ever_attached: bool) -> bool {
        use Code::{FailedPrecondition, InvalidArgument, PermissionDenied, Unauthenticated};
        match self {
            Self::Connect(ConnectError::Unreachable { .. } | ConnectError::NoLeader(_)) => false,
            // Another cluster may answer at one of the token's addresses while its own restarts.
            Self::Connect(_) => !was_ever_attached,
            Self::Call(status) => {
                matches!(
                    status.code(),
                    Unauthenticated | PermissionDenied | FailedPrecondition | InvalidArgument
                )
            }
        }
    }
}

pub struct Agent {
    pub name: String,
    pub token: Token,
    pub cache: BlobFolder,
    /// `None` if the cache is also the coordinator's blob folder. The coordinator then decides what to evict.
    pub max_cache_bytes: Option<u64>,
    pub devices: Vec<ReadyDevice>,
    /// The `--site` name. Empty unless the machine is on a network that its owner trusts.
    pub site: String,
    /// The agent stops when it has had no trainer for this long, connected or not.
    pub idle_limit: Option<Duration>,
    pub rental: RentalLink,
}

/// What passes between a rented machine and its coordinator. Any other agent has the default.
#[derive(Default)]
pub struct RentalLink {
    /// Why the machine has no devices.
    pub failure: String,
    /// Each message of the coordinator's on how many more seconds the machine is paid for.
    pub paid_seconds: watch::Sender<f64>,
}

impl Agent {
    /// Serves until `stop` is cancelled and the trainers have left their jobs. Dropping the future kills
    /// them.
    pub async fn run(self, stop: CancellationToken) -> Result<(), AttachError> {
        let (idle_limit, (busy, is_busy)) = (self.idle_limit, watch::channel(false));
        tokio::select! {
            outcome = self.serve(stop.clone(), busy) => outcome,
            never = stop_when_idle(idle_limit, is_busy, stop) => match never {},
        }
    }

    async fn serve(self, stop: CancellationToken, busy: watch::Sender<bool>) -> Result<(), AttachError> {
        let Self { name, token, cache, max_cache_bytes, devices, site, rental, .. } = self;
        let mut reconnect = Reconnect::default();
        // Blobs get a connection of their own, so that no step's messages wait behind a model's download.
        let (bulk, link) = loop {
            let first_contact = async {
                let bulk = connect(&token).await?;
                Ok((measure_link(&bulk).await?, bulk))
            };
            match stop.run_until_cancelled(first_contact).await {
                None => return Ok(()),
                Some(Ok((link, bulk))) => break (bulk, link),
                Some(Err(error)) => reconnect.wait_after(error).await?,
            }
        };
        let open_peer_server = || {
            PeerBlobServer::open(cache.clone())
                .map_err(|error| {
                    tracing::warn!("other agents at this site cannot fetch files from this one: {error}")
                })
                .ok()
        };
        let peer_server = (!site.is_empty()).then(open_peer_server).flatten();
        let context = AgentContext::new(cache, max_cache_bytes, Remote(bulk), token, site);
        let pool = WorkerPool::new(devices, context.clone(), busy);
        let mut control = ControlLoop {
            name,
            instance: rand::random(),
            link,
            context,
            pool,
            peer_server,
            rental,
            is_draining: false,
            stop,
        };
        control.serve(reconnect).await
    }
}

async fn stop_when_idle(
    limit: Option<Duration>,
    mut is_busy: watch::Receiver<bool>,
    stop: CancellationToken,
) -> Infallible {
    while let Some(limit) = limit
        && is_busy.wait_for(|is_busy| !is_busy).await.is_ok()
    {
        if timeout(limit, is_busy.changed()).await.is_err() {
            tracing::info!("stopping, since it has been idle for as long as --exit-when-idle allows");
            stop.cancel();
            break;
        }
    }
    std::future::pending().await
}

fn local_addresses() -> Vec<String> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    interfaces
        .filter(|interface| !interface.is_loopback() && !interface.is_link_local())
        .map(|interface| interface.ip().to_string())
        .collect()
}

/// Exponential backoff between attempts to connect. It logs an error only if it differs from the last.
#[derive(Default)]
struct Reconnect {
    delay: Duration,
    last_error: String,
    was_ever_attached: bool,
}

impl Reconnect {
    async fn wait_after(&mut self, error: AttachError) -> Result<(), AttachError> {
        if error.is_final(self.was_ever_attached) {
            return Err(error);
        }
        if std::mem::replace(&mut self.last_error, error.to_string()) != self.last_error {
            tracing::warn!("{error}; trying again");
        }
        self.delay = (2 * self.delay).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        // The delay has jitter, because all agents lose their coordinator at the same moment.
        sleep(self.delay.mul_f64(rand::random_range(0.5..1.0))).await;
        Ok(())
    }
}

struct ControlLoop {
    name: String,
    instance: u64,
    link: Link,
    context: Arc<AgentContext>,
    pool: WorkerPool,
    peer_server: Option<PeerBlobServer>,
    rental: RentalLink,
    is_draining: bool,
    stop: CancellationToken,
}

impl ControlLoop {
    async fn serve(&mut self, mut reconnect: Reconnect) -> Result<(), AttachError> {
        let mut lost_at = Instant::now();
        loop {
            let (stop, has_trainers) = (self.stop.clone(), !self.pool.is_idle());
            let give_up = async {
                stop.cancelled().await;
                tokio::time::sleep_until(
                    lost_at + if has_trainers { STOPPING_LIMIT } else { Duration::ZERO },
                )
                .await;
            };
            let attached = tokio::select! { biased; () = give_up => return Ok(()), attached = self.attach() => attached };
            let error = match attached {
                Ok((incoming, _connection)) => {
                    self.pool.set_busy(!self.pool.is_idle());
                    reconnect = Reconnect { was_ever_attached: true, ..Default::default() };
                    let Err(status) = self.handle_messages(incoming).await else { return Ok(()) };
                    lost_at = Instant::now();
                    status.into()
                }
                Err(error) => error,
            };
            self.context.set_outbox(None);
            // Trainers soon have nothing to do without a coordinator, so this time counts as idle.
            self.pool.set_busy(false);
            if lost_at.elapsed() > DISCONNECTED_LIMIT {
                self.pool.abort_all();
            }
            reconnect.wait_after(error).await?;
        }
    }

    async fn attach(&mut self) -> Result<(Streaming<ToAgent>, Connection), AttachError> {
        let connection = connect(&self.context.token()).await?;
        let cached = self.context.folder().list().unwrap_or_default().into_iter().map(|entry| entry.blob);
        let hello = Hello {
            protocol: PROTOCOL_VERSION,
            name: self.name.clone(),
            instance: self.instance,
            host: host_name(),
            devices: self.pool.descriptions(),
            link: Some(self.link),
            cached: cached.filter(|blob| blob.size >= SIGNIFICANT_BYTES).map(Into::into).collect(),
            workers: self.pool.workers(),
            draining: self.is_draining || self.stop.is_cancelled(),
            site: self.context.site.clone(),
            addresses: local_addresses(),
            peer_server: self.peer_server.as_ref().map(|server| server.description.clone()),
            failure: self.rental.failure.clone(),
        };
        let (outbox, outgoing) = mpsc::unbounded_channel();
        self.context.set_outbox(Some(outbox));
        let bodies =
            tokio_stream::once(from_agent::Body::Hello(hello)).chain(UnboundedReceiverStream::new(outgoing));
        let handshake = async {
            let mut incoming = connection
                .agents()
                .attach(bodies.map(|body| FromAgent { body: Some(body) }))
                .await?
                .into_inner();
            Ok::<_, Status>((incoming.message().await?.and_then(|first| first.body), incoming))
        };
        let (first, incoming) = timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| silent())??;
        let Some(to_agent::Body::Welcome(welcome)) = first else { return Err(stopped().into()) };
        if welcome.protocol != PROTOCOL_VERSION {
            return Err(Status::failed_precondition(coord_proto::protocol_mismatch(
                PROTOCOL_VERSION,
                welcome.protocol,
            ))
            .into());
        }
        self.context.remote.0.learn(welcome.addresses);
        let address = connection.addresses().into_iter().next().unwrap_or_default();
        tracing::info!("connected to {} as {}", printable(&address), self.name);
        Ok((incoming, connection))
    }

    /// Returns `Ok` once the agent has been told to stop and its last trainer has exited.
    async fn handle_messages(&mut self, mut incoming: Streaming<ToAgent>) -> Result<(), Status> {
        let (mut silence, mut has_reported_stopping) = (Silence::start(), false);
        while !(self.stop.is_cancelled() && self.pool.is_idle()) {
            tokio::select! {
                message = incoming.message() => {
                    silence.heard();
                    match message?.ok_or_else(stopped)?.body {
                        Some(to_agent::Body::Command(command)) => self.pool.dispatch(command),
                        Some(to_agent::Body::Welcome(welcome)) => self.context.remote.0.learn(welcome.addresses),
                        Some(to_agent::Body::Quarantine(quarantine)) => self.pool.quarantine(quarantine),
                        Some(to_agent::Body::BlobGrant(grant)) => self.peer_server.iter().for_each(|server| server.add_grant(grant.clone())),
                        Some(to_agent::Body::PaidSeconds(seconds)) => drop(self.rental.paid_seconds.send_replace(seconds)),
                        Some(to_agent::Body::Drain(true)) => self.is_draining = true,
                        Some(to_agent::Body::Drain(false)) => {
                            (self.is_draining, has_reported_stopping) = (false, false);
                            self.pool.clear_quarantines();
                        }
                        Some(to_agent::Body::Heartbeat(_)) | None => {}
                    }
                }
                missed = silence.tick() => {
                    if missed >= Silence::LIMIT {
                        return Err(silent());
                    }
                    self.context.send(from_agent::Body::Heartbeat(Empty {}));
                }
                () = self.stop.cancelled(), if !has_reported_stopping => {
                    has_reported_stopping = true;
                    self.context.send(from_agent::Body::Stopping(Empty {}));
                }
                () = self.pool.handle_next_event() => {}
            }
        }
        // The coordinator closes the stream once it has read the last report.
        self.context.set_outbox(None);
        let _ =
            timeout(HANDSHAKE_TIMEOUT, async { while let Ok(Some(_)) = incoming.message().await {} }).await;
        Ok(())
    }
}

fn silent() -> Status {
    Status::unavailable("the coordinator has gone silent")
}

fn stopped() -> Status {
    Status::unavailable("the coordinator has stopped")
}
