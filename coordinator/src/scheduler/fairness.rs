//! Within one priority, users share the devices evenly, however many jobs each has queued.

use std::collections::HashMap;

use super::fit::suits;
use super::{Demand, Offer, Tenancy};

/// How many devices each user's jobs have.
pub(super) fn holdings<'a>(offers: impl IntoIterator<Item = &'a Offer>) -> HashMap<&'a str, usize> {
    let mut held = HashMap::new();
    for offer in offers.into_iter().filter(|offer| matches!(offer.tenancy, Tenancy::Held(_))) {
        *held.entry(offer.holder.as_str()).or_default() += 1;
    }
    held
}

/// For each of the jobs, how many devices its user would have before its turn.
pub(super) fn turns<'a>(
    queue: impl Iterator<Item = &'a Demand>,
    mut held: HashMap<&'a str, usize>,
) -> Vec<usize> {
    let turn = |demand: &'a Demand| {
        let count = held.entry(&demand.history.owner).or_default();
        std::mem::replace(count, *count + demand.least_workers())
    };
    queue.map(turn).collect()
}

/// A device that a waiting job may take from a user who has two more than its own will, so that
/// it never goes back and forth. `turn` is from [`turns`].
pub(super) fn overdrawn<'a>(demand: &Demand, turn: usize, busy: &[&'a Offer]) -> Option<&'a Offer> {
    let held = holdings(busy.iter().copied());
    let is_peer = |offer: &&Offer| {
        offer.tenancy == Tenancy::Held(demand.cluster.priority) && offer.holder != demand.history.owner
    };
    let surplus = |offer: &&Offer| held.get(offer.holder.as_str()).copied().unwrap_or(0);
    let candidates = busy
        .iter()
        .copied()
        .filter(is_peer)
        .filter(|offer| surplus(offer) >= turn + 2 && suits(demand, offer).is_ok());
    candidates.max_by_key(surplus).filter(|_| demand.least_workers() == 1)
}
