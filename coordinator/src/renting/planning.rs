//! Gathers the offers and the free devices for a job, and has the scheduler choose among them.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use coord_job::Manifest;
use coord_proto::v1::{JobState, RentChoice, RentPlan, RentRequest};
use coord_rent::{Account, MachineOffer, Provider, Search, reachable_addresses};
use tonic::Status;

use crate::access::Caller;
use crate::cluster::{Cluster, Uploaded};
use crate::jobs::Job;
use crate::rentals::describe_offer;
use crate::scheduler::renting::{Conditions, Selection, choose, disk_gigabytes};
use crate::scheduler::{self, Demand, History, Occupancy, Offer};
use crate::status::internal;
use crate::unix_time;

pub const NEEDS_MAX_COST: &str =
    "a job that rents needs a limit on its cost; set `max_cost` under [cluster], or add --max-cost N";
/// A job's first steps include its warm-up, so their time says little.
const MIN_TIMED_STEPS: u32 = 20;

pub(super) struct Plan {
    pub selection: Selection,
    /// The coordinator's addresses for each provider's machines.
    pub addresses: HashMap<Provider, Vec<String>>,
    pub disk_gigabytes: [u32; 2],
    /// Why a provider's offers are missing.
    pub warnings: Vec<String>,
}

/// The devices that are free, or that this job has.
fn available_devices(cluster: &Cluster, job: Option<&str>) -> Vec<Offer> {
    let is_available =
        |info: &Offer| info.occupancy == Occupancy::Free || Some(info.device.job.as_str()) == job;
    cluster.fleet.devices().into_iter().filter(is_available).collect()
}

async fn offers_of(
    cluster: &Cluster,
    account: &Account,
    search: Search,
) -> Result<(Vec<MachineOffer>, Vec<String>), String> {
    if let Some(refusal) = cluster.rentals.ledger().refusal(account.provider()) {
        return Err(refusal.into());
    }
    let advertised = cluster.addresses.borrow().clone();
    let addresses = if account.is_local() { advertised } else { reachable_addresses(&advertised).await? };
    Ok((cluster.rentals.offers(account, search).await.map_err(|error| error.to_string())?, addresses))
}

/// `job` is absent for one that has not been accepted yet.
async fn plan(
    cluster: &Cluster,
    manifest: &Manifest,
    demand: Demand,
    rent: RentRequest,
    job: Option<&Job>,
) -> Result<Plan> {
    let options = &cluster.rentals.options;
    let image_bytes = manifest
        .all_images()
        .flat_map(|image| image.blobs())
        .fold(0, |sum, blob| blob.size.saturating_add(sum));
    let disk_gigabytes = disk_gigabytes(&demand, image_bytes);
    let search = Search { disk_gigabytes: disk_gigabytes[0], max_price_per_hour: options.max_price_per_hour };
    let (mut offers, mut addresses, mut warnings) = (Vec::new(), HashMap::new(), Vec::new());
    for account in &options.accounts {
        match offers_of(cluster, account, search).await {
            Ok((own, reachable)) => {
                offers.extend(own.into_iter().filter(|offer| !(rent.no_spot && offer.bid.is_some())));
                addresses.insert(account.provider(), reachable);
            }
            Err(warning) => warnings.push(warning),
        }
    }
    warnings.dedup();
    let mut conditions = Conditions {
        deadline: rent.deadline_seconds,
        is_accepted: job.is_some(),
        seconds_per_step: None,
        start_seconds: options.start_seconds,
        uplink_bytes_per_second: options.uplink_bytes_per_second,
        image_bytes,
    };
    let (id, since) = job.map(|job| (job.id.as_str(), job.record.borrow().renting_since)).unzip();
    cluster.rentals.ledger().retain_promising(&mut offers, id.unwrap_or_default(), since.unwrap_or_default());
    // A new job may wait for other rentals to end.
    let (limit, used) =
        (options.max_price_per_hour, job.map_or(0.0, |_| cluster.rentals.ledger().price_per_hour()));
    let cheapest = offers.iter().map(|offer| offer.price_per_hour).reduce(f64::min);
    offers.retain(|offer| used + offer.price_per_hour <= limit);
    let too_dear = cheapest.filter(|_| offers.is_empty()).map(|price| match price <= limit {
        true => format!("other rentals use ${used:.2} of the coordinator's --rent-limit of {limit}"),
        false => format!("the cheapest machine costs ${price:.3} an hour with its disk; raise the coordinator's --rent-limit of {limit}"),
    });
    if let Some((status, since)) = job.map(Job::status).zip(since) {
        conditions.deadline =
            rent.deadline_seconds.map(|seconds| since + seconds - unix_time().as_secs_f64());
        let is_timed = status.state() == JobState::Running
            && status.step >= MIN_TIMED_STEPS
            && status.seconds_per_step > 0.0;
        conditions.seconds_per_step = is_timed.then_some(status.seconds_per_step);
    }
    let mut own = available_devices(cluster, id);
    own.retain(|info| info.rented_for.is_none());
    let mut selection =
        tokio::task::spawn_blocking(move || choose(&demand, &own, &offers, &conditions)).await?;
    if let Some(reason) = too_dear.filter(|_| selection.chosen.is_none()) {
        selection.reason = reason;
    } else if addresses.is_empty() && (job.is_none() || selection.chosen.is_none()) {
        (selection.chosen, selection.reason) = (None, std::mem::take(&mut warnings).join("; "));
    }
    Ok(Plan { selection, addresses, disk_gigabytes, warnings })
}

