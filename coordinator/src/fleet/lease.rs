use std::collections::HashSet;
use std::sync::Arc;

use coord_blobs::{Blob, Digest};
use coord_proto::worker::{Command, Empty, Report, Sources, command, to_agent};
use tokio::sync::mpsc::UnboundedSender;

use super::Fleet;
use crate::lock;
use crate::scheduler::DeviceKey;

/// Names a trainer process, across connections and coordinators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkerId(pub u64);

pub enum Event {
    Report(Report),
    /// Its agent's connection has ended. The trainer may live on, and has missed messages.
    Disconnected,
    /// Its agent is connected again, and still has it.
    Reconnected,
    /// Its agent is connected again, without it.
    TrainerGone,
    /// It should leave its job between two steps, for this reason.
    Evicted(String),
}

/// Where one job hears from its trainers.
pub type Inbox = UnboundedSender<(WorkerId, Event)>;

/// The job that a trainer works for.
#[derive(Clone)]
pub struct LeaseHolder {
    pub job: String,
    pub owner: String,
    pub priority: i32,
    pub inbox: Inbox,
}

pub(super) struct Claim {
    pub device: DeviceKey,
    pub holder: LeaseHolder,
    pub is_evicted: bool,
    /// Its agent's token, and the blobs that its commands have needed.
    pub readable: Option<(Digest, HashSet<Digest>)>,
}

/// One trainer on one device. Dropping it kills the trainer, now or when its agent is back.
pub struct Lease {
    pub worker: WorkerId,
    pub device: DeviceKey,
    pub(super) fleet: Arc<Fleet>,
}

impl Lease {
    /// If the agent has gone, the job's inbox says so.
    pub fn send(&self, body: command::Body, needs: impl IntoIterator<Item = Blob>) {
        self.send_from(body, needs, None);
    }

    pub fn send_from(
        &self,
        body: command::Body,
        needs: impl IntoIterator<Item = Blob>,
        sources: Option<Sources>,
    ) {
        let (needs, state) = (Vec::from_iter(needs), &mut *lock(&self.fleet.state));
        if let Some(session) = state.sessions.get(&self.device.agent).filter(|_| !state.is_closed)
            && session.workers.contains_key(&self.worker)
        {
            if let Some(claim) = state.claims.get_mut(&self.worker).filter(|_| !needs.is_empty()) {
                let (token, readable) = claim.readable.get_or_insert((session.token, HashSet::new()));
                *token = session.token;
                readable.extend(needs.iter().map(|blob| blob.sha256));
            }
            let needs = needs.into_iter().map(Into::into).collect();
            session.send(to_agent::Body::Command(Command {
                worker: self.worker.0,
                needs,
                sources,
                body: Some(body),
            }));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.fleet.state).claims.remove(&self.worker);
        self.send(command::Body::Abort(Empty {}), []);
    }
}
