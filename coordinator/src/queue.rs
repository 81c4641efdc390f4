//! The jobs' open requests for devices.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, oneshot};

use crate::fleet::{Lease, LeaseHolder};
use crate::jobs::Job;
use crate::lock;
use crate::scheduler::{Assignment, Demand, Team, Unschedulable};

/// The devices that the scheduler has leased to a job.
pub struct Allocation {
    pub assignments: Vec<(Assignment, Lease)>,
    /// Devices that stay idle, each with the reason.
    pub left_out: Vec<(String, String)>,
}

pub struct DeviceRequest {
    pub job: Arc<Job>,
    pub holder: LeaseHolder,
    pub demand: Demand,
    /// The job's current devices; empty for a job that waits to start.
    pub team: Team,
    /// Whether the job waits, instead of failing, if the current fleet cannot run it.
    pub waits_for_new_devices: bool,
}

type Answer = Result<Allocation, Arc<Unschedulable>>;
/// Resolves to an allocation, or to the reason why there cannot be one. Dropping it withdraws the request.
pub type PendingAllocation = oneshot::Receiver<Answer>;
type Entry = (Arc<DeviceRequest>, oneshot::Sender<Answer>);

#[derive(Default)]
pub struct Queue {
    /// Keyed by the jobs' order of submission.
    requests: Mutex<BTreeMap<u64, Entry>>,
    changed: Notify,
}

impl Queue {
    pub fn wake(&self) {
        self.changed.notify_one();
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// The requests that have not been withdrawn, in the jobs' order of submission.
    pub fn open_requests(&self) -> Vec<Arc<DeviceRequest>> {
        let mut requests = lock(&self.requests);
        requests.retain(|_, (_, sender)| !sender.is_closed());
        requests.values().map(|(request, _)| request.clone()).collect()
    }

    /// Replaces any earlier request of the job.
    pub fn submit(&self, request: DeviceRequest) -> PendingAllocation {
        let (answer, answered) = oneshot::channel();
        let sequence = request.job.record.borrow().sequence;
        lock(&self.requests).insert(sequence, (Arc::new(request), answer));
        self.wake();
        answered
    }

    /// `answer` is not called for a request that was withdrawn during the scheduling pass.
    pub fn answer(&self, request: &Arc<DeviceRequest>, answer: impl FnOnce() -> Option<Answer>) {
        let (sequence, mut requests) = (request.job.record.borrow().sequence, lock(&self.requests));
        let is_open = |(open, sender): &Entry| Arc::ptr_eq(open, request) && !sender.is_closed();
        match requests.get(&sequence).is_some_and(is_open).then(answer).flatten() {
            // If the request has just been withdrawn, dropping the allocation frees the devices.
            Some(answer) => drop(requests.remove(&sequence).map(|(_, sender)| sender.send(answer))),
            None => self.wake(),
        }
    }
}
