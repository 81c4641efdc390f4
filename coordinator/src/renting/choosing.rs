//! Has a choice made for each job that may rent and has no machine, and opens its rental.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use coord_blobs::Digest;
use coord_proto::Token;
use coord_rent::{Activity, JobView, Outlook, Rental, World};
use futures::FutureExt;
use tokio::task::JoinHandle;

use super::calls::{Launches, launch};
use super::planning::{Plan, can_run_on_own_devices, plan_for_job};
use crate::access::new_secret;
use crate::cluster::Cluster;
use crate::jobs::Job;
use crate::lock;

/// A job without a rental is planned again this often, since offers change and it may fall behind its deadline.
const REPLAN_SECONDS: f64 = 30.0;
/// The wait after a choice that has led to a rental, in case that comes to nothing.
const RETRY_SECONDS: f64 = 1.0;

/// A coordinator that has just started does not know the cluster's own devices until their agents have reconnected.
const RECONNECT_SECONDS: f64 = 10.0;

pub const CHOOSING: &str = "choosing a machine to rent";

#[derive(Default)]
struct JobState {
    /// The `since` of the job's view. A resumed job starts afresh.
    since: f64,
    planning: Option<JoinHandle<Result<Plan>>>,
    next_plan_at: f64,
    /// Why the job has no machine. It is logged once, since its figures keep changing.
    reason: Option<String>,
    has_stopped: bool,
}

pub(super) struct Chooser {
    started_at: f64,
    price_per_hour: f64,
    jobs: HashMap<String, JobState>,
}

impl Chooser {
    pub fn new(now: f64) -> Self {
        Self { started_at: now, price_per_hour: 0.0, jobs: HashMap::new() }
    }

    pub fn poll(
        &mut self,
        cluster: &Arc<Cluster>,
        jobs: &[Arc<Job>],
        world: &World,
        launches: &mut Launches,
    ) {
        let is_current = |id: &String, since| {
            world.jobs.get(id).is_some_and(|view| view.activity.wants_devices() && view.since == since)
        };
        self.jobs.retain(|id, state| is_current(id, state.since));
        // A rental that has ended leaves room under the limit, which a job may be waiting for.
        let price = cluster.rentals.ledger().price_per_hour();
        if price < std::mem::replace(&mut self.price_per_hour, price) {
            self.jobs
                .values_mut()
                .filter(|state| state.reason.is_some())
                .for_each(|state| state.next_plan_at = 0.0);
        }
        for (job, view) in jobs.iter().filter_map(|job| Some((job, world.jobs.get(&job.id)?))) {
            let status = view.activity.wants_devices().then(|| {
                let next_plan_at =
                    if view.since < self.started_at { self.started_at + RECONNECT_SECONDS } else { 0.0 };
                let new = || JobState { since: view.since, next_plan_at, ..Default::default() };
                let state = self.jobs.entry(job.id.clone()).or_insert_with(new);
                state.poll(cluster, job, view, world, launches)
            });
            if std::mem::replace(&mut *lock(&job.rent_status), status.clone()) != status {
                cluster.queue.wake();
            }
        }
    }
}

impl JobState {
    /// Returns what the job shows while it is queued.
    fn poll(
        &mut self,
        cluster: &Arc<Cluster>,
        job: &Arc<Job>,
        view: &JobView,
        world: &World,
        launches: &mut Launches,
    ) -> String {
        if let Some(Ok(outcome)) =
            self.planning.take_if(|task| task.is_finished()).and_then(FutureExt::now_or_never)
        {
            let opened = outcome
                .map_err(|error| format!("{error:#}"))
                .and_then(|plan| open(cluster, job, plan, world, launches));
            self.next_plan_at = world.now + if opened.is_ok() { RETRY_SECONDS } else { REPLAN_SECONDS };
            if let Some(reason) = opened.as_ref().err().filter(|_| self.reason.is_none()) {
                job.note(format!("renting nothing for now: {reason}"));
            }
            self.reason = opened.err();
        }
        let outlook = match cluster.rentals.ledger().outlook(&job.id, view.since) {
            Outlook::MayRent if !cluster.rentals.is_on() => {
                Outlook::Stopped("the coordinator no longer rents".into())
            }
            Outlook::MayRent if !view.may_spend => Outlook::Stopped("its owner may no longer rent".into()),
            outlook => outlook,
        };
        match outlook {
            Outlook::MayRent => {
                if self.planning.is_none() && world.now >= self.next_plan_at {
                    self.planning = Some(tokio::spawn(plan_for_job(cluster.clone(), job.clone())));
                }
                self.reason
                    .as_ref()
                    .map_or(CHOOSING.into(), |reason| format!("renting nothing for now: {reason}"))
            }
            Outlook::HasRental => {
                let ledger = cluster.rentals.ledger();
                let rental = ledger.open_rentals().find(|rental| rental.job == job.id);
                rental
                    .map(|own| {
                        format!("its rental {}, {}, is {}", own.name, own.offer.describe(), own.state())
                    })
                    .unwrap_or_default()
            }
            Outlook::Stopped(reason) => {
                if !std::mem::replace(&mut self.has_stopped, true) {
                    job.warn(format!("renting no further machine, since {reason}"));
                }
                if view.activity == Activity::Queued && world.now >= self.next_plan_at {
                    self.next_plan_at = world.now + REPLAN_SECONDS;
                    tokio::spawn(pause_unless_it_can_run(cluster.clone(), job.clone(), reason.clone()));
                }
                format!("waiting for a device, and renting none, since {reason}")
            }
        }
    }
}

/// A job that has nowhere else to run is paused, so that its user sees why.
async fn pause_unless_it_can_run(cluster: Arc<Cluster>, job: Arc<Job>, reason: String) {
    if !can_run_on_own_devices(&cluster, &job).await.unwrap_or(true) {
        job.request_pause(format!("{reason}; `coord resume {}` tries again", job.id));
    }
}

/// The error says why nothing is rented.
fn open(
    cluster: &Cluster,
    job: &Job,
    plan: Plan,
    world: &World,
    launches: &mut Launches,
) -> Result<(), String> {
    let Plan { selection, mut addresses, disk_gigabytes, warnings } = plan;
    let Some((choice, offer)) = selection.choice().and_then(|choice| Some((choice, choice.offer.clone()?)))
    else {
        return Err([vec![selection.reason], warnings].concat().join("; "));
    };
    let addresses = addresses.remove(&offer.provider()).unwrap_or_default();
    let token = Token { addresses, authority: cluster.rentals.authority, secret: new_secret() };
    let hash = Digest::of(&token.secret);
    let rental = Rental {
        name: format!("{}-{}", offer.provider().name(), hex::encode(rand::random::<[u8; 4]>())),
        job: job.id.clone(),
        owner: job.record.borrow().job.owner.clone(),
        offer,
        token_hash: hash.to_string(),
        save_seconds: choice.save_seconds,
        traffic_per_hour: choice.traffic_per_hour,
        earlier_cost: choice.download_cost,
        ..Default::default()
    };
    let paid_seconds = {
        let mut ledger = cluster.rentals.ledger();
        ledger.request(rental.clone(), world).map_err(|refusal| refusal.to_string())?;
        ledger.paid_seconds(&rental, world)
    };
    cluster.secrets.admit_rental(hash, &rental.name);
    launches.insert(rental.name.clone(), launch(cluster, &rental, &token, disk_gigabytes, paid_seconds));
    job.note(format!("renting {}, {}", rental.name, selection.reason));
    Ok(())
}
