//! A step that has been planned and not yet committed, and the claims on its slots.

use std::collections::BTreeMap;

use crate::{MemberId, Pace, Plan, Slot, Stamp, StepReady, ToMember};

/// A member that has fallen behind is assumed to be this many times slower than its pace.
const ASSUMED_SLOWDOWN: f64 = 1.5;

pub(super) struct OpenStep {
    pub stamp: Stamp,
    pub parts: BTreeMap<MemberId, Part>,
    pub wants_sketch: bool,
    allows_claims: bool,
}

/// One member's part in an open step.
pub(super) struct Part {
    pub slots: Vec<Slot>,
    pub ready: Option<StepReady>,
    pace: Pace,
    passes: Vec<u32>,
    may_yield: bool,
    /// The member for which this one has been asked to yield its last pass.
    asked_for: Option<MemberId>,
    is_claiming: bool,
    /// Whether the member still waits for [`ToMember::NoneLeft`].
    may_claim: bool,
}

impl Part {
    pub fn new(slots: Vec<Slot>, pace: Pace, passes: Vec<u32>) -> Self {
        let may_yield = passes.len() > 1;
        Self {
            slots,
            ready: None,
            pace,
            passes,
            may_yield,
            asked_for: None,
            is_claiming: false,
            may_claim: true,
        }
    }

    pub fn seconds(&self) -> f64 {
        self.pace.seconds(self.slots.len() as u32)
    }

    pub fn sorted_slots(&self) -> Vec<Slot> {
        let mut slots = self.slots.clone();
        slots.sort_unstable();
        slots
    }

    fn last_pass(&self) -> &[Slot] {
        &self.slots[self.slots.len() - self.passes.last().map_or(0, |&size| size as usize)..]
    }

    /// How many slots this member must still have to begin for a device of pace `other` to finish the last pass sooner.
    fn min_unbegun(&self, other: Pace) -> Option<u32> {
        let last = self.last_pass().len() as u32;
        (last..=self.slots.len() as u32)
            .find(|&left| ASSUMED_SLOWDOWN * self.pace.seconds(left) >= other.seconds(last))
    }
}

impl OpenStep {
    pub fn new(stamp: Stamp, parts: BTreeMap<MemberId, Part>, wants_sketch: bool) -> Self {
        Self { stamp, allows_claims: parts.values().any(|part| part.may_yield), parts, wants_sketch }
    }

    pub fn plans(&self) -> impl Iterator<Item = (MemberId, ToMember)> {
        let shares = Vec::from_iter(self.parts.iter().map(|(&id, part)| (id, part.slots.len() as u32)));
        self.parts.iter().map(move |(&id, part)| {
            let (stamp, wants_sketch, slots) = (self.stamp, self.wants_sketch, part.slots.clone());
            let passes = self.allows_claims.then(|| part.passes.clone());
            (id, ToMember::Plan(Plan { stamp, shares: shares.clone(), slots, passes, wants_sketch }))
        })
    }

    pub fn is_ready(&self) -> bool {
        self.parts.values().all(|part| part.ready.is_some())
    }

    pub fn on_claim(&mut self, from: MemberId) {
        self.on_keeping(from);
        self.parts.entry(from).and_modify(|part| part.is_claiming = true);
    }

    pub fn on_keeping(&mut self, from: MemberId) {
        self.parts.entry(from).and_modify(|part| (part.may_yield, part.asked_for) = (false, None));
    }

    /// Moves the slots to the member that claimed them, and returns its grant.
    pub fn on_yielded(
        &mut self,
        from: MemberId,
        slots: Vec<Slot>,
        has_more: bool,
    ) -> Option<(MemberId, ToMember)> {
        let part = self.parts.get_mut(&from).filter(|part| part.last_pass() == slots)?;
        let to = part.asked_for.take()?;
        part.slots.truncate(part.slots.len() - slots.len());
        part.passes.pop();
        part.may_yield = has_more;
        let claimant = self.parts.get_mut(&to)?;
        claimant.slots.extend(&slots);
        claimant.is_claiming = false;
        Some((to, ToMember::Grant(self.stamp, slots)))
    }

    /// Asks for a pass for each open claim, and tells each member for which no other can have slots.
    pub fn serve_claims(&mut self) -> Vec<(MemberId, ToMember)> {
        let (stamp, mut messages) = (self.stamp, Vec::new());
        let waiting = self.parts.iter().filter(|(_, part)| self.allows_claims && part.may_claim);
        for (id, pace, is_claiming) in
            Vec::from_iter(waiting.map(|(&id, part)| (id, part.pace, part.is_claiming)))
        {
            let others = self.parts.iter_mut().filter(|(other, part)| **other != id && part.may_yield);
            let others = Vec::from_iter(others);
            if others.is_empty() {
                self.parts.entry(id).and_modify(|part| part.may_claim = false);
                messages.push((id, ToMember::NoneLeft(stamp)));
            } else if is_claiming && others.iter().all(|(_, part)| part.asked_for != Some(id)) {
                let free = others.into_iter().filter(|(_, part)| part.asked_for.is_none());
                let useful = free.filter_map(|(&other, part)| Some((other, part.min_unbegun(pace)?, part)));
                if let Some((other, min_unbegun, part)) =
                    useful.max_by(|a, b| a.2.seconds().total_cmp(&b.2.seconds()))
                {
                    part.asked_for = Some(id);
                    messages.push((
                        other,
                        ToMember::Yield { stamp, slots: part.last_pass().into(), min_unbegun },
                    ));
                }
            }
        }
        messages
    }
}
