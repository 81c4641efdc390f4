use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use coord_proto::v1::fleet_server::Fleet;
use coord_proto::v1::{Device, ListAgentsRequest, ListAgentsResponse};
use coord_proto::worker::agents_server::Agents;
use coord_proto::worker::from_agent::Body;
use coord_proto::worker::{FromAgent, Hello, ProbeRequest, ProbeResponse, ToAgent};
use coord_proto::{PROTOCOL_VERSION, printable};
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Answer, Service, Stream};
use crate::fleet::Endpoints;

const MAX_DEVICES: usize = 256;

#[tonic::async_trait]
impl Fleet for Service {
    async fn list_agents(&self, _: Request<ListAgentsRequest>) -> Answer<ListAgentsResponse> {
        Ok(Response::new(ListAgentsResponse { agents: self.0.fleet.agents() }))
    }
}

#[tonic::async_trait]
impl Agents for Service {
    type AttachStream = Stream<ToAgent>;

    async fn attach(&self, request: Request<Streaming<FromAgent>>) -> Answer<Self::AttachStream> {
        let ip = |end: Option<SocketAddr>| {
            end.map_or(IpAddr::from(Ipv4Addr::UNSPECIFIED), |end| end.ip().to_canonical())
        };
        let endpoints = Endpoints { agent: ip(request.remote_addr()), coordinator: ip(request.local_addr()) };
        let mut incoming = request.into_inner();
        let Some(FromAgent { body: Some(Body::Hello(hello)) }) = incoming.message().await? else {
            return Err(Status::invalid_argument("an agent must begin with Hello"));
        };
        check(&hello)?;

        let (cluster, name) = (self.0.clone(), hello.name.clone());
        let devices = hello.devices.iter().map(|device| device.id.as_str()).collect::<Vec<_>>().join(", ");
        let (outbox, commands) = mpsc::unbounded_channel();
        let session = cluster.fleet.attach(hello, endpoints, outbox)?;
        tracing::info!("agent {name} connected from {} with {devices}", endpoints.agent);
        cluster.queue.wake();
        tokio::spawn(async move {
            while let Ok(Some(message)) = incoming.message().await {
                let offers_changed = match message.body {
                    Some(Body::Report(report)) => cluster.fleet.deliver(&name, report),
                    Some(Body::FreeMemory(memory)) => {
                        cluster.fleet.set_memory(&name, memory);
                        true
                    }
                    Some(Body::Hello(_)) | None => false,
                };
                if offers_changed {
                    cluster.queue.wake();
                }
            }
            tracing::info!("agent {name} disconnected");
            cluster.fleet.detach(&name, session);
            cluster.queue.wake();
        });
        let commands =
            UnboundedReceiverStream::new(commands).map(|command| Ok(ToAgent { command: Some(command) }));
        Ok(Response::new(commands.boxed()))
    }

    async fn probe(&self, request: Request<Streaming<ProbeRequest>>) -> Answer<ProbeResponse> {
        let mut pieces = request.into_inner();
        while pieces.message().await?.is_some() {}
        Ok(Response::new(ProbeResponse {}))
    }
}

/// Names reach terminals and logs, and numbers reach the scheduler.
fn check(hello: &Hello) -> Result<(), Status> {
    if hello.protocol != PROTOCOL_VERSION {
        return Err(Status::failed_precondition(format!(
            "this agent speaks protocol {} and the coordinator {PROTOCOL_VERSION}; install the same \
             coord on both",
            hello.protocol
        )));
    }
    let is_plain = |text: &str| (1..=100).contains(&text.len()) && printable(text) == text;
    if !is_plain(&hello.name) {
        return Err(Status::invalid_argument(
            "an agent's --name is 1 to 100 bytes, without control characters",
        ));
    }
    let is_sound = |device: &Device| {
        is_plain(&device.id)
            && (0.01..=1.0).contains(&device.duty)
            && (0.0..1e9).contains(&device.price_per_hour)
            && device.capability.as_ref().is_some_and(|capability| {
                (0.0..1.0).contains(&capability.seconds_per_operation)
                    && capability.working().all(|check| (1.0..1e20).contains(&check.flops))
            })
    };
    if hello.devices.len() > MAX_DEVICES || !hello.devices.iter().all(is_sound) {
        return Err(Status::invalid_argument("the agent's description of its devices makes no sense"));
    }
    Ok(())
}
