//! The state of one agent's connection.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use coord_blobs::Digest;
use coord_proto::worker::{Hello, to_agent};
use coord_proto::{printable, v1};
use coord_rent::AgentView;
use tokio::sync::mpsc::UnboundedSender;

use super::{Endpoints, WorkerId};
use crate::scheduler::{DeviceKey, Occupancy, Offer};

const MAX_FAILURE_CHARS: usize = 600;

pub(super) struct Session {
    pub id: u64,
    pub hello: Hello,
    pub endpoints: Endpoints,
    /// The hash of the secret that the agent authenticated with.
    pub token: Digest,
    pub rented_for: Option<String>,
    pub outbox: UnboundedSender<to_agent::Body>,
    pub cached: Arc<HashSet<Digest>>,
    pub slowdowns: Vec<Arc<HashMap<Digest, f64>>>,
    /// The trainers that have not exited, each with its device's position.
    pub workers: HashMap<WorkerId, usize>,
}

impl Session {
    pub fn new(
        id: u64,
        mut hello: Hello,
        endpoints: Endpoints,
        (token, rented_for): (Digest, Option<String>),
        outbox: UnboundedSender<to_agent::Body>,
    ) -> Self {
        hello.devices.iter_mut().for_each(|device| device.job.clear());
        Self {
            id,
            cached: Arc::new(hello.cached.drain(..).filter_map(|blob| blob.sha256.parse().ok()).collect()),
            slowdowns: vec![Arc::default(); hello.devices.len()],
            workers: hello
                .workers
                .drain()
                .map(|(worker, device)| (WorkerId(worker), device as usize))
                .collect(),
            hello,
            endpoints,
            token,
            rented_for,
            outbox,
        }
    }

    pub fn send(&self, body: to_agent::Body) {
        let _ = self.outbox.send(body);
    }

    pub fn worker_on(&self, device: usize) -> Option<WorkerId> {
        self.workers.iter().find_map(|(&worker, &index)| (index == device).then_some(worker))
    }

    pub fn device_info(&self, index: usize, occupancy: Occupancy) -> Option<Offer> {
        Some(Offer {
            key: DeviceKey { agent: self.hello.name.clone(), index },
            host: self.endpoints.host.clone(),
            site: self.hello.site.clone(),
            device: self.hello.devices.get(index)?.clone(),
            occupancy,
            owner: String::new(),
            rented_for: self.rented_for.clone(),
            link: self.hello.link.unwrap_or_default(),
            cached: self.cached.clone(),
            slowdowns: self.slowdowns[index].clone(),
        })
    }

    pub fn describe(&self) -> v1::Agent {
        v1::Agent {
            name: self.hello.name.clone(),
            address: self.endpoints.agent.to_string(),
            devices: self.hello.devices.clone(),
            draining: self.hello.draining,
            site: self.hello.site.clone(),
            bytes_per_second: self.hello.link.unwrap_or_default().bytes_per_second,
            round_trip_seconds: self.hello.link.unwrap_or_default().round_trip_seconds,
            rented_for: self.rented_for.clone().unwrap_or_default(),
        }
    }

    pub fn rental_view(&self) -> AgentView {
        let fastest = |device: &v1::Device| {
            device
                .capability
                .iter()
                .flat_map(|own| own.working())
                .map(|check| check.flops)
                .fold(0.0, f64::max)
        };
        let failure: String = printable(&self.hello.failure).chars().take(MAX_FAILURE_CHARS).collect();
        AgentView {
            failure: Some(failure).filter(|failure| !failure.is_empty()),
            flops: self.hello.devices.iter().map(fastest).collect(),
            is_busy: !self.workers.is_empty(),
        }
    }
}
