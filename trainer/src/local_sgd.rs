//! The weights under `sync = "local"`. In a round each member takes its steps on its own copy, and the
//! changes are added to the weights that all share. While they travel, it starts on the next round.

use coord_job::Cadence;
use coord_step::{Slot, Step};
use tch::{Device, Tensor};

/// Shares move a little between rounds, so only this part of one is begun early, from its middle.
const SPECULATIVE_FRACTION: f64 = 0.85;

/// Steps that were taken, in the protocol's terms.
#[derive(Default)]
pub struct Progress {
    pub slots: Vec<Slot>,
    pub loss: f64,
    pub seconds: f64,
}

pub struct LocalSgd {
    pub cadence: Cadence,
    /// The member's own copy, on its device.
    values: Tensor,
    /// The shared weights. These and the rest are on the host.
    pub shared: Tensor,
    /// Those of this round that are in the copy.
    pub applied_slots: Vec<Slot>,
    /// While a round is exchanged: that round, and the copy as it stood at its end.
    round_end: Option<(Step, Tensor)>,
    pub speculative: Progress,
    /// Between two rounds: the next, and what `speculative` has changed.
    speculative_delta: Option<(Step, Tensor)>,
}

fn on_host(values: &Tensor) -> Tensor {
    values.to_device_(Device::Cpu, values.kind(), false, true)
}

impl LocalSgd {
    pub fn new(cadence: Cadence, values: &Tensor) -> Self {
        let (applied_slots, round_end, speculative, speculative_delta) = Default::default();
        Self {
            cadence,
            shared: on_host(values),
            values: values.shallow_clone(),
            applied_slots,
            round_end,
            speculative,
            speculative_delta,
        }
    }

    /// Forgets every step since the last commit.
    pub fn reset_to_shared(&mut self) {
        self.values.copy_(&self.shared);
        (self.applied_slots, self.round_end, self.speculative, self.speculative_delta) = Default::default();
    }

    /// Comes before a step of `round`. Returns those of `slots` that were begun early, and now count.
    pub fn resume(&mut self, round: Step, slots: &[Slot]) -> Option<Progress> {
        // The round has been dealt again.
        self.round_end.take().inspect(|(_, round_end)| self.values.copy_(round_end));
        let (speculative, (expected, delta)) =
            (std::mem::take(&mut self.speculative), self.speculative_delta.take()?);
        (expected == round && speculative.slots.iter().all(|slot| slots.contains(slot))).then(|| {
            // Added on the host: a card's plan has no room for another copy of the weights.
            self.values.copy_(&(delta + self.values.to_device(Device::Cpu)));
            self.applied_slots.extend(&speculative.slots);
            speculative
        })
    }

    /// Writes this member's part of the round's change.
    ///
    /// Averaging the changes, as DiLoCo does, would waste steps: here no two members take the same
    /// one. But a plain sum repeats what all of them have learnt, and beyond twice that diverges. So the
    /// weights add up to two at the most, and a lone member's change stays as it is.
    pub fn write_delta(&mut self, round: Step, to: &mut Tensor) {
        if self.speculative_delta.take().is_some() {
            self.speculative = Progress::default();
        }
        let fraction = self.applied_slots.len() as f64 / f64::from(self.cadence.slots());
        to.copy_(&self.round_end.get_or_insert_with(|| (round, on_host(&self.values))).1);
        *to -= &self.shared;
        *to *= (2.0 * fraction).min(1.0);
    }

    /// A slot that this member will most likely be dealt in the next round.
    pub fn next_speculative_slot(&self) -> Option<(Step, Slot)> {
        let next = self.round_end.as_ref()?.0.next();
        let mut slots = self.applied_slots.clone();
        slots.sort_unstable();
        let margin = ((1.0 - SPECULATIVE_FRACTION) / 2.0 * slots.len() as f64).round() as usize;
        let (before, after) = slots[margin..slots.len() - margin].split_at(slots.len() / 2 - margin);
        let (side, offset) = (self.speculative.slots.len() % 2, self.speculative.slots.len() / 2);
        let slot = if side == 0 { after.get(offset) } else { before.iter().rev().nth(offset) };
        slot.map(|&slot| (next, slot)).filter(|_| next.0 <= self.cadence.last_round())
    }

    /// Moves the shared weights by a round's total, and leaves the copy equal to them.
    pub fn apply(&mut self, delta: &Tensor) {
        let round_end = self.round_end.take().filter(|_| !self.speculative.slots.is_empty());
        self.speculative_delta =
            round_end.map(|(round, round_end)| (round.next(), on_host(&self.values) - round_end));
        self.shared += delta;
        self.values.copy_(&self.shared);
        self.applied_slots.clear();
    }
}
