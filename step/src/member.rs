use std::collections::BTreeSet;

use crate::{Holding, MemberId, Plan, Slot, Stamp, Step, ToLeader, ToMember};

/// What a member has to do now. It is asked again after every message and every piece of work.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Add any of these slots' gradients to the sum, then call [`Member::computed`].
    Compute {
        step: Step,
        slots: Vec<Slot>,
    },
    /// Zero the sum, then call [`Member::cleared`].
    Clear,
    /// Reduce the sum into the total, leaving the sum as it is; then call [`Member::reduced`] or
    /// [`Member::reduce_failed`]. Give up as soon as the work is something else.
    Reduce {
        stamp: Stamp,
        members: Vec<MemberId>,
    },
    /// Update the weights from the total and zero the sum, then call [`Member::applied`].
    Apply {
        step: Step,
        members: Vec<MemberId>,
    },
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Summing,
    /// The leader has been told how the reduction went, and speaks next.
    Reported {
        holding: bool,
    },
    Committed,
}

/// One worker's side of the protocol.
#[derive(Debug)]
pub struct Member {
    applied: Step,
    last: Step,
    current: Option<(Plan, Phase)>,
    /// A plan that arrived while a committed step was still to be applied.
    upcoming: Option<Plan>,
    newest: Stamp,
    summed: BTreeSet<Slot>,
    loss: f64,
    busy_seconds: f64,
}

impl Member {
    pub fn new(applied: Step, last: Step) -> Self {
        Self {
            applied,
            last,
            current: None,
            upcoming: None,
            newest: Stamp::default(),
            summed: BTreeSet::new(),
            loss: 0.0,
            busy_seconds: 0.0,
        }
    }

    pub fn handle(&mut self, message: ToMember) {
        match message {
            ToMember::Plan(plan) if plan.stamp > self.newest => self.adopt(plan),
            ToMember::Plan(_) => {}
            ToMember::Commit(stamp) => {
                if let Some((plan, phase @ Phase::Reported { holding: true })) = &mut self.current
                    && plan.stamp == stamp
                {
                    *phase = Phase::Committed;
                }
            }
        }
    }

    fn adopt(&mut self, plan: Plan) {
        let committed = matches!(self.current, Some((_, Phase::Committed)));
        let settled = if committed { self.applied.next() } else { self.applied };
        if plan.stamp.step != settled.next() {
            return;
        }
        self.newest = plan.stamp;
        if committed {
            self.upcoming = Some(plan);
        } else {
            self.current = Some((plan, Phase::Summing));
        }
    }

    pub fn work(&self) -> Work {
        let Some((plan, phase)) = &self.current else { return Work::Wait };
        let step = plan.stamp.step;
        match phase {
            Phase::Reported { .. } => Work::Wait,
            Phase::Committed => Work::Apply { step, members: plan.members.clone() },
            Phase::Summing => {
                let slots: Vec<_> = plan.slots.iter().copied().filter(|s| !self.summed.contains(s)).collect();
                if self.summed.len() + slots.len() > plan.slots.len() {
                    Work::Clear
                } else if slots.is_empty() {
                    Work::Reduce { stamp: plan.stamp, members: plan.members.clone() }
                } else {
                    Work::Compute { step, slots }
                }
            }
        }
    }

    pub fn computed(&mut self, slots: &[Slot], loss: f64, busy_seconds: f64) {
        self.summed.extend(slots);
        self.loss += loss;
        self.busy_seconds += busy_seconds;
    }

    /// The sum is zero again, as asked or because a failed pass had spoilt it.
    pub fn cleared(&mut self) {
        self.summed.clear();
        self.loss = 0.0;
        self.busy_seconds = 0.0;
    }

    pub fn reduced(&mut self) -> Option<ToLeader> {
        let (plan, phase) = self.current.as_mut()?;
        *phase = if plan.members.len() == 1 { Phase::Committed } else { Phase::Reported { holding: true } };
        Some(ToLeader::Holding(Holding {
            stamp: plan.stamp,
            slots: self.summed.iter().copied().collect(),
            loss: self.loss,
            busy_seconds: self.busy_seconds,
        }))
    }

    pub fn reduce_failed(&mut self, reason: String) -> Option<ToLeader> {
        let (plan, phase) = self.current.as_mut()?;
        *phase = Phase::Reported { holding: false };
        Some(ToLeader::ReduceFailed { stamp: plan.stamp, reason })
    }

    pub fn applied(&mut self) {
        let Some((mut plan, _)) = self.current.take_if(|(_, phase)| *phase == Phase::Committed) else {
            return;
        };
        self.applied = plan.stamp.step;
        self.cleared();
        let runs_on_alone = plan.members.len() == 1 && self.applied < self.last;
        plan.stamp.step = self.applied.next();
        let next = self.upcoming.take().or(runs_on_alone.then_some(plan));
        self.current = next.map(|plan| (plan, Phase::Summing));
    }
}
