//! Asks the scheduler whenever the queue or the fleet has changed, and carries out its decisions.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::{Notify, oneshot};

use crate::cluster::Cluster;
use crate::fleet::{Lease, LeaseHolder};
use crate::jobs::Job;
use crate::lock;
use crate::scheduler::{Assignment, Decision, Demand, Team, schedule};

/// Devices for a job.
pub struct Allocation {
    pub assignments: Vec<(Assignment, Lease)>,
    /// Devices that stay idle, each with the reason.
    pub left_out: Vec<(String, String)>,
}

pub struct DeviceRequest {
    pub job: Arc<Job>,
    pub holder: LeaseHolder,
    pub spec: Demand,
    /// Empty for a job that waits to start.
    pub team: Team,
    /// Whether it waits for the fleet to change if it can run on none of this one.
    pub waits_for_new_devices: bool,
}

/// A grant, or the reason why there will never be one. Dropping it withdraws the request.
pub type PendingAllocation = oneshot::Receiver<Result<Allocation, String>>;
type Entry = (Arc<DeviceRequest>, oneshot::Sender<Result<Allocation, String>>);

#[derive(Default)]
pub struct Queue {
    /// By the jobs' order of submission.
    requests: Mutex<BTreeMap<u64, Entry>>,
    changed: Notify,
}

impl Queue {
    pub fn wake(&self) {
        self.changed.notify_one();
    }

    /// Replaces any earlier request of the job.
    pub fn submit(&self, request: DeviceRequest) -> PendingAllocation {
        let (answer, answered) = oneshot::channel();
        let sequence = request.job.record.borrow().sequence;
        lock(&self.requests).insert(sequence, (Arc::new(request), answer));
        self.wake();
        answered
    }

    /// `answer` is not called for a request that was withdrawn while the scheduler thought.
    fn answer(
        &self,
        request: &Arc<DeviceRequest>,
        answer: impl FnOnce() -> Option<Result<Allocation, String>>,
    ) {
        let (sequence, mut requests) = (request.job.record.borrow().sequence, lock(&self.requests));
        let is_open = |(open, sender): &Entry| Arc::ptr_eq(open, request) && !sender.is_closed();
        match requests.get(&sequence).is_some_and(is_open).then(answer).flatten() {
            // If it has just been withdrawn, dropping the grant frees the devices.
            Some(answer) => drop(requests.remove(&sequence).map(|(_, sender)| sender.send(answer))),
            None => self.wake(),
        }
    }
}

pub async fn run(cluster: Arc<Cluster>) -> Infallible {
    loop {
        cluster.queue.changed.notified().await;
        let (cluster, started) = (cluster.clone(), Instant::now());
        let _ = tokio::task::spawn_blocking(move || pass(&cluster)).await;
        // A stream of changes should leave half a core to everything else.
        tokio::time::sleep(started.elapsed()).await;
    }
}

fn pass(cluster: &Cluster) {
    let started = Instant::now();
    let (waiting, running): (Vec<_>, Vec<_>) = {
        let mut requests = lock(&cluster.queue.requests);
        requests.retain(|_, (_, sender)| !sender.is_closed());
        requests.values().map(|(request, _)| request.clone()).partition(|request| request.team.is_empty())
    };
    let devices = cluster.fleet.devices();
    let schedule = schedule(
        &Vec::from_iter(waiting.iter().map(|request| &request.spec)),
        &Vec::from_iter(running.iter().map(|request| (&request.spec, &request.team))),
        &devices,
    );
    waiting
        .iter()
        .zip(schedule.decisions)
        .for_each(|(request, decision)| apply_decision(cluster, request, decision));
    for (request, assignments) in
        running.iter().zip(schedule.additions).filter(|(_, assignments)| !assignments.is_empty())
    {
        allocate(cluster, request, assignments, Vec::new());
    }
    if schedule.is_partial {
        cluster.queue.wake();
    }
    let (jobs, devices, seconds) = (waiting.len(), devices.len(), started.elapsed().as_secs_f64());
    tracing::debug!(jobs, devices, seconds, "a scheduling pass");
}

fn apply_decision(cluster: &Cluster, request: &Arc<DeviceRequest>, decision: Decision) {
    match decision {
        Decision::Start(placement) => allocate(cluster, request, placement.assignments, placement.left_out),
        Decision::Preempt(devices) => {
            let reason =
                format!("job {} has a higher priority, or its owner has fewer devices", request.job.id);
            devices.iter().for_each(|device| cluster.fleet.evict(device, &reason));
            request.job.set_reason("waiting for other jobs to make room");
        }
        Decision::Unschedulable(reason) if !request.waits_for_new_devices => {
            cluster.queue.answer(request, || Some(Err(reason.to_string())));
        }
        Decision::Wait(reason) | Decision::Unschedulable(reason) => request.job.set_reason(&reason),
    }
}

fn allocate(
    cluster: &Cluster,
    request: &Arc<DeviceRequest>,
    assignments: Vec<Assignment>,
    left_out: Vec<(String, String)>,
) {
    let lease = |assignment: Assignment| {
        cluster.fleet.lease(&assignment.device.key, &request.holder).map(|lease| (assignment, lease))
    };
    let lease_all = || {
        Some(Ok(Allocation {
            assignments: assignments.into_iter().map(lease).collect::<Option<_>>()?,
            left_out,
        }))
    };
    cluster.queue.answer(request, lease_all);
}
