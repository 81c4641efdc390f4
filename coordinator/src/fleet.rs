//! The agents that are connected now, and which trainer occupies each of their devices.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use coord_blobs::{Blob, Digest};
use coord_proto::v1;
use coord_proto::worker::{Command, Empty, FreeMemory, Hello, Report, command, report};
use coord_step::MemberId;
use tokio::sync::mpsc::UnboundedSender;
use tonic::Status;

use crate::lock;
use crate::scheduler::{DeviceKey, Offer};

pub enum Event {
    Report(Report),
    /// The agent's connection ended, and its trainers with it.
    Disconnected,
}

/// Where one run hears from its members.
pub type Inbox = UnboundedSender<(MemberId, Event)>;

/// The two ends of an agent's connection.
#[derive(Clone, Copy)]
pub struct Endpoints {
    pub agent: IpAddr,
    pub coordinator: IpAddr,
}

struct Session {
    id: u64,
    hello: Hello,
    endpoints: Endpoints,
    outbox: UnboundedSender<Command>,
    cached: Arc<HashSet<Digest>>,
    slowdowns: Vec<Arc<HashMap<Digest, f64>>>,
    occupants: HashMap<u64, Occupant>,
}

struct Occupant {
    device: usize,
    member: MemberId,
    inbox: Inbox,
}

impl Drop for Session {
    fn drop(&mut self) {
        for occupant in self.occupants.values() {
            let _ = occupant.inbox.send((occupant.member, Event::Disconnected));
        }
    }
}

/// One trainer on one device. Dropping it kills the trainer.
pub struct Lease {
    pub host: String,
    pub endpoints: Endpoints,
    worker: u64,
    outbox: UnboundedSender<Command>,
}

impl Lease {
    pub fn send(&self, body: command::Body, needs: impl IntoIterator<Item = Blob>) {
        let needs = needs.into_iter().map(Into::into).collect();
        // If the agent has gone, the run's inbox says so.
        let _ = self.outbox.send(Command { worker: self.worker, needs, body: Some(body) });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.send(command::Body::Abort(Empty {}), []);
    }
}

#[derive(Default)]
pub struct Fleet {
    sessions: Mutex<BTreeMap<String, Session>>,
    next_id: AtomicU64,
}

impl Fleet {
    /// Returns the session's id. An agent that reconnects replaces its old session.
    pub fn attach(
        &self,
        mut hello: Hello,
        endpoints: Endpoints,
        outbox: UnboundedSender<Command>,
    ) -> Result<u64, Status> {
        let mut sessions = lock(&self.sessions);
        if sessions.get(&hello.name).is_some_and(|old| old.hello.instance != hello.instance) {
            let message =
                format!("an agent named {} is connected already; give this one another --name", hello.name);
            return Err(Status::already_exists(message));
        }
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let cached = hello.cached.drain(..).filter_map(|blob| blob.sha256.parse().ok()).collect();
        hello.devices.iter_mut().for_each(|device| device.job.clear());
        let slowdowns = vec![Arc::default(); hello.devices.len()];
        let session = Session {
            id,
            hello,
            endpoints,
            outbox,
            cached: Arc::new(cached),
            slowdowns,
            occupants: HashMap::new(),
        };
        sessions.insert(session.hello.name.clone(), session);
        Ok(id)
    }

    pub fn detach(&self, name: &str, session: u64) {
        let mut sessions = lock(&self.sessions);
        if sessions.get(name).is_some_and(|current| current.id == session) {
            sessions.remove(name);
        }
    }

    fn with<T>(&self, name: &str, work: impl FnOnce(&mut Session) -> Option<T>) -> Option<T> {
        work(lock(&self.sessions).get_mut(name)?)
    }

    /// Passes a report to the run that it is for, and says whether it freed a device.
    pub fn deliver(&self, name: &str, report: Report) -> bool {
        let deliver = |session: &mut Session| {
            let (worker, exited) = (report.worker, matches!(report.body, Some(report::Body::Exited(_))));
            let occupant = session.occupants.get(&worker)?;
            let _ = occupant.inbox.send((occupant.member, Event::Report(report)));
            let device = exited.then(|| session.occupants.remove(&worker))??.device;
            session.hello.devices[device].job.clear();
            Some(())
        };
        self.with(name, deliver).is_some()
    }

    pub fn set_memory(&self, name: &str, memory: FreeMemory) {
        self.with(name, |session| {
            session.hello.devices.get_mut(memory.device as usize)?.usable_bytes = memory.usable_bytes;
            Some(())
        });
    }

    pub fn remember_cached(&self, agent: &str, blobs: impl Iterator<Item = Digest>) {
        self.with(agent, |session| {
            Arc::make_mut(&mut session.cached).extend(blobs);
            Some(())
        });
    }

    /// Notes how much slower than predicted a device was on one kind of work.
    pub fn remember_slowdown(&self, device: &DeviceKey, work: Digest, factor: f64) {
        self.with(&device.agent, |session| {
            let slowdowns = Arc::make_mut(session.slowdowns.get_mut(device.index)?);
            *slowdowns.entry(work).or_insert(1.0) *= factor;
            Some(())
        });
    }

    /// `None` if the device has gone or been taken since it was offered.
    pub fn lease(&self, key: &DeviceKey, job: &str, member: MemberId, inbox: &Inbox) -> Option<Lease> {
        self.with(&key.agent, |session| {
            session.hello.devices.get_mut(key.index).filter(|device| device.job.is_empty())?.job =
                job.to_owned();
            let worker = self.next_id.fetch_add(1, Ordering::Relaxed);
            session.occupants.insert(worker, Occupant { device: key.index, member, inbox: inbox.clone() });
            let (host, outbox) = (session.hello.host.clone(), session.outbox.clone());
            Some(Lease { host, endpoints: session.endpoints, worker, outbox })
        })
    }

    pub fn offers(&self) -> Vec<Offer> {
        let mut offers = Vec::new();
        for (agent, session) in lock(&self.sessions).iter() {
            offers.extend(session.hello.devices.iter().enumerate().map(|(index, device)| Offer {
                key: DeviceKey { agent: agent.clone(), index },
                host: format!("{} at {}", session.hello.host, session.endpoints.agent),
                device: device.clone(),
                link: session.hello.link.unwrap_or_default(),
                cached: session.cached.clone(),
                slowdowns: session.slowdowns[index].clone(),
            }));
        }
        offers
    }

    pub fn agents(&self) -> Vec<v1::Agent> {
        let agent = |session: &Session| v1::Agent {
            name: session.hello.name.clone(),
            address: session.endpoints.agent.to_string(),
            devices: session.hello.devices.clone(),
        };
        lock(&self.sessions).values().map(agent).collect()
    }
}
