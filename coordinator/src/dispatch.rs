//! Asks the scheduler whenever the queue or the fleet has changed, and carries out its decisions.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use coord_step::MemberId;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::cluster::Cluster;
use crate::fleet::{Event, Lease};
use crate::jobs::Job;
use crate::lock;
use crate::scheduler::{Decision, Demand, Placement, schedule};

/// A job's devices, in the order of its placement's seats.
pub struct Grant {
    pub placement: Placement,
    pub leases: Vec<Lease>,
    pub events: mpsc::UnboundedReceiver<(MemberId, Event)>,
}

struct Waiter {
    job: Arc<Job>,
    demand: Arc<Demand>,
    answer: oneshot::Sender<Result<Grant, String>>,
}

#[derive(Default)]
pub struct Queue {
    /// By their order of submission.
    waiting: Mutex<BTreeMap<u64, Waiter>>,
    changed: Notify,
}

impl Queue {
    pub fn wake(&self) {
        self.changed.notify_one();
    }

    /// Waits for devices, or for the reason why there will never be any.
    pub async fn wait(&self, job: Arc<Job>, demand: Demand) -> Result<Grant, String> {
        let (answer, answered) = oneshot::channel();
        let sequence = job.record.borrow().sequence;
        lock(&self.waiting).insert(sequence, Waiter { job, demand: Arc::new(demand), answer });
        self.wake();
        answered.await.unwrap_or_else(|_| Err("the coordinator is stopping".into()))
    }
}

pub async fn run(cluster: &Cluster) -> Infallible {
    loop {
        cluster.queue.changed.notified().await;
        let (sequences, demands): (Vec<_>, Vec<_>) = {
            let mut waiting = lock(&cluster.queue.waiting);
            waiting.retain(|_, waiter| !waiter.answer.is_closed());
            waiting.iter().map(|(&sequence, waiter)| (sequence, waiter.demand.clone())).unzip()
        };
        let offers = cluster.fleet.offers();
        let decide = move || schedule(&demands.iter().map(Arc::as_ref).collect::<Vec<_>>(), &offers);
        let decisions = tokio::task::spawn_blocking(decide).await.unwrap_or_default();
        sequences
            .into_iter()
            .zip(decisions)
            .for_each(|(sequence, decision)| carry_out(cluster, sequence, decision));
    }
}

fn carry_out(cluster: &Cluster, sequence: u64, decision: Decision) {
    let mut waiting = lock(&cluster.queue.waiting);
    let Some(Waiter { job, .. }) = waiting.get(&sequence) else { return };
    let answer = match decision {
        Decision::Start(placement) => match grant(cluster, job, placement) {
            Some(grant) => Ok(grant),
            None => return cluster.queue.wake(),
        },
        Decision::Stuck(reason) if cluster.embedded => Err(reason),
        Decision::Wait(reason) | Decision::Stuck(reason) => {
            job.record.send_if_modified(|record| {
                !record.job.state().has_ended()
                    && std::mem::replace(&mut record.job.reason, reason) != record.job.reason
            });
            return;
        }
    };
    if let Some(waiter) = waiting.remove(&sequence) {
        // If it was cancelled meanwhile, dropping the grant frees the devices.
        let _ = waiter.answer.send(answer);
    }
}

fn grant(cluster: &Cluster, job: &Job, placement: Placement) -> Option<Grant> {
    let (inbox, events) = mpsc::unbounded_channel();
    let seats = placement.seats.iter().zip((0..).map(MemberId));
    let leases = seats.map(|(seat, member)| cluster.fleet.lease(&seat.offer.key, &job.id, member, &inbox));
    Some(Grant { leases: leases.collect::<Option<_>>()?, placement, events })
}
