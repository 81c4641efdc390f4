//! Where a job goes on from, given where each of its halted members stands.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Committed, MemberId, MemberStatus, Pending, Slot, Stamp};

#[derive(Debug, PartialEq)]
pub(super) struct Verdict {
    pub state: Stamp,
    /// What is known of the steps that lead to it, in order.
    pub journal: Vec<Committed>,
    pub places: BTreeMap<MemberId, Place>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Place {
    /// It has the state, and keeps these slots of the next step.
    There(Vec<Slot>),
    /// It holds the total that leads there.
    OneCommitShort,
    /// It must be sent the state.
    Astray,
}

pub(super) fn resolve(standings: &BTreeMap<MemberId, MemberStatus>) -> Option<Verdict> {
    let best = standings.values().filter_map(|member_status| member_status.state).max()?;
    let foremost = || standings.values().filter(|member_status| member_status.state == Some(best));

    let mut journal = BTreeMap::new();
    journal.extend(
        foremost().flat_map(|member_status| &member_status.journal).map(|step| (step.step, step.clone())),
    );
    let mut state = best;
    if let Some((stamp, committed)) = perhaps_committed(foremost().flat_map(|one| &one.pending).collect()) {
        state = stamp;
        journal.insert(stamp.step, committed);
    }

    let mut taken = BTreeSet::new();
    let mut place = |member_status: &MemberStatus| match &member_status.pending {
        Some(pending) if pending.holds_total && pending.plan.stamp == state => Place::OneCommitShort,
        _ if member_status.state != Some(state) => Place::Astray,
        Some(Pending { plan, .. }) if plan.slots.iter().all(|slot| !taken.contains(slot)) => {
            taken.extend(plan.slots.iter().copied());
            Place::There(plan.slots.clone())
        }
        _ => Place::There(Vec::new()),
    };
    let places = standings.iter().map(|(&member, member_status)| (member, place(member_status))).collect();
    Some(Verdict { state, journal: journal.into_values().collect(), places })
}

/// If everyone who is in the newest plan holds its total, the last leader may have committed it
/// to a member that is not here. Committing it again keeps that step from having two results.
fn perhaps_committed(mut pending: Vec<&Pending>) -> Option<(Stamp, Committed)> {
    let newest = pending.iter().map(|one| &one.plan).max_by_key(|plan| plan.stamp)?;
    pending.retain(|one| one.plan.stamp == newest.stamp);
    // The loss of a member that is not here is lost with it.
    let slots: usize = pending.iter().map(|one| one.plan.slots.len()).sum();
    let loss = pending.iter().map(|one| one.loss).sum::<f64>() / slots as f64;
    let committed =
        Committed { step: newest.stamp.step, loss, shares: newest.shares.clone(), busy_seconds: 0.0 };
    pending.iter().all(|one| one.holds_total).then_some((newest.stamp, committed))
}
