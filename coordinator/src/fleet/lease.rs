//! A job's lease on a device, and the events that the job receives about its trainer.

use std::collections::HashSet;
use std::sync::Arc;

use coord_blobs::{Blob, Digest};
use coord_proto::worker::{Command, Empty, Report, Sources, command, to_agent};
use tokio::sync::mpsc::UnboundedSender;

use super::Fleet;
use crate::lock;
use crate::scheduler::DeviceKey;

/// Identifies a trainer process across connections and coordinators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkerId(pub u64);

pub enum Event {
    Report(Box<Report>),
    /// The agent's connection has ended. The trainer may still be running, but misses messages.
    Disconnected,
    /// The agent has reconnected, and the trainer is still running.
    Reconnected,
    /// The agent has reconnected without the trainer.
    TrainerGone,
    /// The trainer must leave its job between two steps, for this reason.
    Evicted(String),
}

/// The channel on which a job receives its trainers' events.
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
    /// The hash of the agent's token, and the blobs that the trainer's commands have needed.
    pub readable: Option<(Digest, HashSet<Digest>)>,
}

/// One trainer on one device. Dropping the lease kills the trainer, at once or when its agent reconnects.
pub struct Lease {
    pub worker: WorkerId,
    pub device: DeviceKey,
    pub(super) fleet: Arc<Fleet>,
}

impl Lease {
    /// Does nothing if the agent is disconnected, which the job learns from its inbox.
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
