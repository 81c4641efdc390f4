//! The agent's one conversation with the coordinator, kept up for as long as the agent runs.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use coord_blobs::{BlobFolder, Remote};
use coord_proto::worker::{Command, FreeMemory, FromAgent, Hello, command, from_agent};
use coord_proto::{ConnectError, PROTOCOL_VERSION, Token, connect, explain};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status};

use crate::discovery::{Discovery, Machine};
use crate::probe::measure_link;
use crate::worker::{Surroundings, Worker};
use crate::{ReadyDevice, host_name};

const RETRY_DELAYS: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(5));
const MEMORY_CHECK: Duration = Duration::from_secs(5);
const LAST_LOOK: Duration = Duration::from_millis(500);
/// Smaller blobs, and smaller changes in free memory, decide no plan.
const NOTABLE_BYTES: u64 = 32 << 20;

/// A refusal that trying again would not change.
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
            // Another cluster may answer at one of the token's addresses while its own restarts.
            Self::Connect(error) => !was_ever_attached && !matches!(error, ConnectError::Unreachable { .. }),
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
    pub devices: Vec<ReadyDevice>,
}

impl Agent {
    /// Serves the coordinator, reconnecting whenever the connection breaks. Dropping it kills its trainers.
    pub async fn run(mut self) -> AttachError {
        let instance = rand::random();
        let mut delay = RETRY_DELAYS.0;
        let mut was_ever_attached = false;
        let mut last_complaint = String::new();
        loop {
            let mut attached = false;
            let Err(error) = self.attach(instance, &mut attached).await;
            was_ever_attached |= attached;
            if error.is_final(was_ever_attached) {
                return error;
            }
            if attached || error.to_string() != last_complaint {
                last_complaint = error.to_string();
                tracing::warn!("{last_complaint}; trying again");
            }
            delay = if attached { RETRY_DELAYS.0 } else { (2 * delay).min(RETRY_DELAYS.1) };
            tokio::time::sleep(delay).await;
        }
    }

    async fn attach(&mut self, instance: u64, attached: &mut bool) -> Result<Infallible, AttachError> {
        // Blobs get a connection of their own, so that no step waits behind a model.
        let (control, bulk) = tokio::try_join!(connect(&self.token), connect(&self.token))?;
        let cached =
            self.cache.list().unwrap_or_default().into_iter().filter(|blob| blob.size >= NOTABLE_BYTES);
        let hello = Hello {
            protocol: PROTOCOL_VERSION,
            name: self.name.clone(),
            instance,
            host: host_name(),
            devices: self.devices.iter().map(|device| device.description.clone()).collect(),
            link: Some(measure_link(&bulk).await?),
            cached: cached.map(Into::into).collect(),
        };
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let bodies =
            tokio_stream::once(from_agent::Body::Hello(hello)).chain(UnboundedReceiverStream::new(outgoing));
        let mut incoming =
            control.agents().attach(bodies.map(|body| FromAgent { body: Some(body) })).await?.into_inner();
        *attached = true;
        tracing::info!("connected to {} as {}", control.address(), self.name);

        let coordinator = Token { addresses: vec![control.address().to_owned()], ..self.token.clone() };
        let surroundings =
            Arc::new(Surroundings { cache: self.cache.clone(), remote: Remote(bulk), coordinator, outbox });
        let mut crew = Crew { surroundings, workers: HashMap::new(), tasks: JoinSet::new() };
        let has_cards = self.devices.iter().any(ReadyDevice::is_card);
        let mut looks = JoinSet::new();
        let mut memory_check = tokio::time::interval(MEMORY_CHECK);
        loop {
            tokio::select! {
                message = incoming.message() => {
                    let message = message?.ok_or_else(|| Status::unavailable("the coordinator has stopped"))?;
                    crew.obey(message.command.unwrap_or_default(), &self.devices);
                }
                Some(Ok((id, cause, found))) = crew.tasks.join_next() => {
                    crew.workers.remove(&id);
                    // First, so that the next job is planned with the memory that this one gave back.
                    self.report_memory(&crew, &found);
                    crew.surroundings.exited(id, cause);
                }
                _ = memory_check.tick(), if looks.is_empty() => drop(looks.spawn(look_at_cards(has_cards))),
                Some(Ok(found)) = looks.join_next() => self.report_memory(&crew, &found),
            }
        }
    }

    fn report_memory(&mut self, crew: &Crew, found: &Discovery) {
        let is_idle = |index: usize| crew.workers.values().all(|worker| worker.device != index);
        for (index, device) in self.devices.iter_mut().enumerate().filter(|(index, _)| is_idle(*index)) {
            let usable_bytes = device.usable_bytes(found);
            if usable_bytes.abs_diff(device.description.usable_bytes) >= NOTABLE_BYTES {
                device.description.usable_bytes = usable_bytes;
                crew.surroundings
                    .send(from_agent::Body::FreeMemory(FreeMemory { device: index as u32, usable_bytes }));
            }
        }
    }
}

/// On a thread of its own: a driver may take long to answer, and no step should wait for it.
async fn look_at_cards(has_cards: bool) -> Discovery {
    let look = move || if has_cards { Machine::this().discover() } else { Discovery::default() };
    tokio::task::spawn_blocking(look).await.unwrap_or_default()
}

/// The trainers of one connection.
struct Crew {
    surroundings: Arc<Surroundings>,
    workers: HashMap<u64, Worker>,
    tasks: JoinSet<(u64, String, Discovery)>,
}

impl Crew {
    fn obey(&mut self, command: Command, devices: &[ReadyDevice]) {
        let id = command.worker;
        if let Some(command::Body::Open(open)) = &command.body
            && let Some(device) = devices.get(open.device as usize)
        {
            tracing::info!("{} starts on job {}", device.description.id, coord_proto::printable(&open.job));
            let (worker, life) = Worker::start(id, open, device.clone(), self.surroundings.clone());
            let is_card = device.is_card();
            self.tasks.spawn(async move {
                let cause = life.await;
                (id, cause, tokio::time::timeout(LAST_LOOK, look_at_cards(is_card)).await.unwrap_or_default())
            });
            self.workers.insert(id, worker);
        }
        match self.workers.get(&id) {
            Some(worker) => worker.deliver(command),
            None => self.surroundings.exited(id, "the agent has no such trainer".into()),
        }
    }
}
