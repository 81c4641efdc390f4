//! Explains the scheduler's decisions to the user, each with the change that would alter it.

use bytesize::ByteSize;
use coord_job::settings::{SyncMode, Workers};

use super::fit::{FitError, Shortfall, check_fit, fit};
use super::host_memory::{Shortage, shortage};
use super::place::{PlacementError, estimate};
use super::proposal::cached_proposal;
use super::{Assignment, Demand, Offer, Placement};

const MAX_SUGGESTED_BATCH: u32 = 256;

/// Why a job cannot run until the fleet or the job changes.
#[derive(Debug, thiserror::Error)]
pub enum Unschedulable {
    #[error("no agent is connected that takes work; start one with `coord agent`")]
    NoAgents,
    #[error(
        "it would cost at least {least:.2}; raise `max_cost`. For a submitted job, run `coord resume JOB --max-cost N`"
    )]
    TooExpensive { least: f64 },
    #[error(
        "it asks for {wanted} workers, and {eligible} of the devices can run it; add some, or lower `workers`"
    )]
    TooFewDevices { eligible: usize, wanted: usize },
    #[error("it fits on no device: on {device}, the nearest, {shortfall}. {proposal}")]
    TooLittleMemory { device: String, shortfall: Shortfall, proposal: String },
    #[error(
        "its workers on {agent} need {needed} of host memory, and it has {usable}; lower `workers`, or close other programs there"
    )]
    TooManyForHost { agent: String, needed: ByteSize, usable: ByteSize },
    #[error("no device may run it; as for {device}, {cause}")]
    NoEligibleDevice { device: String, cause: FitError },
}

pub(super) fn explain(demand: &Demand, devices: &[&Offer], error: &PlacementError) -> Unschedulable {
    match *error {
        PlacementError::HostMemory(Shortage { ref agent, needed, usable }) => Unschedulable::TooManyForHost {
            agent: agent.clone(),
            needed: ByteSize(needed),
            usable: ByteSize(usable),
        },
        PlacementError::TooExpensive { least } => Unschedulable::TooExpensive { least },
        PlacementError::TooFewDevices { eligible: 0, .. } => fits_nowhere(demand, devices),
        PlacementError::TooFewDevices { eligible, wanted } => {
            Unschedulable::TooFewDevices { eligible, wanted }
        }
    }
}

fn fits_nowhere(demand: &Demand, devices: &[&Offer]) -> Unschedulable {
    let errors = devices.iter().filter_map(|info| Some((info, check_fit(demand, info).err()?)));
    let shortfall = |(_, error): &(_, FitError)| match error {
        FitError::Memory(shortfall) => shortfall.needed - shortfall.usable,
        _ => u64::MAX,
    };
    match errors.min_by_key(shortfall) {
        Some((info, FitError::Memory(shortfall))) => Unschedulable::TooLittleMemory {
            device: info.name(),
            shortfall,
            proposal: cached_proposal(demand, info).unwrap_or_default(),
        },
        Some((info, cause)) => Unschedulable::NoEligibleDevice { device: info.name(), cause },
        None => Unschedulable::NoAgents,
    }
}

/// Why a device was not chosen.
pub(super) fn why_left_out(demand: &Demand, placement: &Placement, info: &Offer) -> String {
    let extra = match fit(demand, info) {
        Ok(fit) => Assignment::new(info, fit),
        Err(error) => return error.to_string(),
    };
    if let Workers::Exactly(count) = demand.cluster.workers {
        return format!("the job asks for {} workers, and others are faster", count.get());
    }
    if demand.cluster.sync == SyncMode::Local && placement.assignments.len() >= demand.max_workers() {
        return "under sync = \"local\" further workers learn less from each step; set `workers` to use them anyway".into();
    }
    let without: Vec<_> = placement.assignments.iter().collect();
    let with = [&without[..], &[&extra]].concat();
    if let Some(Shortage { agent, needed, usable }) = shortage(&with) {
        return format!(
            "with it the workers on {agent} would need {} of host memory, of {}",
            ByteSize(needed),
            ByteSize(usable)
        );
    }
    let now = estimate(demand, &with);
    if now.total_seconds < placement.estimate.total_seconds {
        return format!(
            "with it the job would cost {:.2}, more than its `max_cost`",
            demand.history.spent + now.cost
        );
    }
    let cause = if now.seconds_per_step < placement.estimate.seconds_per_step {
        "sending it the model would take longer than it saves".to_owned()
    } else if now.shares.contains(&0) {
        format!("a batch of {} leaves no work for it", demand.batch)
    } else {
        format!("exchanging gradients would take {:.2} s a step, more than it saves", now.sync_seconds)
    };
    let helps = |&batch: &u32| {
        // A larger batch also allows larger micro-batches.
        let demand = Demand { batch, ..demand.clone() };
        let refit = |assignment: &&Assignment| {
            Some(Assignment::new(&assignment.device, fit(&demand, &assignment.device).ok()?))
        };
        let assignments: Vec<_> = with.iter().filter_map(refit).collect();
        let team: Vec<_> = assignments.iter().collect();
        estimate(&demand, &team).total_seconds < estimate(&demand, &team[..without.len()]).total_seconds
    };
    let mut batches = (demand.batch + 1..=MAX_SUGGESTED_BATCH).filter(|batch| *batch < 32 || batch % 16 == 0);
    match batches.find(helps) {
        Some(batch) => format!("{cause}; it would help from batch = {batch}"),
        None => format!("{cause}; no batch up to {MAX_SUGGESTED_BATCH} would change that"),
    }
}
