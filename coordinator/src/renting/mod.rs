//! Rents machines for the jobs that ask for one. This file is the loop around [`coord_rent::Ledger`]: it describes the cluster
//! to the ledger, and carries out its actions.

mod calls;
mod choosing;
mod planning;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use calls::Launches;
pub use choosing::CHOOSING;
use choosing::Chooser;
use coord_platform::StayAwake;
use coord_proto::v1::JobState;
use coord_rent::{Account, Action, Activity, JobView, MAX_UNATTENDED_SECONDS, Rental, World};
pub use planning::{NEEDS_MAX_COST, check, preview};

use crate::access::Role;
use crate::cluster::Cluster;
use crate::jobs::Job;
use crate::store::{Batch, key};
use crate::unix_time;

const TICK: Duration = Duration::from_millis(500);
/// Deletions must go on while the store is slow or down.
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

/// Tells whoever stops the coordinator that machines are still rented.
struct WarnOnDrop(Arc<Cluster>);

impl Drop for WarnOnDrop {
    fn drop(&mut self) {
        for Rental { name, .. } in self.0.rentals.ledger().open_rentals() {
            let limit = coord_proto::duration(MAX_UNATTENDED_SECONDS);
            tracing::warn!(
                "{name} is still rented. Unless a coordinator takes over within {limit}, its agent tries to delete it"
            );
        }
    }
}

pub async fn run(cluster: Arc<Cluster>) -> Infallible {
    if cluster.rentals.options.accounts.is_empty() && cluster.rentals.ledger().open_rentals().next().is_none()
    {
        charge(&cluster, &renting_jobs(&cluster), unix_time().as_secs_f64());
        return std::future::pending().await;
    }
    announce(&cluster);
    let _warning = WarnOnDrop(cluster.clone());
    let (mut chooser, mut launches) = (Chooser::new(unix_time().as_secs_f64()), Launches::default());
    let mut awake = None;
    loop {
        let is_renting = cluster.rentals.ledger().open_rentals().next().is_some();
        awake = is_renting.then(|| awake.unwrap_or_else(|| StayAwake::begin("coord has rented a machine")));
        let jobs = renting_jobs(&cluster);
        let world = world(&cluster, &jobs);
        chooser.poll(&cluster, &jobs, &world, &mut launches);
        let actions = cluster.rentals.ledger().tick(&world);
        actions.into_iter().for_each(|action| perform(&cluster, action, &mut launches));
        charge(&cluster, &jobs, world.now);
        save(&cluster).await.into_iter().for_each(|action| perform(&cluster, action, &mut launches));
        // What is left belongs to rentals that could not be stored.
        launches.clear();
        tokio::time::sleep(TICK).await;
    }
}

fn announce(cluster: &Cluster) {
    let rentals = &cluster.rentals;
    for account in &rentals.options.accounts {
        let (provider, limit) = (account.provider().title(), rentals.options.max_price_per_hour);
        tracing::info!("renting from {provider}, within a limit of ${limit:.2} an hour for all rentals");
    }
    for rental in
        rentals.ledger().open_rentals().filter(|rental| rentals.account(rental.offer.provider()).is_none())
    {
        let key = rental.offer.provider().key_variable();
        tracing::warn!(
            "{} is still rented, and cannot be deleted from here; start with --rent-limit 0 and {key}",
            rental.name
        );
    }
}

fn renting_jobs(cluster: &Cluster) -> Vec<Arc<Job>> {
    cluster.jobs.all().into_iter().filter(|job| job.record.borrow().job.rent.is_some()).collect()
}

