//! A trainer without tensors. A gradient names its slot and the weights that it was computed at, and weights
//! are a hash of every total applied to them, so any difference in history is detected.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::*;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Weights {
    pub step: Step,
    history: u64,
}

/// The order models rounding: the same slots summed by other members give other weights.
pub type Gradients = Vec<(MemberId, Weights, Slot)>;

#[derive(Clone)]
pub enum Frame {
    State(Weights),
    Total(Gradients),
}

/// The data in flight between workers.
#[derive(Default)]
pub struct Links {
    sums: HashMap<(Stamp, MemberId), Gradients>,
    transfers: HashMap<Stamp, VecDeque<(Stamp, Frame)>>,
}

pub struct Worker {
    pub id: MemberId,
    pub member: Member,
    pub weights: Weights,
    /// Whether rounding has made this worker's weights differ from the others'.
    pub has_drifted: bool,
    pub seconds_per_slot: f64,
    /// The last commit that the leader announced, if this worker was in it.
    pub took_part_in: Option<Step>,
    sum: Gradients,
    /// The slots of the pass in progress, during which messages may arrive.
    pass: Vec<Slot>,
    total: Gradients,
    transfers: Vec<Transfer>,
}

impl Worker {
    pub fn new(id: MemberId, member: Member, weights: Weights, seconds_per_slot: f64) -> Self {
        let (sum, pass, total, transfers) = Default::default();
        Self {
            id,
            member,
            weights,
            has_drifted: false,
            seconds_per_slot,
            took_part_in: None,
            sum,
            pass,
            total,
            transfers,
        }
    }

    pub fn note_commit(&mut self, committed: &Committed) {
        self.took_part_in = committed.shares.iter().find(|(id, _)| *id == self.id).map(|_| committed.step);
    }

    pub fn is_in_pass(&self) -> bool {
        !self.pass.is_empty()
    }

    pub fn slots(&self) -> Vec<Slot> {
        self.sum.iter().map(|&(.., slot)| slot).collect()
    }

    /// Does one piece of work, or fails at it, and returns what it has to tell the leader.
    pub fn work(&mut self, links: &mut Links, batch: u32, fails: bool) -> Result<Option<ToLeader>, String> {
        if !self.pass.is_empty() {
            let pass = std::mem::take(&mut self.pass);
            self.sum.extend(pass.iter().map(|&slot| (self.id, self.weights, slot)));
            self.member.computed(&pass, pass.len() as f64, pass.len() as f64 * self.seconds_per_slot);
            return Ok(None);
        }
        match self.member.work() {
            Work::Compute { step, slots } if !fails => {
                if step != self.weights.step.next() {
                    return Err(format!(
                        "computing step {step} on the weights of step {}",
                        self.weights.step
                    ));
                }
                let (count, message) = self.member.begin(&slots[..slots.len().min(2)]);
                self.pass = slots[..count].into();
                return Ok(message);
            }
            Work::Claim => return Ok(self.member.claim()),
            Work::Compute { .. } | Work::Clear => {
                self.sum.clear();
                self.member.cleared();
            }
            Work::Reduce { members, .. } if fails && members.len() > 1 => {
                return Ok(self.member.reduce_failed("reset".into()));
            }
            Work::Reduce { stamp, members } => {
                links.sums.insert((stamp, self.id), self.sum.clone());
                let parts: Option<Vec<_>> = members.iter().map(|&m| links.sums.get(&(stamp, m))).collect();
                if let Some(parts) = parts {
                    self.total = parts.into_iter().flatten().copied().collect();
                    let sketch = Sketch::of(&[1.0, self.has_drifted.into()]);
                    return Ok(self.member.reduced(self.total.len() as f64, Some(sketch)));
                }
            }
            Work::Apply { stamp, .. } => {
                self.transfers.retain(|&transfer| self.member.is_feeding(transfer));
                for transfer in &self.transfers {
                    links
                        .transfers
                        .entry(transfer.link)
                        .or_default()
                        .push_back((stamp, Frame::Total(self.total.clone())));
                }
                let total = std::mem::take(&mut self.total);
                self.apply(total, batch)?;
                self.member.applied();
            }
            Work::Transfer { transfer, state } => {
                links.transfers.insert(transfer.link, [(state, Frame::State(self.weights))].into());
                self.transfers.push(transfer);
                self.member.fed(transfer);
            }
            Work::Follow(_) if fails => return Ok(self.member.follow_failed("reset".into())),
            Work::Follow(transfer) => {
                if let Some((stamp, frame)) =
                    links.transfers.get_mut(&transfer.link).and_then(VecDeque::pop_front)
                {
                    match frame {
                        Frame::State(weights) => (self.weights, self.has_drifted) = (weights, false),
                        Frame::Total(total) => self.apply(total, batch)?,
                    }
                    return Ok(self.member.followed(stamp));
                }
            }
            Work::Answer => return Ok(self.member.member_status()),
            Work::Wait => {}
        }
        Ok(None)
    }

    fn apply(&mut self, total: Gradients, batch: u32) -> Result<(), String> {
        let mut slots: Vec<_> = total.iter().map(|&(.., slot)| slot.0).collect();
        slots.sort_unstable();
        if !slots.iter().copied().eq(0..batch) {
            return Err(format!("a total counts the slots {slots:?}"));
        }
        if total.iter().any(|&(_, weights, _)| weights != self.weights) {
            return Err("a total was taken at other weights".into());
        }
        let mut hasher = DefaultHasher::new();
        total.hash(&mut hasher);
        self.weights = Weights { step: self.weights.step.next(), history: hasher.finish() };
        self.sum.clear();
        Ok(())
    }
}
