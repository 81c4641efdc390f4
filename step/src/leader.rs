use std::collections::{BTreeMap, VecDeque};

use crate::pace::PaceMeter;
use crate::shares::top_up;
use crate::{Epoch, Holding, MemberId, Pace, Plan, Sharing, Slot, Stamp, Step, Term, ToLeader, ToMember};

/// Reductions that may fail in a row, with nobody lost, before the job does.
const REDUCE_TRIES: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub struct LeaderConfig {
    pub term: Term,
    pub batch: u32,
    /// The step that every member has applied already.
    pub applied: Step,
    pub last: Step,
    pub sharing: Sharing,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(MemberId, ToMember),
    Committed(Committed),
    Finished,
    Failed(LeaderError),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Committed {
    pub step: Step,
    /// The mean over the batch.
    pub loss: f64,
    pub shares: Vec<(MemberId, u32)>,
    /// The longest time that any member spent computing.
    pub busy_seconds: f64,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LeaderError {
    #[error("every worker was lost")]
    NoMembers,
    #[error("the workers could not exchange gradients in {REDUCE_TRIES} tries: {0}")]
    Reduce(String),
    #[error("worker {member} summed other samples than it was given in step {step}")]
    WrongSlots { member: MemberId, step: Step },
}

struct Seat {
    meter: PaceMeter,
    slots: Vec<Slot>,
    holding: Option<Holding>,
}

/// Deals each step's slots, and commits the step once every member holds its total.
pub struct Leader {
    config: LeaderConfig,
    stamp: Stamp,
    seats: BTreeMap<MemberId, Seat>,
    failed_reduces: u32,
    ended: bool,
    actions: VecDeque<Action>,
}

impl Leader {
    pub fn new(config: LeaderConfig, members: impl IntoIterator<Item = (MemberId, Pace)>) -> Self {
        let seat = |pace| Seat { meter: PaceMeter::new(pace), slots: Vec::new(), holding: None };
        let mut leader = Self {
            config,
            stamp: Stamp { term: config.term, epoch: Epoch(1), step: config.applied },
            seats: members.into_iter().map(|(id, pace)| (id, seat(pace))).collect(),
            failed_reduces: 0,
            ended: false,
            actions: VecDeque::new(),
        };
        if leader.open_next_step() {
            leader.send_plans();
        }
        leader
    }

    /// What the driver must do next. Call it until it returns `None` after every input.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Each member's pace, as measured so far.
    pub fn paces(&self) -> impl Iterator<Item = (MemberId, Pace)> {
        self.seats.iter().map(|(&id, seat)| (id, seat.meter.pace()))
    }

    pub fn handle(&mut self, from: MemberId, message: ToLeader) {
        let (ToLeader::Holding(Holding { stamp, .. }) | ToLeader::ReduceFailed { stamp, .. }) = message;
        if self.ended || stamp != self.stamp {
            return;
        }
        let Some(seat) = self.seats.get_mut(&from) else { return };
        match message {
            ToLeader::Holding(holding) if holding.slots != seat.slots => {
                self.end(Action::Failed(LeaderError::WrongSlots { member: from, step: stamp.step }));
            }
            ToLeader::Holding(holding) => {
                seat.holding = Some(holding);
                if self.seats.values().all(|seat| seat.holding.is_some()) {
                    self.commit();
                }
            }
            ToLeader::ReduceFailed { reason, .. } => {
                self.failed_reduces += 1;
                if self.failed_reduces < REDUCE_TRIES {
                    self.begin_epoch();
                } else {
                    self.end(Action::Failed(LeaderError::Reduce(reason)));
                }
            }
        }
    }

    /// Goes on without a member. The others keep their sums and split its slots.
    pub fn remove(&mut self, member: MemberId) {
        if self.ended {
            return;
        }
        let Some(lost) = self.seats.remove(&member) else { return };
        self.failed_reduces = 0;
        self.deal(lost.slots);
        self.begin_epoch();
    }

    fn commit(&mut self) {
        let mut committed = Committed { step: self.stamp.step, loss: 0.0, shares: vec![], busy_seconds: 0.0 };
        let shared = self.seats.len() > 1;
        for (&id, seat) in &mut self.seats {
            let Some(holding) = seat.holding.take() else { continue };
            let share = holding.slots.len() as u32;
            seat.meter.record(share, holding.busy_seconds);
            seat.slots.clear();
            committed.loss += holding.loss / f64::from(self.config.batch);
            committed.busy_seconds = committed.busy_seconds.max(holding.busy_seconds);
            committed.shares.push((id, share));
            if shared {
                self.actions.push_back(Action::Send(id, ToMember::Commit(self.stamp)));
            }
        }
        self.actions.push_back(Action::Committed(committed));
        self.failed_reduces = 0;
        // A lone member has moved on already, and needs no plan to do so.
        if self.open_next_step() && shared {
            self.send_plans();
        }
    }

    fn open_next_step(&mut self) -> bool {
        if self.stamp.step >= self.config.last {
            self.end(Action::Finished);
            return false;
        }
        self.stamp.step = self.stamp.step.next();
        self.deal((0..self.config.batch).map(Slot).collect());
        true
    }

    fn deal(&mut self, slots: Vec<Slot>) {
        let paces: Vec<_> = self.paces().map(|(_, pace)| pace).collect();
        let held = self.seats.values().map(|seat| seat.slots.len() as u32).collect();
        let shares = top_up(&paces, held, slots.len() as u32, self.config.sharing);
        let mut slots = slots.into_iter();
        for (seat, share) in self.seats.values_mut().zip(shares) {
            let missing = share as usize - seat.slots.len();
            seat.slots.extend(slots.by_ref().take(missing));
            seat.slots.sort_unstable();
        }
    }

    fn begin_epoch(&mut self) {
        self.stamp.epoch.0 += 1;
        self.seats.values_mut().for_each(|seat| seat.holding = None);
        self.send_plans();
    }

    fn send_plans(&mut self) {
        if self.seats.is_empty() {
            return self.end(Action::Failed(LeaderError::NoMembers));
        }
        let members: Vec<_> = self.seats.keys().copied().collect();
        for (&id, seat) in &self.seats {
            let plan = Plan { stamp: self.stamp, members: members.clone(), slots: seat.slots.clone() };
            self.actions.push_back(Action::Send(id, ToMember::Plan(plan)));
        }
    }

    fn end(&mut self, outcome: Action) {
        self.ended = true;
        self.actions.push_back(outcome);
    }
}
