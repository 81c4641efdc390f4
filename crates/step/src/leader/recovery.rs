//! Chooses the state that a job continues from, given the status of each halted member.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Committed, MemberId, MemberStatus, Pending, Slot, Stamp};

#[derive(Debug, PartialEq)]
pub(super) struct RecoveryPlan {
    pub state: Stamp,
    /// What is known of the steps that lead to `state`, in order.
    pub journal: Vec<Committed>,
    /// The members that applied one of those steps before its commit, and that step.
    pub unconfirmed: Vec<(MemberId, Stamp)>,
    pub positions: BTreeMap<MemberId, Position>,
}

/// Where a member is, relative to the chosen state.
#[derive(Debug, PartialEq)]
pub(super) enum Position {
    /// The member has the state, and keeps these slots of the next step.
    UpToDate(Vec<Slot>),
    /// The member holds the total whose commit leads to the state.
    NeedsCommit,
    /// The member must be sent the state.
    NeedsState,
}

pub(super) fn resolve(statuses: &BTreeMap<MemberId, MemberStatus>) -> Option<RecoveryPlan> {
    let pending = || statuses.values().flat_map(|status| &status.pending);
    // A step that was applied before its commit is void if one of its members lacks the total, or if a leader has planned
    // it again since.
    let is_void = |applied: Stamp| {
        pending().any(|Pending { plan, holds_total, .. }| {
            plan.stamp == applied && !holds_total || plan.stamp > applied && plan.stamp.step <= applied.step
        })
    };
    let state_of =
        |status: &MemberStatus| status.state.filter(|&state| status.unconfirmed.is_none() || !is_void(state));
    let best = statuses.values().filter_map(state_of).max()?;
    let most_advanced = || statuses.iter().filter(|(_, status)| status.state == Some(best));
    let parts_in = |stamp: Stamp| {
        let parts = statuses.iter().flat_map(|(&member, status)| {
            status.pending.iter().chain(&status.unconfirmed).map(move |part| (member, part))
        });
        Vec::from_iter(parts.filter(|(_, part)| part.plan.stamp == stamp))
    };

    let mut journal = BTreeMap::from_iter(reconstruct(&parts_in(best)).map(|step| (step.step, step)));
    journal.extend(
        most_advanced().flat_map(|(_, status)| &status.journal).map(|step| (step.step, step.clone())),
    );
    let mut state = best;
    // If every surviving member of the newest plan holds its total, the previous leader may have sent the commit to a
    // member that is now missing. Committing again keeps that step from having two results.
    if let Some(next) =
        most_advanced().flat_map(|(_, status)| &status.pending).map(|part| part.plan.stamp).max()
        && parts_in(next).iter().all(|(_, part)| part.holds_total)
    {
        state = next;
        journal.extend(reconstruct(&parts_in(next)).map(|step| (step.step, step)));
    }

    let mut taken = BTreeSet::new();
    let mut position = |status: &MemberStatus| match &status.pending {
        Some(pending) if pending.holds_total && pending.plan.stamp == state => Position::NeedsCommit,
        _ if status.state != Some(state) => Position::NeedsState,
        Some(Pending { plan, .. }) if plan.slots.iter().all(|slot| !taken.contains(slot)) => {
            taken.extend(plan.slots.iter().copied());
            Position::UpToDate(plan.slots.clone())
        }
        _ => Position::UpToDate(Vec::new()),
    };
    let positions = statuses.iter().map(|(&member, status)| (member, position(status))).collect();
    let unconfirmed = most_advanced().filter(|(_, status)| status.unconfirmed.is_some());
    let unconfirmed = unconfirmed.map(|(&member, _)| (member, best)).collect();
    Some(RecoveryPlan { state, journal: journal.into_values().collect(), unconfirmed, positions })
}

/// The record of a step, from the members' parts in it.
fn reconstruct(parts: &[(MemberId, &Pending)]) -> Option<Committed> {
    let Pending { plan, loss, .. } = parts.iter().find(|(_, part)| part.holds_total)?.1;
    let summed = Vec::from_iter(parts.iter().map(|&(member, part)| (member, part.plan.slots.len() as u32)));
    let loss = loss / f64::from(plan.shares.iter().map(|&(_, slots)| slots).sum::<u32>());
    let shares = if summed.len() == plan.shares.len() { summed } else { plan.shares.clone() };
    Some(Committed { step: plan.stamp.step, loss, shares, ..Default::default() })
}
