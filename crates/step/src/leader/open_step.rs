//! A step that has been planned and not yet committed.

use std::collections::BTreeMap;

use crate::{MemberId, Plan, Slot, Stamp, StepReady};

pub(super) struct OpenStep {
    pub stamp: Stamp,
    pub parts: BTreeMap<MemberId, Part>,
    pub wants_sketch: bool,
}

/// One member's part in an open step.
pub(super) struct Part {
    pub slots: Vec<Slot>,
    pub ready: Option<StepReady>,
}

impl OpenStep {
    pub fn plans(&self) -> impl Iterator<Item = (MemberId, Plan)> {
        let shares = Vec::from_iter(self.parts.iter().map(|(&id, part)| (id, part.slots.len() as u32)));
        self.parts.iter().map(move |(&id, part)| {
            let (stamp, wants_sketch) = (self.stamp, self.wants_sketch);
            (id, Plan { stamp, shares: shares.clone(), slots: part.slots.clone(), wants_sketch })
        })
    }

    pub fn is_ready(&self) -> bool {
        self.parts.values().all(|part| part.ready.is_some())
    }
}
