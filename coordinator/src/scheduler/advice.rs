//! Explains the scheduler's decisions to the user, each with the change that would alter it.

use std::sync::Arc;

use bytesize::ByteSize;
use coord_job::settings::{SyncMode, Workers};
use coord_model::resources::{OptimizerSize, Workload};

use super::fit::{FitError, base_setup, check_fit, fit, precision};
use super::place::{PlacementError, estimate};
use super::{Assignment, Demand, Offer, Placement, PlanCache};
use crate::lock;

const MAX_SUGGESTED_BATCH: u32 = 256;

/// A line for job.toml, and its effect on the workload.
type Proposal = (&'static str, fn(&mut Workload));

/// Job-wide settings that save memory but change the results, the mildest first. They are proposed to the
/// user, never applied.
const PROPOSALS: [Proposal; 4] = [
    ("tiled_vae = true", |workload| workload.tiled_vae = true),
    ("frozen_weights = \"fp16\"", |workload| {
        workload.weight_bytes = workload.weight_bytes.map(|bytes| bytes.min(2))
    }),
    ("optimizer = \"adamw8bit\"", |workload| workload.optimizer = OptimizerSize::BytesPerParameter(2)),
    ("frozen_weights = \"int8\"", |workload| workload.weight_bytes = [1, 1]),
];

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
    #[error("it fits on no device: on {device}, the nearest, it needs {needed} and has {usable}. {}", remedy(proposal.as_deref()))]
    TooLittleMemory { device: String, needed: ByteSize, usable: ByteSize, proposal: Option<String> },
    #[error("no device may run it; as for {device}, {cause}")]
    NoEligibleDevice { device: String, cause: FitError },
}

fn remedy(proposal: Option<&str>) -> String {
    match proposal {
        Some(changes) => format!("It would fit with {changes} under [train]"),
        None => "No setting would make it fit; raise the agent's --memory, or add a larger device".into(),
    }
}

pub(super) fn explain(demand: &Demand, devices: &[&Offer], error: &PlacementError) -> Unschedulable {
    match *error {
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
        FitError::Memory { needed, usable } => needed - usable,
        _ => u64::MAX,
    };
    match errors.min_by_key(shortfall) {
        Some((info, FitError::Memory { needed, usable })) => Unschedulable::TooLittleMemory {
            device: info.name(),
            needed: ByteSize(needed),
            usable: ByteSize(usable),
            proposal: cached_proposal(demand, info),
        },
        Some((info, cause)) => Unschedulable::NoEligibleDevice { device: info.name(), cause },
        None => Unschedulable::NoAgents,
    }
}

fn cached_proposal(demand: &Demand, info: &Offer) -> Option<String> {
    let room = info.device.usable_bytes.saturating_sub(info.runtime_bytes());
    let question = (base_setup(demand, info, precision(demand, info).ok()?), room);
    let mut last = lock(&demand.plan_cache.last_proposal);
    last.take_if(|(asked, _)| *asked != question);
    last.get_or_insert_with(|| (question, proposal(demand, info))).1.clone()
}

/// The mildest changes that would fit, at the highest resolution where any would.
fn proposal(demand: &Demand, info: &Offer) -> Option<String> {
    let asked = demand.plan_cache.estimator.workload.size;
    let smaller = |eighths: u32| [asked.0, asked.1].map(|side| (side * eighths / 8 / 64 * 64).max(64)).into();
    let sizes = [asked, smaller(7), smaller(6), smaller(5), smaller(4)];
    // Counting up tries every set of milder changes before a harsher one.
    let mut attempts =
        sizes.into_iter().flat_map(|size| (0..1 << PROPOSALS.len()).map(move |set| (size, set)));
    attempts.find_map(|(size, set)| {
        let mut workload = Workload { size, ..demand.plan_cache.estimator.workload.clone() };
        // Samples are generated at the training resolution unless they have a size of their own.
        workload.generated_size =
            workload.generated_size.map(|generated| if generated == asked { size } else { generated });
        let mut changes = Vec::new();
        for ((setting, change), _) in PROPOSALS.iter().zip(0..).filter(|(_, bit)| set >> bit & 1 == 1) {
            change(&mut workload);
            changes.push((*setting).to_owned());
        }
        let estimator = &demand.plan_cache.estimator;
        if estimator.spec.flow_matching().is_some() {
            // `frozen_weights` does not round these text encoders.
            workload.weight_bytes[1] = estimator.workload.weight_bytes[1];
        }
        changes.extend((size != asked).then(|| format!("resolution = [{}, {}]", size.0, size.1)));
        let plan_cache = Arc::new(PlanCache::new(demand.plan_cache.estimator.spec.clone(), workload));
        let changed = Demand { plan_cache, ..demand.clone() };
        check_fit(&changed, info).is_ok().then(|| changes.join(" and "))
    })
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
