//! Chooses the state that a job continues from, given the status of each halted member.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Committed, MemberId, MemberStatus, Pending, Slot, Stamp};

#[derive(Debug, PartialEq)]
pub(super) struct RecoveryPlan {
    pub state: Stamp,
    /// What is known of the steps that lead to `state`, in order.
    pub journal: Vec<Committed>,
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
    let best = statuses.values().filter_map(|status| status.state).max()?;
    let most_advanced = || statuses.values().filter(|status| status.state == Some(best));

    let mut journal = BTreeMap::new();
    journal.extend(most_advanced().flat_map(|status| &status.journal).map(|step| (step.step, step.clone())));
    let mut state = best;
    if let Some((stamp, committed)) =
        possibly_committed(most_advanced().flat_map(|status| &status.pending).collect())
    {
        state = stamp;
        journal.insert(stamp.step, committed);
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
    Some(RecoveryPlan { state, journal: journal.into_values().collect(), positions })
}

/// If every surviving member of the newest plan holds its total, the previous leader may have sent the commit
/// to a member that is now missing. Committing again keeps that step from having two results.
fn possibly_committed(mut pending: Vec<&Pending>) -> Option<(Stamp, Committed)> {
    let newest = pending.iter().map(|member| &member.plan).max_by_key(|plan| plan.stamp)?;
    pending.retain(|member| member.plan.stamp == newest.stamp);
    // The mean leaves out the slots of missing members, whose losses are unknown.
    let slots: usize = pending.iter().map(|member| member.plan.slots.len()).sum();
    let loss = pending.iter().map(|member| member.loss).sum::<f64>() / slots as f64;
    let committed =
        Committed { step: newest.stamp.step, loss, shares: newest.shares.clone(), busy_seconds: 0.0 };
    pending.iter().all(|member| member.holds_total).then_some((newest.stamp, committed))
}
