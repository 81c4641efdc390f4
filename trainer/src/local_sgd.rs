//! Local SGD, for `sync = "local"`. In a round each member steps its own copy of the weights, and the deltas are added
//! to the shared weights. During that all-reduce, a member speculatively starts the next round.

use coord_job::Cadence;
use coord_step::local_scaling::delta_weight;
use coord_step::{Slot, Step};
use tch::{Device, Tensor};

/// Slot assignments shift a little between rounds, so only this middle fraction of one is computed speculatively.
const SPECULATIVE_FRACTION: f64 = 0.85;

/// Completed local steps, as the step protocol reports them.
#[derive(Default)]
pub struct Progress {
    pub slots: Vec<Slot>,
    pub loss: f64,
    pub seconds: f64,
}

pub struct LocalSgd {
    pub cadence: Cadence,
    /// This member's copy of the weights, on its device.
    values: Tensor,
    /// The shared weights. This and the tensors below are on the host.
    pub shared: Tensor,
    /// The slots of this round whose steps have been applied to the copy.
    pub applied_slots: Vec<Slot>,
    /// The factor on the learning rate of this member's steps.
    pub rate_scale: f64,
    /// During a round's all-reduce: that round, and the copy's values at its end.
    round_end: Option<(Step, Tensor)>,
    pub speculative: Progress,
    /// Between two rounds: the next round, and the weight delta of its speculative steps.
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
            rate_scale: 1.0,
            round_end,
            speculative,
            speculative_delta,
        }
    }

    /// Discards every step since the last commit.
    pub fn reset_to_shared(&mut self) {
        self.values.copy_(&self.shared);
        (self.applied_slots, self.round_end, self.speculative, self.speculative_delta) = Default::default();
    }

    /// Call before each step of `round`. Keeps and returns the speculative steps if all of them are among `slots`.
    pub fn resume(&mut self, round: Step, slots: &[Slot]) -> Option<Progress> {
        // If `round_end` is still set, the round's slots were reassigned, so speculative steps are undone.
        self.round_end.take().inspect(|(_, round_end)| self.values.copy_(round_end));
        let (speculative, (expected, delta)) =
            (std::mem::take(&mut self.speculative), self.speculative_delta.take()?);
        (expected == round && speculative.slots.iter().all(|slot| slots.contains(slot))).then(|| {
            // The addition runs on the host, because a GPU's memory plan has no room for another copy of the weights.
            self.values.copy_(&(delta + self.values.to_device(Device::Cpu)));
            self.applied_slots.extend(&speculative.slots);
            speculative
        })
    }

    /// Writes this member's weighted delta for the round.
    pub fn write_delta(&mut self, round: Step, to: &mut Tensor) {
        if self.speculative_delta.take().is_some() {
            self.speculative = Progress::default();
        }
        let fraction = self.applied_slots.len() as f64 / f64::from(self.cadence.slots());
        to.copy_(&self.round_end.get_or_insert_with(|| (round, on_host(&self.values))).1);
        *to -= &self.shared;
        *to *= delta_weight(fraction, self.rate_scale);
    }

    /// A slot that will most likely be assigned to this member in the next round.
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

    /// Adds a round's all-reduced delta to the shared weights, and resets the copy to them.
    pub fn apply(&mut self, delta: &Tensor) {
        let round_end = self.round_end.take().filter(|_| !self.speculative.slots.is_empty());
        self.speculative_delta =
            round_end.map(|(round, round_end)| (round.next(), on_host(&self.values) - round_end));
        self.shared += delta;
        self.values.copy_(&self.shared);
        self.applied_slots.clear();
    }
}
