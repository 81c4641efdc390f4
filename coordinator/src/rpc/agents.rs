//! The `Fleet` service for users, and the `Agents` service that holds each agent's control connection.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use coord_proto::v1::fleet_server::Fleet;
use coord_proto::v1::{Agent, Device, DrainRequest, ListAgentsRequest, ListAgentsResponse};
use coord_proto::worker::agents_server::Agents;
use coord_proto::worker::from_agent::Body;
use coord_proto::worker::{Empty, FromAgent, Hello, ProbeRequest, ProbeResponse, ToAgent, Welcome, to_agent};
use coord_proto::{PROTOCOL_VERSION, Silence, printable, protocol_mismatch};
use futures::StreamExt;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{RpcResult, Service, Stream};
use crate::access::Caller;
use crate::cluster::Cluster;
use crate::fleet::{Endpoints, SessionId};

const MAX_DEVICES: usize = 256;
const MAX_PROBE_BYTES: usize = 64 << 20;
const DRAIN_POLL: Duration = Duration::from_millis(50);

#[tonic::async_trait]
impl Fleet for Service {
    async fn list_agents(&self, _: Request<ListAgentsRequest>) -> RpcResult<ListAgentsResponse> {
        Ok(Response::new(ListAgentsResponse { agents: self.0.fleet.agents() }))
    }

    async fn drain(&self, request: Request<DrainRequest>) -> RpcResult<Agent> {
        let DrainRequest { agent: name, undo } = request.into_inner();
        self.0.fleet.drain(&name, !undo);
        self.0.queue.wake();
        loop {
            match self.0.fleet.agent(&name) {
                Some((agent, is_idle)) if is_idle || !agent.draining => return Ok(Response::new(agent)),
                Some(_) => tokio::time::sleep(DRAIN_POLL).await,
                None => {
                    let message =
                        format!("no agent `{}` is connected; `coord agents` lists them", printable(&name));
                    return Err(Status::not_found(message));
                }
            }
        }
    }
}

#[tonic::async_trait]
impl Agents for Service {
    type AttachStream = Stream<ToAgent>;

    async fn attach(&self, request: Request<Streaming<FromAgent>>) -> RpcResult<Self::AttachStream> {
        let ip = |end: Option<SocketAddr>| {
            end.map_or(IpAddr::from(Ipv4Addr::UNSPECIFIED), |end| end.ip().to_canonical())
        };
        let ends = [request.remote_addr(), request.local_addr()].map(ip);
        let caller = Caller::of(&request)?;
        let mut incoming = request.into_inner();
        let Some(FromAgent { body: Some(Body::Hello(mut hello)) }) = incoming.message().await? else {
            return Err(Status::invalid_argument("an agent must begin with Hello"));
        };
        validate(&hello)?;
        let rented_for = self.0.rentals.admit(&mut hello, &caller)?;
        if rented_for.is_none() {
            self.0.agent_names.claim(&hello.name, &caller, &self.0.secrets.list(), &self.0.store)?;
        }
        let endpoints = Endpoints::new(ends, &hello);

        let (cluster, name) = (self.0.clone(), hello.name.clone());
        let devices = hello.devices.iter().map(|device| device.id.as_str()).collect::<Vec<_>>().join(", ");
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let mut addresses = cluster.addresses.subscribe();
        let _ = outbox.send(welcome(&mut addresses));
        let session = cluster.fleet.attach(hello, endpoints, caller.hash, rented_for, outbox.clone())?;
        tracing::info!("agent {name} connected from {} with {devices}", ends[0]);
        cluster.queue.wake();
        tokio::spawn(async move {
            let mut silence = Silence::start();
            let ending = loop {
                tokio::select! {
                    message = incoming.message() => {
                        let Ok(Some(message)) = message else { break "disconnected" };
                        silence.heard();
                        if message.body.is_some_and(|body| handle_message(&cluster, &session, body)) {
                            cluster.queue.wake();
                        }
                    }
                    missed = silence.tick() => {
                        if missed >= Silence::LIMIT {
                            break "has gone silent";
                        }
                        let _ = outbox.send(to_agent::Body::Heartbeat(Empty {}));
                    }
                    Ok(()) = addresses.changed() => drop(outbox.send(welcome(&mut addresses))),
                }
            };
            tracing::info!("agent {name} {ending}");
            cluster.fleet.detach(&session);
            cluster.queue.wake();
        });
        Ok(Response::new(
            UnboundedReceiverStream::new(outgoing).map(|body| Ok(ToAgent { body: Some(body) })).boxed(),
        ))
    }

    async fn probe(&self, request: Request<Streaming<ProbeRequest>>) -> RpcResult<ProbeResponse> {
        let (mut pieces, mut bytes) = (request.into_inner(), 0);
        while let Some(piece) = pieces.message().await? {
            bytes += piece.data.len();
            if bytes > MAX_PROBE_BYTES {
                return Err(Status::resource_exhausted("a probe is at most 64 MiB"));
            }
        }
        Ok(Response::new(ProbeResponse {}))
    }
}

fn welcome(addresses: &mut watch::Receiver<Vec<String>>) -> to_agent::Body {
    to_agent::Body::Welcome(Welcome {
        protocol: PROTOCOL_VERSION,
        addresses: addresses.borrow_and_update().clone(),
    })
}

/// Handles an agent's message, and returns whether the scheduler should run again.
fn handle_message(cluster: &Cluster, session: &SessionId, message: Body) -> bool {
    match message {
        Body::Report(report) => return cluster.fleet.deliver(session, report),
        Body::FreeMemory(memory) => cluster.fleet.set_memory(&session.agent, memory),
        Body::Stopping(_) => cluster.fleet.drain(&session.agent, true),
        Body::Hello(_) | Body::Heartbeat(_) => return false,
    }
    true
}

/// An agent's names are printed to terminals and logs, and its numbers go into the scheduler, so both are
/// checked.
fn validate(hello: &Hello) -> Result<(), Status> {
    if hello.protocol != PROTOCOL_VERSION {
        return Err(Status::failed_precondition(protocol_mismatch(hello.protocol, PROTOCOL_VERSION)));
    }
    let is_plain = |text: &str| (1..=100).contains(&text.len()) && printable(text) == text;
    if !is_plain(&hello.name) || !hello.site.is_empty() && !is_plain(&hello.site) {
        return Err(Status::invalid_argument(
            "an agent's --name and --site are 1 to 100 bytes, without control characters",
        ));
    }
    let is_valid = |device: &Device| {
        is_plain(&device.id)
            && (0.01..=1.0).contains(&device.duty)
            && (0.0..1e9).contains(&device.price_per_hour)
            && device.capability.as_ref().is_some_and(|capability| {
                (0.0..1.0).contains(&capability.seconds_per_operation)
                    && capability.working().all(|check| (1.0..1e20).contains(&check.flops))
            })
    };
    let is_listed = |&device: &u32| (device as usize) < hello.devices.len();
    let link = hello.link.unwrap_or_default();
    if hello.devices.len() > MAX_DEVICES
        || ![link.bytes_per_second, link.round_trip_seconds].iter().all(|figure| (0.0..1e15).contains(figure))
        || !hello.workers.values().all(is_listed)
        || !hello.devices.iter().all(is_valid)
    {
        return Err(Status::invalid_argument(
            "the agent's description of its devices is invalid; install the same coord everywhere",
        ));
    }
    Ok(())
}
