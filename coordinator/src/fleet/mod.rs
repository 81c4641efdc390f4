//! The connected agents, and the job that claims each trainer.

mod endpoints;
mod lease;
mod peer_sources;
mod session;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use coord_blobs::Digest;
use coord_proto::v1;
use coord_proto::worker::{Command, Empty, FreeMemory, Hello, Quarantine, Report, command, report, to_agent};
use coord_rent::AgentView;
pub use endpoints::Endpoints;
use lease::Claim;
pub use lease::{Event, Lease, LeaseHolder, WorkerId};
use session::Session;
use tokio::sync::mpsc::UnboundedSender;
use tonic::Status;

use crate::lock;
use crate::scheduler::{DeviceKey, Occupancy, Offer};

/// Distinguishes an agent's successive connections.
pub struct SessionId {
    pub agent: String,
    number: u64,
}

#[derive(Default)]
pub struct Fleet {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sessions: BTreeMap<String, Session>,
    claims: HashMap<WorkerId, Claim>,
    sessions_begun: u64,
    is_closed: bool,
}

impl State {
    fn current(&mut self, id: &SessionId) -> Option<&mut Session> {
        self.sessions.get_mut(&id.agent).filter(|session| session.id == id.number)
    }

    fn notify(&self, worker: WorkerId, event: Event) {
        if let Some(claim) = self.claims.get(&worker) {
            let _ = claim.holder.inbox.send((worker, event));
        }
    }

    fn end_session(&mut self, agent: &str) {
        let workers = self.sessions.remove(agent).into_iter().flat_map(|session| session.workers.into_keys());
        workers.for_each(|worker| self.notify(worker, Event::Disconnected));
    }

    /// Tells a job whether its trainer still runs, if the trainer's agent is connected.
    fn notify_reconnected(&mut self, worker: WorkerId) {
        let Some(claim) = self.claims.get_mut(&worker) else { return };
        let Some(session) = self.sessions.get_mut(&claim.device.agent) else { return };
        claim.is_evicted = false;
        let Some(&device) = session.workers.get(&worker) else {
            return self.notify(worker, Event::TrainerGone);
        };
        session.hello.devices[device].job.clone_from(&claim.holder.job);
        let is_draining = session.hello.draining;
        self.notify(worker, Event::Reconnected);
        if is_draining {
            self.evict(worker, DRAINING);
        }
    }

    fn evict(&mut self, worker: WorkerId, reason: &str) {
        if self.claims.get_mut(&worker).is_some_and(|claim| !std::mem::replace(&mut claim.is_evicted, true)) {
            self.notify(worker, Event::Evicted(reason.into()));
        }
    }

    fn occupancy(&self, session: &Session, device: usize) -> Occupancy {
        match session.worker_on(device).map(|worker| self.claims.get(&worker)) {
            None => Occupancy::Free,
            Some(Some(claim)) if !claim.is_evicted => Occupancy::Held(claim.holder.priority),
            Some(_) => Occupancy::Vacating,
        }
    }
}

const DRAINING: &str = "its agent is being drained";

impl Fleet {
    /// An agent that reconnects replaces its old session. Its trainers that no job claims are killed.
    pub fn attach(
        &self,
        hello: Hello,
        endpoints: Endpoints,
        token: Digest,
        rented_for: Option<String>,
        outbox: UnboundedSender<to_agent::Body>,
    ) -> Result<SessionId, Status> {
        let (mut state, agent) = (lock(&self.state), hello.name.clone());
        if state.sessions.get(&agent).is_some_and(|old| old.hello.instance != hello.instance) {
            let message =
                format!("an agent named {agent} is connected already; give this one another --name");
            return Err(Status::already_exists(message));
        }
        state.end_session(&agent);
        state.sessions_begun += 1;
        let session = Session::new(state.sessions_begun, hello, endpoints, (token, rented_for), outbox);
        let claimed: Vec<_> = state
            .claims
            .iter()
            .filter(|(_, claim)| claim.device.agent == agent)
            .map(|(&worker, _)| worker)
            .collect();
        for stray in session.workers.keys().filter(|worker| !claimed.contains(worker)) {
            let abort = Some(command::Body::Abort(Empty {}));
            session.send(to_agent::Body::Command(Command {
                worker: stray.0,
                body: abort,
                ..Default::default()
            }));
        }
        state.sessions.insert(agent.clone(), session);
        claimed.into_iter().for_each(|worker| state.notify_reconnected(worker));
        Ok(SessionId { agent, number: state.sessions_begun })
    }

    pub fn detach(&self, id: &SessionId) {
        let mut state = lock(&self.state);
        if state.current(id).is_some() {
            state.end_session(&id.agent);
        }
    }

