//! The scheduler's reasons in words, each with what would change its mind.

use std::sync::Arc;

use bytesize::ByteSize;
use coord_job::settings::{SyncMode, Workers};
use coord_model::resources::{OptimizerSize, Workload};

use super::fit::{Misfit, basis, fit, precision, suits};
use super::place::{Obstacle, estimate};
use super::{Demand, Offer, Placement, Reckoning, Seat};
use crate::lock;

const LARGEST_BATCH_SUGGESTED: u32 = 256;

/// A line for job.toml, and what it does to the job's needs.
type Proposal = (&'static str, fn(&mut Workload));

/// Job-wide settings that save memory but change the numbers, the mildest first. They are only
/// ever proposed.
const PROPOSALS: [Proposal; 4] = [
    ("tiled_vae = true", |workload| workload.tiled_vae = true),
    ("frozen_weights = \"fp16\"", |workload| {
        workload.weight_bytes = workload.weight_bytes.map(|bytes| bytes.min(2))
    }),
    ("optimizer = \"adamw8bit\"", |workload| workload.optimizer = OptimizerSize::BytesEach(2)),
    ("frozen_weights = \"int8\"", |workload| workload.weight_bytes = [1, 1]),
];

pub(super) fn explain(demand: &Demand, offers: &[&Offer], obstacle: &Obstacle) -> String {
    match *obstacle {
        _ if offers.is_empty() => {
            "no agent is connected that takes work; start one with `coord agent`".into()
        }
        Obstacle::TooDear { least } => format!("it would cost {least:.2} at the least; raise `max_cost`"),
        Obstacle::TooFew { able: 0, .. } => fits_nowhere(demand, offers),
        Obstacle::TooFew { able, wanted } => {
            format!(
                "it asks for {wanted} workers, and {able} of the devices can run it; add some, or \
                 lower `workers`"
            )
        }
    }
}

fn fits_nowhere(demand: &Demand, offers: &[&Offer]) -> String {
    let misfits = offers.iter().filter_map(|offer| Some((offer, suits(demand, offer).err()?)));
    let shortfall = |(_, misfit): &(_, Misfit)| match misfit {
        Misfit::Memory { needed, usable } => needed - usable,
        _ => u64::MAX,
    };
    match misfits.min_by_key(shortfall) {
        Some((offer, Misfit::Memory { needed, usable })) => format!(
            "it fits on no device: on {}, the nearest, it needs {} and has {}. {}",
            offer.name(),
            ByteSize(needed),
            ByteSize(usable),
            match remembered_proposal(demand, offer) {
                Some(changes) => format!("It would fit with {changes} under [train]"),
                None => "No setting would make it fit; lend more memory, or add a larger device".into(),
            }
        ),
        Some((offer, misfit)) => format!("no device may run it; as for {}, {misfit}", offer.name()),
        None => String::new(),
    }
}

fn remembered_proposal(demand: &Demand, offer: &Offer) -> Option<String> {
    let room = offer.device.usable_bytes.saturating_sub(offer.runtime_bytes());
    let question = (basis(demand, offer, precision(demand, offer).ok()?), room);
    let mut last = lock(&demand.reckoning.last_proposal);
    last.take_if(|(asked, _)| *asked != question);
    last.get_or_insert_with(|| (question, proposal(demand, offer))).1.clone()
}

/// The mildest changes that would fit, at the highest resolution where any would.
fn proposal(demand: &Demand, offer: &Offer) -> Option<String> {
    let asked = demand.reckoning.needs.workload.size;
    let smaller = |eighths: u32| [asked.0, asked.1].map(|side| (side * eighths / 8 / 64 * 64).max(64)).into();
    let sizes = [asked, smaller(7), smaller(6), smaller(5), smaller(4)];
    // Counting up tries every set of milder changes before a harsher one.
    let mut attempts =
        sizes.into_iter().flat_map(|size| (0..1 << PROPOSALS.len()).map(move |set| (size, set)));
    attempts.find_map(|(size, set)| {
        let mut workload = Workload { size, ..demand.reckoning.needs.workload.clone() };
        // Samples are drawn at the resolution, unless they say otherwise.
        workload.draws = workload.draws.map(|drawn| if drawn == asked { size } else { drawn });
        let mut changes = Vec::new();
        for ((setting, change), _) in PROPOSALS.iter().zip(0..).filter(|(_, bit)| set >> bit & 1 == 1) {
            change(&mut workload);
            changes.push((*setting).to_owned());
        }
        changes.extend((size != asked).then(|| format!("resolution = [{}, {}]", size.0, size.1)));
        let changed = Demand { reckoning: Arc::new(Reckoning::new(workload)), ..demand.clone() };
        suits(&changed, offer).is_ok().then(|| changes.join(" and "))
    })
}

/// Why a device was not chosen.
pub(super) fn why_left_out(demand: &Demand, placement: &Placement, offer: &Offer) -> String {
    let outsider = match fit(demand, offer) {
        Ok(fit) => Seat::new(offer, fit),
        Err(misfit) => return misfit.to_string(),
    };
    if let Workers::Exactly(count) = demand.cluster.workers {
        return format!("the job asks for {} workers, and others are faster", count.get());
    }
    if demand.cluster.sync == SyncMode::Local && placement.seats.len() >= demand.most_workers() {
        return "under sync = \"local\" further workers learn less from each step; set `workers` to use them anyway".into();
    }
    let without: Vec<_> = placement.seats.iter().collect();
    let with = [&without[..], &[&outsider]].concat();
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
        let refit = |seat: &&Seat| Some(Seat::new(&seat.offer, fit(&demand, &seat.offer).ok()?));
        let seats: Vec<_> = with.iter().filter_map(refit).collect();
        let team: Vec<_> = seats.iter().collect();
        estimate(&demand, &team).total_seconds < estimate(&demand, &team[..without.len()]).total_seconds
    };
    let mut batches =
        (demand.batch + 1..=LARGEST_BATCH_SUGGESTED).filter(|batch| *batch < 32 || batch % 16 == 0);
    match batches.find(helps) {
        Some(batch) => format!("{cause}; it would help from batch = {batch}"),
        None => format!("{cause}; no batch up to {LARGEST_BATCH_SUGGESTED} would change that"),
    }
}
