//! Within one priority, users share the devices evenly, however many jobs each has queued.

use std::collections::HashMap;

use super::fit::check_fit;
use super::{Demand, Occupancy, Offer};

/// How many of the shared devices each user's jobs have. Rented ones are not shared.
pub(super) fn devices_by_owner<'a>(devices: impl IntoIterator<Item = &'a Offer>) -> HashMap<&'a str, usize> {
    let mut held = HashMap::new();
    let is_held = |info: &&Offer| matches!(info.occupancy, Occupancy::Held(_)) && info.rented_for.is_none();
    for info in devices.into_iter().filter(is_held) {
        *held.entry(info.owner.as_str()).or_default() += 1;
    }
    held
}

/// For each queued job, how many devices its owner would hold when the job's turn comes.
pub(super) fn turns<'a>(
    queue: impl Iterator<Item = &'a Demand>,
    mut held: HashMap<&'a str, usize>,
) -> Vec<usize> {
    let turn = |demand: &'a Demand| {
        let count = held.entry(&demand.history.owner).or_default();
        std::mem::replace(count, *count + demand.min_workers())
    };
    queue.map(turn).collect()
}

/// A device that a waiting job may preempt. Its user must hold at least two more than `turn` (from
/// [`turns`]), so that the device never passes back and forth.
pub(super) fn over_fair_share<'a>(demand: &Demand, turn: usize, busy: &[&'a Offer]) -> Option<&'a Offer> {
    let held = devices_by_owner(busy.iter().copied());
    let is_peer = |info: &&Offer| {
        info.occupancy == Occupancy::Held(demand.cluster.priority) && info.owner != demand.history.owner
    };
    let surplus = |info: &&Offer| held.get(info.owner.as_str()).copied().unwrap_or(0);
    let candidates = busy
        .iter()
        .copied()
        .filter(is_peer)
        .filter(|info| surplus(info) >= turn + 2 && check_fit(demand, info).is_ok());
    candidates.max_by_key(surplus).filter(|_| demand.min_workers() == 1)
}
