//! Assigns a step's slots, and decides when to plan a step ahead.

use std::collections::BTreeSet;

use super::open_step::{OpenStep, Part};
use super::{Action, Leader};
use crate::passes::passes;
use crate::shares::{steady, top_up};
use crate::{Sketch, Slot, Stamp, Step};

/// Longer steps are not planned ahead. The commit's round trip costs them little, and a pause or a member that must
/// leave would wait for a second step.
pub const MAX_SECONDS_AHEAD: f64 = 3.0;
/// Shares move only for a gain that exceeds the members' jitter, within these bounds.
const MIN_TOLERANCE: f64 = 0.01;
const MAX_TOLERANCE: f64 = 0.04;
/// Above this jitter, shares are divided into more passes than memory requires. A step loses about the jitter by waiting, so
/// those passes may cost half of it, within these bounds.
const MIN_JITTER: f64 = 0.015;
const PASS_OVERHEAD: (f64, f64) = (0.02, 0.05);
/// The time that a claim and its reply spend in agents and the coordinator. All members must have heard that no slots are
/// left before they finish their last pass, or every step would wait for that.
const RELAY_SECONDS: f64 = 0.005;

impl Leader {
    /// Assigns the slots that no member keeps, under the current epoch or a new one.
    pub(super) fn open_step(&mut self, step: Step) {
        let has_same_members = self.ring_epoch.is_some();
        let epoch = self.ring_epoch.unwrap_or_else(|| self.new_stamp().epoch);
        self.ring_epoch = Some(epoch);

        let kept: BTreeSet<_> = self.members.values().flat_map(|active| &active.kept).copied().collect();
        let free = Vec::from_iter((0..self.config.batch).map(Slot).filter(|slot| !kept.contains(slot)));
        let paces = Vec::from_iter(self.paces().map(|(_, pace)| pace));
        let held = self.members.values().map(|active| active.kept.len() as u32).collect();
        let mut shares = top_up(&paces, held, free.len() as u32, self.config.sharing);
        let jitter = self.members.values().map(|active| active.meter.jitter()).fold(0.0, f64::max);
        if has_same_members {
            let previous = self.members.values().map(|active| active.share).collect();
            shares = steady(&paces, previous, shares, jitter.clamp(MIN_TOLERANCE, MAX_TOLERANCE));
        }
        let overhead =
            if jitter > MIN_JITTER { (jitter / 2.0).clamp(PASS_OVERHEAD.0, PASS_OVERHEAD.1) } else { 0.0 };
        let min_seconds = 2.0 * self.round_trip_seconds + RELAY_SECONDS;
        let (mut free, is_divided) =
            (free.into_iter(), self.members.len() > 1 && !self.config.is_local && !self.overlaps_exchange);
        let parts = self.members.iter_mut().zip(shares).map(|((&id, active), share)| {
            active.share = share;
            let mut slots = std::mem::take(&mut active.kept);
            slots.extend(free.by_ref().take(share as usize - slots.len()));
            slots.sort_unstable();
            let pace = active.meter.pace();
            let passes = if is_divided { passes(pace, share, overhead, min_seconds) } else { Vec::new() };
            (id, Part::new(slots, pace, passes))
        });
        let parts = parts.collect();
        let needs_donor = self.followers.values().any(|follower| follower.transfer.is_none());
        let wants_sketch = self.members.len() > 1 && (needs_donor || Sketch::is_due(step));
        self.open.push_back(OpenStep::new(
            Stamp { term: self.config.term, epoch, step },
            parts,
            wants_sketch,
        ));
    }

    pub(super) fn plan(&mut self, step: Step) {
        self.open_step(step);
        let plans = self.open.back().into_iter().flat_map(OpenStep::plans);
        self.actions.extend(plans.map(|(id, plan)| Action::Send(id, plan)));
    }

    /// Restarts the open step's all-reduce in a new epoch. The members keep their sums.
    pub(super) fn begin_epoch(&mut self) {
        self.ring_epoch = None;
        if self.open.len() > 1 {
            // Some members may have applied the step already, and only they know.
            self.open.clear();
            self.halt();
        } else if let Some(open) = self.open.pop_front() {
            for (id, part) in open.parts {
                self.members.entry(id).and_modify(|active| active.kept = part.slots);
            }
            self.plan(open.stamp.step);
        }
    }

    /// Plans the step after the open one, unless something must happen between the two.
    pub(super) fn plan_ahead(&mut self) {
        let (Some(open), 1) = (self.open.front(), self.open.len()) else { return };
        let step = open.stamp.step;
        let is_steady = self.members.len() > 1
            && self.ring_epoch == Some(open.stamp.epoch)
            && self.followers.is_empty()
            && self.leaving.is_empty()
            && !self.is_stopping
            && !open.wants_sketch;
        let is_short = open.parts.values().all(|part| part.seconds() <= MAX_SECONDS_AHEAD);
        // If a member is lost with outputs that it has not delivered, the others must still have that step's weights.
        let is_near_outputs = (step.0 - 1..=step.next().0).any(|near| (self.config.has_outputs)(Step(near)));
        if is_steady && is_short && !is_near_outputs && !self.config.is_local && step < self.config.last {
            self.plan(step.next());
        }
    }
}
