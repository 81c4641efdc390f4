//! The weights under `sync = "local"`. In a round each member takes its steps on its own copy, and the
//! changes are added to the weights that all share. While they travel, it starts on the next round.

use coord_job::Cadence;
use coord_step::{Slot, Step};
use tch::{Device, Tensor};

/// Shares move a little between rounds, so only this part of one is begun early, from its middle.
const AHEAD_PART: f64 = 0.85;

/// Steps that were taken, in the protocol's terms.
#[derive(Default)]
pub struct Progress {
    pub slots: Vec<Slot>,
    pub loss: f64,
    pub seconds: f64,
}

pub struct Local {
    pub cadence: Cadence,
    /// The member's own copy, on its device.
    values: Tensor,
    /// The shared weights. These and the rest are on the host.
    pub anchor: Tensor,
    /// Those of this round that are in the copy.
    pub own: Vec<Slot>,
    /// While a round is exchanged: that round, and the copy as it stood at its end.
    settled: Option<(Step, Tensor)>,
    pub ahead: Progress,
    /// Between two rounds: the next, and what `ahead` has changed.
    head_start: Option<(Step, Tensor)>,
}

fn on_host(values: &Tensor) -> Tensor {
    values.to_device_(Device::Cpu, values.kind(), false, true)
}

impl Local {
    pub fn new(cadence: Cadence, values: &Tensor) -> Self {
        let (own, settled, ahead, head_start) = Default::default();
        Self {
            cadence,
            anchor: on_host(values),
            values: values.shallow_clone(),
            own,
            settled,
            ahead,
            head_start,
        }
    }

    /// Forgets every step since the last commit.
    pub fn rewind(&mut self) {
        self.values.copy_(&self.anchor);
        (self.own, self.settled, self.ahead, self.head_start) = Default::default();
    }

    /// Comes before a step of `round`. Returns those of `slots` that were begun early, and now count.
    pub fn resume(&mut self, round: Step, slots: &[Slot]) -> Option<Progress> {
        // The round has been dealt again.
        self.settled.take().inspect(|(_, settled)| self.values.copy_(settled));
        let (ahead, (wanted, change)) = (std::mem::take(&mut self.ahead), self.head_start.take()?);
        (wanted == round && ahead.slots.iter().all(|slot| slots.contains(slot))).then(|| {
            // Added on the host: a card's plan has no room for another copy of the weights.
            self.values.copy_(&(change + self.values.to_device(Device::Cpu)));
            self.own.extend(&ahead.slots);
            ahead
        })
    }

    /// Writes this member's part of the round's change.
    ///
    /// Averaging the changes, as DiLoCo does, would waste steps: here no two members take the same
    /// one. But a plain sum repeats what all of them have learnt, and beyond twice that diverges. So the
    /// weights add up to two at the most, and a lone member's change stays as it is.
    pub fn contribute(&mut self, round: Step, to: &mut Tensor) {
        if self.head_start.take().is_some() {
            self.ahead = Progress::default();
        }
        let part = self.own.len() as f64 / f64::from(self.cadence.slots());
        to.copy_(&self.settled.get_or_insert_with(|| (round, on_host(&self.values))).1);
        *to -= &self.anchor;
        *to *= (2.0 * part).min(1.0);
    }

    /// A slot that this member will most likely be dealt in the next round.
    pub fn slot_ahead(&self) -> Option<(Step, Slot)> {
        let next = self.settled.as_ref()?.0.next();
        let mut own = self.own.clone();
        own.sort_unstable();
        let margin = ((1.0 - AHEAD_PART) / 2.0 * own.len() as f64).round() as usize;
        let (before, after) = own[margin..own.len() - margin].split_at(own.len() / 2 - margin);
        let (side, along) = (self.ahead.slots.len() % 2, self.ahead.slots.len() / 2);
        let slot = if side == 0 { after.get(along) } else { before.iter().rev().nth(along) };
        slot.map(|&slot| (next, slot)).filter(|_| next.0 <= self.cadence.last_round())
    }

    /// Moves the shared weights by a round's total, and leaves the copy equal to them.
    pub fn apply(&mut self, total: &Tensor) {
        let settled = self.settled.take().filter(|_| !self.ahead.slots.is_empty());
        self.head_start = settled.map(|(round, settled)| (round.next(), on_host(&self.values) - settled));
        self.anchor += total;
        self.values.copy_(&self.anchor);
        self.own.clear();
    }
}