/// What `coord plan --rent` shows.
pub async fn preview(
    cluster: &Cluster,
    manifest: &Manifest,
    demand: &Demand,
    rent: RentRequest,
    caller: &Caller,
) -> Result<RentPlan, Status> {
    if rent.deadline_seconds.is_some_and(|seconds| !(seconds > 0.0 && seconds.is_finite())) {
        return Err(Status::invalid_argument("a deadline is a time above zero, such as 2h"));
    }
    let obstacle = cluster.rentals.obstacle(&caller.name, caller.role);
    if let Some(reason) = obstacle.clone().filter(|_| !cluster.rentals.is_on()) {
        return Ok(RentPlan { reason, refused: true, ..Default::default() });
    }
    let Plan { selection, warnings, .. } =
        plan(cluster, manifest, demand.clone(), rent, None).await.map_err(internal)?;
    let choices =
        selection.choices.into_iter().enumerate().map(|(position, (choice, left_out))| RentChoice {
            offer: choice.offer.as_ref().map(describe_offer),
            own_devices: choice.own_devices,
            start_seconds: choice.start_seconds,
            seconds_per_step: choice.seconds_per_step,
            total_seconds: choice.total_seconds,
            cost: choice.cost,
            left_out: left_out.unwrap_or_default(),
            chosen: selection.chosen == Some(position),
        });
    let refused = obstacle.is_some() || selection.chosen.is_none();
    Ok(RentPlan {
        choices: choices.collect(),
        reason: obstacle.unwrap_or(selection.reason),
        refused,
        warnings,
    })
}

/// Refuses a job that asks to rent, unless there is a choice for it now.
pub async fn check(
    cluster: &Cluster,
    manifest: &Manifest,
    demand: &Demand,
    rent: RentRequest,
    caller: &Caller,
) -> Result<(), Status> {
    if manifest.settings.cluster.max_cost.is_none() {
        return Err(Status::invalid_argument(NEEDS_MAX_COST));
    }
    match preview(cluster, manifest, demand, rent, caller).await? {
        RentPlan { refused: true, reason, .. } => Err(Status::invalid_argument(reason)),
        _ => Ok(()),
    }
}

async fn read(cluster: &Arc<Cluster>, job: &Job) -> Result<(Manifest, Demand)> {
    let (manifest, demand) = cluster.read_job(job.manifest()?, Uploaded::Configs).await?;
    let (status, has_started) = (job.status(), job.record.borrow().term > 0);
    let (steps_left, renting_job) = (status.steps.saturating_sub(status.step), Some(status.id));
    Ok((
        manifest,
        demand.with_history(History {
            steps_left,
            spent: status.cost,
            has_started,
            renting_job,
            ..Default::default()
        }),
    ))
}

pub(super) async fn plan_for_job(cluster: Arc<Cluster>, job: Arc<Job>) -> Result<Plan> {
    let (manifest, demand) = read(&cluster, &job).await?;
    plan(&cluster, &manifest, demand, job.status().rent.unwrap_or_default(), Some(&job)).await
}

pub(super) async fn can_run_on_own_devices(cluster: &Arc<Cluster>, job: &Job) -> Result<bool> {
    let ((_, demand), devices) = (read(cluster, job).await?, cluster.fleet.devices());
    Ok(tokio::task::spawn_blocking(move || scheduler::preview(&demand, &devices).obstacle.is_empty()).await?)
}

/// A running job takes a further device only if that helps its current ones. A rented machine behind a slow link may be
/// faster alone, so the job is made to save a checkpoint and start again.
pub(super) async fn move_job(cluster: Arc<Cluster>, job: Arc<Job>, rental: String) -> Result<()> {
    let ((_, demand), devices) = (read(&cluster, &job).await?, available_devices(&cluster, Some(&job.id)));
    let held =
        Vec::from_iter(devices.iter().filter(|info| info.device.job == job.id).map(|info| info.key.clone()));
    let plan = tokio::task::spawn_blocking(move || scheduler::preview(&demand, &devices)).await?;
    let would_use_it = plan.devices.iter().any(|device| device.agent == rental && device.left_out.is_empty());
    if would_use_it && held.iter().all(|device| device.agent != rental) {
        held.iter().for_each(|device| cluster.fleet.evict(device, &format!("the job moves to {rental}")));
    }
    Ok(())
}
