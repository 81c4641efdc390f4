//! A member's plan for one step, as claims have changed it.

use std::collections::BTreeSet;

use crate::{Plan, Slot, ToLeader};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Claiming {
    /// The member must claim when it has summed its slots.
    Due,
    Asked,
    /// It gets no more slots.
    Over,
}

#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub plan: Plan,
    pub claiming: Claiming,
    /// Once this is false it stays so, since the leader then no longer waits for a reply.
    pub may_yield: bool,
}

impl Assignment {
    pub fn new(plan: Plan) -> Self {
        let claiming = if plan.passes.is_some() { Claiming::Due } else { Claiming::Over };
        Self { claiming, may_yield: plan.passes.as_ref().is_some_and(|sizes| sizes.len() > 1), plan }
    }

    fn passes(&self) -> Vec<&[Slot]> {
        let mut rest = &self.plan.slots[..];
        let sizes = self.plan.passes.iter().flatten();
        let mut passes = Vec::from_iter(sizes.map_while(|&size| rest.split_off(..size as usize)));
        passes.extend(Some(rest).filter(|rest| !rest.is_empty()));
        passes
    }

    /// How many of `slots`, from the first, belong to one pass.
    pub fn in_one_pass(&self, slots: &[Slot]) -> usize {
        let pass =
            self.passes().into_iter().find(|pass| slots.first().is_some_and(|first| pass.contains(first)));
        slots.iter().take_while(|slot| pass.is_some_and(|pass| pass.contains(slot))).count()
    }

    fn yieldable(&self, begun: &BTreeSet<Slot>) -> Option<&[Slot]> {
        self.passes()
            .into_iter()
            .skip(1)
            .next_back()
            .filter(|last| last.iter().all(|slot| !begun.contains(slot)))
    }

    /// The message to send if the member has just begun the last pass that it could have yielded.
    pub fn note_begun(&mut self, begun: &BTreeSet<Slot>) -> Option<ToLeader> {
        if self.yieldable(begun).is_some() { None } else { self.keep() }
    }

    fn keep(&mut self) -> Option<ToLeader> {
        std::mem::take(&mut self.may_yield).then_some(ToLeader::Keeping(self.plan.stamp))
    }

    pub fn yield_slots(
        &mut self,
        slots: Vec<Slot>,
        min_unbegun: u32,
        begun: &BTreeSet<Slot>,
    ) -> Option<ToLeader> {
        // A request for slots that the member no longer has is a duplicate.
        if !self.may_yield || !self.plan.slots.ends_with(&slots) {
            return None;
        }
        let unbegun = self.plan.slots.iter().filter(|slot| !begun.contains(slot)).count();
        if self.yieldable(begun) != Some(&slots) || unbegun < min_unbegun as usize {
            return self.keep();
        }
        self.plan.slots.truncate(self.plan.slots.len() - slots.len());
        self.plan.passes.as_mut().and_then(Vec::pop);
        self.may_yield = self.yieldable(begun).is_some();
        Some(ToLeader::Yielded { stamp: self.plan.stamp, slots, has_more: self.may_yield })
    }

    pub fn grant(&mut self, slots: Vec<Slot>) {
        if self.claiming != Claiming::Over && slots.iter().all(|slot| !self.plan.slots.contains(slot)) {
            self.plan.passes.get_or_insert_default().push(slots.len() as u32);
            self.plan.slots.extend(slots);
            self.claiming = Claiming::Due;
        }
    }
}