fn world(cluster: &Cluster, jobs: &[Arc<Job>]) -> World {
    let (options, tokens) = (&cluster.rentals.options, cluster.secrets.list());
    let mut own_prices = HashMap::<_, f64>::new();
    let own_agents = cluster.fleet.agents().into_iter().filter(|agent| agent.rented_for.is_empty());
    for device in own_agents.flat_map(|agent| agent.devices) {
        *own_prices.entry(device.job).or_default() += device.price_per_hour;
    }
    let view = |job: &Arc<Job>| {
        let record = job.record.borrow();
        let activity = match record.job.state() {
            JobState::Queued => Activity::Queued,
            JobState::Preparing | JobState::Running => Activity::Working,
            JobState::Paused => Activity::Paused,
            _ => Activity::Ended,
        };
        // An owner whose tokens are all revoked spends no more.
        let mut roles = tokens
            .iter()
            .filter(|token| token.name == record.job.owner)
            .filter_map(|token| Role::from_name(&token.role));
        let view = JobView {
            activity,
            may_spend: roles.any(|role| cluster.rentals.may_spend(&record.job.owner, role)),
            since: record.renting_since,
            max_cost: record.rent_budget,
            own_cost: record.job.cost - record.job.rent_cost,
            own_price_per_hour: own_prices.get(&job.id).copied().unwrap_or(0.0),
        };
        (job.id.clone(), view)
    };
    World {
        now: unix_time().as_secs_f64(),
        providers: options.accounts.iter().map(Account::provider).collect(),
        max_price_per_hour: options.max_price_per_hour,
        start_seconds: options.start_seconds,
        jobs: jobs.iter().map(view).collect(),
        agents: cluster.fleet.rented_agents(),
    }
}

/// A job's `rent_cost` is computed from its rentals, and never added up, so a crash can neither lose nor double a part of it.
fn charge(cluster: &Cluster, jobs: &[Arc<Job>], now: f64) {
    let mut costs = HashMap::<_, f64>::new();
    for rental in cluster.rentals.ledger().rentals() {
        *costs.entry(rental.job.clone()).or_default() += rental.cost(now);
    }
    for job in jobs {
        let cost = costs.get(&job.id).copied().unwrap_or(0.0);
        if job.record.borrow().job.rent_cost != cost {
            job.update(|job| (job.cost, job.rent_cost) = ((job.cost - job.rent_cost).max(0.0) + cost, cost));
        }
    }
}

/// Returns the actions that the write has released.
async fn save(cluster: &Cluster) -> Vec<Action> {
    let Some(save) = cluster.rentals.ledger().take_unsaved() else { return Vec::new() };
    let batch = save.records.iter().fold(Batch::default(), |batch, (name, rental)| match rental {
        Some(rental) => batch.put(key::rental(name), rental),
        None => batch.delete(key::rental(name)),
    });
    if let Ok(Ok(())) = tokio::time::timeout(WRITE_TIMEOUT, cluster.store.write(batch)).await {
        return save.actions;
    }
    cluster.rentals.ledger().save_failed(save);
    Vec::new()
}

fn perform(cluster: &Arc<Cluster>, action: Action, launches: &mut Launches) {
    let find = |id: &str| cluster.jobs.find(id, "").filter(|job| job.id == id);
    match action {
        Action::List(provider) => drop(tokio::spawn(calls::list(cluster.clone(), provider))),
        Action::Create(name) => drop(
            launches.remove(&name).map(|launch| tokio::spawn(calls::create(cluster.clone(), name, launch))),
        ),
        Action::Delete { provider, machine } => {
            drop(tokio::spawn(calls::delete(cluster.clone(), provider, machine)))
        }
        Action::Renew { name, seconds } => cluster.fleet.renew(&name, seconds),
        Action::Drain(name) => cluster.fleet.drain(&name, true),
        Action::Revoke(hash) => {
            hash.parse().into_iter().for_each(|hash| cluster.secrets.revoke_rental(&hash))
        }
        Action::Move { job, name } => {
            drop(find(&job).map(|job| tokio::spawn(planning::move_job(cluster.clone(), job, name))))
        }
        Action::Pause(job) => find(&job).into_iter().for_each(|job| {
            let (limit, id) = (job.record.borrow().rent_budget, &job.id);
            job.request_pause(format!(
                "it has nearly used up its `max_cost` of {limit}; `coord resume {id} --max-cost N` raises it"
            ));
        }),
        Action::Log { job, text, is_warning } => match find(&job).filter(|job| !job.state().has_ended()) {
            Some(job) if is_warning => job.warn(text),
            Some(job) => job.note(text),
            // An ended job's log has had its last line.
            None => tracing::info!(job, "{text}"),
        },
    }
}