    /// Stops sending commands, so that the trainers keep running for the next coordinator to take over.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
    }

    /// Forwards a report to its job, and returns whether it freed a device.
    pub fn deliver(&self, id: &SessionId, report: Report) -> bool {
        let mut state = lock(&self.state);
        let (worker, exited) =
            (WorkerId(report.worker), matches!(report.body, Some(report::Body::Exited(_))));
        let Some(session) = state.current(id).filter(|session| session.workers.contains_key(&worker)) else {
            return false;
        };
        if exited && let Some(device) = session.workers.remove(&worker) {
            session.hello.devices[device].job.clear();
        }
        state.notify(worker, Event::Report(report.into()));
        exited
    }

    fn with<T>(&self, agent: &str, work: impl FnOnce(&mut Session) -> Option<T>) -> Option<T> {
        work(lock(&self.state).sessions.get_mut(agent)?)
    }

    pub fn set_memory(&self, agent: &str, memory: FreeMemory) {
        self.with(agent, |session| {
            let device = session.hello.devices.get_mut(memory.device as usize)?;
            (device.usable_bytes, device.usable_host_bytes) = (memory.usable_bytes, memory.usable_host_bytes);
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

    pub fn quarantine(&self, device: &DeviceKey, reason: &str) {
        self.with(&device.agent, |session| {
            session.hello.devices.get_mut(device.index)?.set_aside = reason.into();
            session.send(to_agent::Body::Quarantine(Quarantine {
                device: device.index as u32,
                reason: reason.into(),
            }));
            Some(())
        });
    }

    /// Evicts an agent's trainers and stops scheduling on it. With `draining` false, undoes that and lifts
    /// the quarantine of its devices.
    pub fn drain(&self, agent: &str, draining: bool) {
        let mut state = lock(&self.state);
        let Some(session) = state.sessions.get_mut(agent) else { return };
        session.hello.draining = draining;
        session.send(to_agent::Body::Drain(draining));
        if draining {
            let workers: Vec<_> = session.workers.keys().copied().collect();
            workers.into_iter().for_each(|worker| state.evict(worker, DRAINING));
        } else {
            session.hello.devices.iter_mut().for_each(|device| device.set_aside.clear());
        }
    }

    pub fn evict(&self, device: &DeviceKey, reason: &str) {
        let mut state = lock(&self.state);
        if let Some(worker) =
            state.sessions.get(&device.agent).and_then(|session| session.worker_on(device.index))
        {
            state.evict(worker, reason);
        }
    }

    /// Leases a device for a new trainer. Returns `None` if the device has gone or been taken since the
    /// scheduler saw it.
    pub fn lease(self: &Arc<Self>, device: &DeviceKey, holder: &LeaseHolder) -> Option<Lease> {
        let (mut state, worker) = (lock(&self.state), WorkerId(rand::random()));
        let session = state.sessions.get_mut(&device.agent)?;
        if session.hello.draining || session.worker_on(device.index).is_some() {
            return None;
        }
        session.hello.devices.get_mut(device.index)?.job.clone_from(&holder.job);
        session.workers.insert(worker, device.index);
        Some(self.add_claim(&mut state, worker, device.clone(), holder))
    }

    /// Claims a trainer that an earlier coordinator started. The inbox gets an event when its agent
    /// reconnects.
    pub fn reclaim(self: &Arc<Self>, worker: WorkerId, device: DeviceKey, holder: &LeaseHolder) -> Lease {
        let mut state = lock(&self.state);
        let lease = self.add_claim(&mut state, worker, device, holder);
        state.notify_reconnected(worker);
        lease
    }

    fn add_claim(
        self: &Arc<Self>,
        state: &mut State,
        worker: WorkerId,
        device: DeviceKey,
        holder: &LeaseHolder,
    ) -> Lease {
        state.claims.insert(
            worker,
            Claim { device: device.clone(), holder: holder.clone(), is_evicted: false, readable: None },
        );
        Lease { worker, device, fleet: self.clone() }
    }

    /// A device and its agent's addresses, if the agent is connected.
    pub fn locate(&self, device: &DeviceKey) -> Option<(Offer, Endpoints)> {
        self.with(&device.agent, |session| {
            Some((session.device_info(device.index, Occupancy::Free)?, session.endpoints.clone()))
        })
    }

    /// The devices of every agent that is not draining.
    pub fn devices(&self) -> Vec<Offer> {
        let (state, mut devices) = (lock(&self.state), Vec::new());
        for session in state.sessions.values().filter(|session| !session.hello.draining) {
            let indices = 0..session.hello.devices.len();
            let owner = |index| Some(state.claims.get(&session.worker_on(index)?)?.holder.owner.clone());
            let info = |index| {
                Some(Offer {
                    owner: owner(index).unwrap_or_default(),
                    ..session.device_info(index, state.occupancy(session, index))?
                })
            };
            devices.extend(indices.filter_map(info));
        }
        devices
    }

    /// Whether an agent with this token runs a leased trainer whose commands have needed the blob.
    pub fn may_read(&self, token: &Digest, blob: &Digest) -> bool {
        let state = lock(&self.state);
        state
            .claims
            .values()
            .flat_map(|claim| &claim.readable)
            .any(|(own, blobs)| own == token && blobs.contains(blob))
    }

    pub fn agents(&self) -> Vec<v1::Agent> {
        lock(&self.state).sessions.values().map(Session::describe).collect()
    }

    /// The connected agents of rented machines, by name.
    pub fn rented_agents(&self) -> BTreeMap<String, AgentView> {
        let sessions = &lock(&self.state).sessions;
        let rented = sessions.iter().filter(|(_, session)| session.rented_for.is_some());
        rented.map(|(name, session)| (name.clone(), session.rental_view())).collect()
    }

    /// Keeps a rented machine's agent from deleting it for this long.
    pub fn renew(&self, agent: &str, paid_seconds: f64) {
        self.with(agent, |session| session.outbox.send(to_agent::Body::PaidSeconds(paid_seconds)).ok());
    }

    /// An agent's description, and whether it is idle.
    pub fn agent(&self, name: &str) -> Option<(v1::Agent, bool)> {
        self.with(name, |session| Some((session.describe(), session.workers.is_empty())))
    }
}
