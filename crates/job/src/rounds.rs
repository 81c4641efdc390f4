//! Maps the step protocol's rounds to a job's optimizer steps.
//!
//! Normally a round is one step, and its slots are images. Under `sync = "local"` a round is many steps, and
//! each slot is a whole step that one member takes on its own copy of the weights.

use crate::Manifest;
use crate::settings::Interval;

#[derive(Clone, Debug)]
pub struct Cadence {
    /// The last step before this run. Up to it, rounds and steps have the same numbers.
    origin: u32,
    steps: u32,
    batch: u32,
    /// Under `sync = "local"`, the number of slots in a round, and each round's last step.
    local: Option<(u32, Vec<u32>)>,
}

impl Cadence {
    /// `interval` is the steps in a round under `sync = "local"`, and otherwise zero. A round ends early
    /// where a checkpoint, a model or a sample is due.
    pub fn new(manifest: &Manifest, origin: u32, interval: u32) -> Self {
        let (steps, schedules) = (manifest.steps(), [manifest.model_schedule(), manifest.sample_schedule()]);
        let is_due = |step: u32| {
            let saves = matches!(manifest.settings.checkpoint.every, Interval::Steps(every) if step.is_multiple_of(every.get()));
            step == steps || saves || schedules.iter().any(|schedule| schedule.is_due(step))
        };
        let ends = || {
            let (mut ends, mut start) = (Vec::new(), origin);
            for due in (origin.saturating_add(1)..=steps).filter(|&step| is_due(step)) {
                // Rounds get equal lengths, since a short one could not hide its all-reduce behind
                // computation.
                let (length, rounds) = (u64::from(due - start), u64::from((due - start).div_ceil(interval)));
                ends.extend((1..=rounds).map(|round| start + (round * length / rounds) as u32));
                start = due;
            }
            ends
        };
        Self {
            origin,
            steps,
            batch: manifest.settings.train.batch.get(),
            local: (interval > 0).then(|| (interval, ends())),
        }
    }

    pub fn is_local(&self) -> bool {
        self.local.is_some()
    }

    /// The number of slots in every round.
    pub fn slots(&self) -> u32 {
        self.local.as_ref().map_or(self.batch, |(interval, _)| *interval)
    }

    pub fn last_round(&self) -> u32 {
        self.round_by(self.steps)
    }

    /// The last round that has ended when `step` is done.
    pub fn round_by(&self, step: u32) -> u32 {
        self.local
            .as_ref()
            .map_or(step, |(_, ends)| step.min(self.origin) + ends.partition_point(|&end| end <= step) as u32)
    }

    pub fn last_step(&self, round: u32) -> u32 {
        match &self.local {
            Some((_, ends)) if round > self.origin => {
                ends.get((round - self.origin - 1) as usize).copied().unwrap_or(self.steps)
            }
            _ => round,
        }
    }

    pub fn steps_in(&self, round: u32) -> u32 {
        self.last_step(round).saturating_sub(self.last_step(round.saturating_sub(1)))
    }

    /// Under `sync = "local"`, the step that a slot stands for. A short round has empty slots, spread evenly.
    pub fn step_at(&self, round: u32, slot: u32) -> Option<u32> {
        let filled = |slots: u32| {
            (u64::from(slots) * u64::from(self.steps_in(round)) / u64::from(self.slots())) as u32
        };
        (filled(slot + 1) > filled(slot)).then(|| self.last_step(round.saturating_sub(1)) + filled(slot + 1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn every_step_is_one_slot_and_whatever_is_due_ends_a_round(origin in 0..40_u32, more in 0..200_u32, every in 1..90_u32, interval in 1..50_u32) {
            let steps = (origin + more).max(1);
            let manifest = json!({
                "format": 1, "name": "j", "model": {"name": "m", "files": {}}, "settings": {"train": {"steps": steps}, "output": {"every": every}},
                "pictures": [{"name": "p", "file": null, "caption": "", "size": 64}],
            });
            let cadence = Cadence::new(&Manifest::from_json(manifest.to_string().as_bytes()).unwrap(), origin, interval);
            let slots = (origin + 1..=cadence.last_round()).flat_map(|round| (0..interval).map(move |slot| (round, slot)));
            prop_assert!(slots.filter_map(|(round, slot)| cadence.step_at(round, slot)).eq(origin + 1..=steps));
            for due in (origin..=steps).filter(|step| step % every == 0).chain([origin, steps]) {
                prop_assert_eq!(cadence.last_step(cadence.round_by(due)), due);
            }
        }
    }
}
