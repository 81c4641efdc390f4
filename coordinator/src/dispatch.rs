//! Asks the scheduler whenever the queue or the fleet has changed, and carries out its decisions.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::{Notify, oneshot};

use crate::cluster::Cluster;
use crate::fleet::{Lease, Tenant};
use crate::jobs::Job;
use crate::lock;
use crate::scheduler::{Decision, Demand, Seat, Team, schedule};

/// Devices for a job.
pub struct Grant {
    pub seats: Vec<(Seat, Lease)>,
    /// Devices that stay idle, each with the reason.
    pub left_out: Vec<(String, String)>,
}

pub struct Request {
    pub job: Arc<Job>,
    pub tenant: Tenant,
    pub demand: Demand,
    /// Empty for a job that waits to start.
    pub team: Team,
    /// Whether it waits for the fleet to change if it can run on none of this one.
    pub is_patient: bool,
}

/// A grant, or the reason why there will never be one. Dropping it withdraws the request.
pub type Answer = oneshot::Receiver<Result<Grant, String>>;
type Entry = (Arc<Request>, oneshot::Sender<Result<Grant, String>>);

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
    pub fn ask(&self, request: Request) -> Answer {
        let (answer, answered) = oneshot::channel();
        let sequence = request.job.record.borrow().sequence;
        lock(&self.requests).insert(sequence, (Arc::new(request), answer));
        self.wake();
        answered
    }

    /// `answer` is not called for a request that was withdrawn while the scheduler thought.
    fn answer(&self, request: &Arc<Request>, answer: impl FnOnce() -> Option<Result<Grant, String>>) {
        let (sequence, mut requests) = (request.job.record.borrow().sequence, lock(&self.requests));
        let is_open = |(open, asker): &Entry| Arc::ptr_eq(open, request) && !asker.is_closed();
        match requests.get(&sequence).is_some_and(is_open).then(answer).flatten() {
            // If it has just been withdrawn, dropping the grant frees the devices.
            Some(answer) => drop(requests.remove(&sequence).map(|(_, asker)| asker.send(answer))),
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
        requests.retain(|_, (_, asker)| !asker.is_closed());
        requests.values().map(|(request, _)| request.clone()).partition(|request| request.team.is_empty())
    };
    let offers = cluster.fleet.offers();
    let schedule = schedule(
        &Vec::from_iter(waiting.iter().map(|request| &request.demand)),
        &Vec::from_iter(running.iter().map(|request| (&request.demand, &request.team))),
        &offers,
    );
    waiting
        .iter()
        .zip(schedule.decisions)
        .for_each(|(request, decision)| carry_out(cluster, request, decision));
    for (request, seats) in running.iter().zip(schedule.reinforcements).filter(|(_, seats)| !seats.is_empty())
    {
        grant(cluster, request, seats, Vec::new());
    }
    if schedule.is_partial {
        cluster.queue.wake();
    }
    let (jobs, devices, seconds) = (waiting.len(), offers.len(), started.elapsed().as_secs_f64());
    tracing::debug!(jobs, devices, seconds, "a scheduling pass");
}

fn carry_out(cluster: &Cluster, request: &Arc<Request>, decision: Decision) {
    match decision {
        Decision::Start(placement) => grant(cluster, request, placement.seats, placement.left_out),
        Decision::Preempt(devices) => {
            let reason =
                format!("job {} has a higher priority, or its owner has fewer devices", request.job.id);
            devices.iter().for_each(|device| cluster.fleet.recall(device, &reason));
            request.job.explain("waiting for other jobs to make room");
        }
        Decision::Stuck(reason) if !request.is_patient => {
            cluster.queue.answer(request, || Some(Err(reason.to_string())));
        }
        Decision::Wait(reason) | Decision::Stuck(reason) => request.job.explain(&reason),
    }
}

fn grant(cluster: &Cluster, request: &Arc<Request>, seats: Vec<Seat>, left_out: Vec<(String, String)>) {
    let lease = |seat: Seat| cluster.fleet.lease(&seat.offer.key, &request.tenant).map(|lease| (seat, lease));
    let grant = || Some(Ok(Grant { seats: seats.into_iter().map(lease).collect::<Option<_>>()?, left_out }));
    cluster.queue.answer(request, grant);
}
