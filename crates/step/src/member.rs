use std::collections::{BTreeSet, VecDeque};

use crate::assignment::{Assignment, Claiming};
use crate::{
    Committed, MemberId, MemberStatus, Pending, Plan, Sketch, Slot, Stamp, Step, StepReady, ToLeader,
    ToMember, Transfer,
};

/// What a member must do next. Its driver asks again after every message and every piece of work.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Add the gradients of the first of these slots to the sum, as many as [`Member::begin`] allows; then call
    /// [`Member::computed`].
    Compute {
        step: Step,
        slots: Vec<Slot>,
    },
    /// Send the leader [`Member::claim`].
    Claim,
    /// Zero the sum, then call [`Member::cleared`].
    Clear,
    /// All-reduce the sum into the total, leaving the sum unchanged; then call [`Member::reduced`] or
    /// [`Member::reduce_failed`]. Give up as soon as [`Member::work`] returns something else.
    Reduce {
        stamp: Stamp,
        members: Vec<MemberId>,
    },
    /// Send the total to every follower, update the weights from it and zero the sum; then call
    /// [`Member::applied`].
    Apply {
        stamp: Stamp,
        members: Vec<MemberId>,
    },
    /// Start this transfer by sending the state, then call [`Member::fed`]. The sum is zero meanwhile.
    Transfer {
        transfer: Transfer,
        state: Stamp,
    },
    /// Receive this transfer's next frame, the state or a total; then call [`Member::followed`] or
    /// [`Member::follow_failed`]. Give up as soon as [`Member::work`] returns something else.
    Follow(Transfer),
    /// Send the leader [`Member::member_status`].
    Answer,
    Wait,
}

#[derive(Clone, Debug, PartialEq)]
enum Phase {
    Summing,
    /// The member waits for the leader's next message.
    Waiting {
        holds_total: bool,
    },
    Committed(Committed),
}

/// One worker's side of the protocol.
#[derive(Debug, Default)]
pub struct Member {
    /// The stamp of the last applied step; `None` until the worker has the state.
    state: Option<Stamp>,
    last: Step,
    current: Option<(Assignment, Phase)>,
    /// The plans for the steps after the current one, in order.
    upcoming: VecDeque<Assignment>,
    unconfirmed: Option<Pending>,
    /// The stamp of the last plan, halt or `Follow` that was accepted. Older ones are dropped.
    newest: Stamp,
    unanswered_halt: Option<Stamp>,
    summed: BTreeSet<Slot>,
    /// The slots that are in the sum, or being computed.
    begun: BTreeSet<Slot>,
    loss: f64,
    /// The sum of all members' losses, which comes with the total.
    total_loss: f64,
    busy_seconds: f64,
    following: Option<Transfer>,
    /// The outgoing transfers, each with whether it has started.
    transfers: Vec<(Transfer, bool)>,
    newest_transfer: Stamp,
    /// The applied steps that the coordinator may not have stored yet.
    journal: VecDeque<Committed>,
}

impl Member {
    /// `state` is [`Stamp::start`] for a run's first members, and `None` for a worker that joins later.
    pub fn new(state: Option<Stamp>, last: Step) -> Self {
        Self { state, last, ..Self::default() }
    }

    /// Returns the reply to send at once, if there is one.
    pub fn handle(&mut self, message: ToMember) -> Option<ToLeader> {
        match message {
            ToMember::Yield { stamp, slots, min_unbegun } => {
                let is_current = self.current.as_ref().is_some_and(|(own, _)| own.plan.stamp == stamp);
                let begun = if is_current { self.begun.clone() } else { BTreeSet::new() };
                return self.assignment(stamp)?.yield_slots(slots, min_unbegun, &begun);
            }
            ToMember::Grant(stamp, slots) => self.assignment(stamp)?.grant(slots),
            ToMember::NoneLeft(stamp) => self.assignment(stamp)?.claiming = Claiming::Over,
            ToMember::Plan(plan) if plan.stamp > self.newest => return self.accept_plan(plan),
            ToMember::Halt(stamp) if stamp > self.newest => self.halt(stamp),
            ToMember::Follow(transfer) if transfer.link > self.newest => {
                (self.newest, self.following) = (transfer.link, Some(transfer));
                self.upcoming.clear();
                self.unanswered_halt = None;
                self.current.take_if(|(_, phase)| !matches!(phase, Phase::Committed(_)));
                self.transfers.clear();
            }
            ToMember::Transfer(transfer)
                if transfer.link > self.newest_transfer && transfer.link.term >= self.newest.term =>
            {
                self.newest_transfer = transfer.link;
                self.transfers.push((transfer, false));
            }
            ToMember::Plan(_) | ToMember::Halt(_) | ToMember::Follow(_) | ToMember::Transfer(_) => {}
            ToMember::EndTransfer(transfer) => self.transfers.retain(|(own, _)| *own != transfer),
            // A later leader decides from the member's status, which must stay true.
            ToMember::Commit(term, ..) if term < self.newest.term => {}
            ToMember::Commit(_, stamp, committed) => {
                if let Some((Assignment { plan, .. }, phase @ Phase::Waiting { holds_total: true })) =
                    &mut self.current
                    && plan.stamp == stamp
                {
                    *phase = Phase::Committed(committed);
                } else if self.unconfirmed.take_if(|applied| applied.plan.stamp == stamp).is_some() {
                    self.journal.push_back(committed);
                }
            }
            ToMember::Stored(step) => self.journal.retain(|committed| committed.step > step),
        }
        None
    }

    fn assignment(&mut self, stamp: Stamp) -> Option<&mut Assignment> {
        let current = self.current.iter_mut().map(|(own, _)| own);
        current.chain(&mut self.upcoming).find(|own| own.plan.stamp == stamp)
    }

    fn is_committed(&self) -> bool {
        matches!(self.current, Some((_, Phase::Committed(_))))
    }

    fn may_apply(&self) -> bool {
        let holds_total = matches!(self.current, Some((_, Phase::Waiting { holds_total: true })));
        self.is_committed() || holds_total && !self.upcoming.is_empty()
    }

    fn accept_plan(&mut self, plan: Plan) -> Option<ToLeader> {
        let applied = self.state?.step;
        let latest = self.upcoming.back().or(self.current.as_ref().map(|(own, _)| own));
        let (latest, stamp, plan) = (latest.map(|own| own.plan.stamp), plan.stamp, Assignment::new(plan));
        if latest.is_some_and(|latest| stamp == Stamp { step: latest.step.next(), ..latest }) {
            self.upcoming.push_back(plan);
        } else if self.is_committed() && stamp.step == applied.next().next() {
            self.upcoming = [plan].into();
        } else if !self.is_committed() && stamp.step == applied.next() {
            self.upcoming.clear();
            self.current = Some((plan, Phase::Summing));
        } else {
            return None;
        }
        (self.newest, self.following) = (stamp, None);
        // After a loss the member may have summed its last pass under an earlier plan.
        let (own, _) = self.current.as_mut().filter(|(own, _)| own.plan.stamp == stamp)?;
        own.note_begun(&self.begun)
    }

    fn halt(&mut self, stamp: Stamp) {
        (self.newest, self.unanswered_halt, self.following) = (stamp, Some(stamp), None);
        self.upcoming.clear();
        self.transfers.retain(|(transfer, _)| transfer.link.term == stamp.term);
        if let Some((_, phase @ Phase::Summing)) = &mut self.current {
            *phase = Phase::Waiting { holds_total: false };
        }
    }

    pub fn work(&self) -> Work {
        let unstarted = self.transfers.iter().find(|(_, is_started)| !is_started);
        match (&self.current, self.following, unstarted.zip(self.state)) {
            (Some((Assignment { plan, .. }, _)), ..) if self.may_apply() => {
                Work::Apply { stamp: plan.stamp, members: plan.members() }
            }
            _ if self.unanswered_halt.is_some() => Work::Answer,
            (None, ..) if !self.summed.is_empty() => Work::Clear,
            (_, Some(transfer), _) => Work::Follow(transfer),
            (.., Some((&(transfer, _), state))) if self.summed.is_empty() => {
                Work::Transfer { transfer, state }
            }
            (Some((Assignment { plan, claiming, .. }, Phase::Summing)), ..) => {
                let slots: Vec<_> = plan.slots.iter().copied().filter(|s| !self.summed.contains(s)).collect();
                if self.summed.len() + slots.len() > plan.slots.len() {
                    Work::Clear
                } else if slots.is_empty() {
                    match claiming {
                        Claiming::Due => Work::Claim,
                        Claiming::Asked => Work::Wait,
                        Claiming::Over => Work::Reduce { stamp: plan.stamp, members: plan.members() },
                    }
                } else {
                    Work::Compute { step: plan.stamp.step, slots }
                }
            }
            _ => Work::Wait,
        }
    }

    #[cfg(test)]
    pub(crate) fn confirmed_state(&self) -> Option<Stamp> {
        self.state.filter(|_| self.unconfirmed.is_none())
    }

    /// The plan of the step in progress.
    pub fn plan(&self) -> Option<&Plan> {
        self.current.as_ref().map(|(own, _)| &own.plan)
    }

    /// Whether this transfer has started and the leader still wants it.
    pub fn is_feeding(&self, transfer: Transfer) -> bool {
        self.transfers.contains(&(transfer, true))
    }

    /// Whether the leader may ask for slots during a pass, which the driver should then answer without delay.
    pub fn may_yield(&self) -> bool {
        self.current.as_ref().is_some_and(|(own, _)| own.may_yield)
    }

    /// Call this before each pass, with the slots that it could hold. Returns how many of them, from the first, it may
    /// compute, and any message for the leader.
    pub fn begin(&mut self, slots: &[Slot]) -> (usize, Option<ToLeader>) {
        let Some((own, Phase::Summing)) = &mut self.current else { return (0, None) };
        let count = own.in_one_pass(slots);
        self.begun.extend(&slots[..count]);
        (count, own.note_begun(&self.begun))
    }

    pub fn claim(&mut self) -> Option<ToLeader> {
        let (own, _) = self.current.as_mut()?;
        (own.claiming, own.may_yield) = (Claiming::Asked, false);
        Some(ToLeader::Claim(own.plan.stamp))
    }

    pub fn computed(&mut self, slots: &[Slot], loss: f64, busy_seconds: f64) {
        self.summed.extend(slots);
        self.loss += loss;
        self.busy_seconds += busy_seconds;
    }

    /// Records that the sum was zeroed, on request or because a failed pass had corrupted it.
    pub fn cleared(&mut self) {
        self.summed.clear();
        self.begun.clear();
        self.loss = 0.0;
        self.busy_seconds = 0.0;
    }

    /// Whether [`Self::reduced`] needs a sketch.
    pub fn wants_sketch(&self) -> bool {
        self.current.as_ref().is_some_and(|(own, _)| own.plan.wants_sketch)
    }

    /// The summed loss of the slots in the sum.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// `total_loss` is the sum of every member's [`Self::loss`].
    pub fn reduced(&mut self, total_loss: f64, sketch: Option<Sketch>) -> Option<ToLeader> {
        self.total_loss = total_loss;
        let (Assignment { plan, .. }, phase) = self.current.as_mut()?;
        let Self { loss, busy_seconds, .. } = *self;
        *phase = match plan.shares[..] {
            [(_, batch)] => {
                let (step, shares) = (plan.stamp.step, plan.shares.clone());
                let (loss, mean_busy_seconds) = (loss / f64::from(batch), busy_seconds);
                Phase::Committed(Committed { step, loss, shares, busy_seconds, mean_busy_seconds })
            }
            _ => Phase::Waiting { holds_total: true },
        };
        let slots = self.summed.iter().copied().collect();
        Some(ToLeader::StepReady(StepReady { stamp: plan.stamp, slots, loss, busy_seconds, sketch }))
    }

    pub fn reduce_failed(&mut self, reason: String) -> Option<ToLeader> {
        let (Assignment { plan, .. }, phase) = self.current.as_mut()?;
        *phase = Phase::Waiting { holds_total: false };
        Some(ToLeader::ReduceFailed { stamp: plan.stamp, reason })
    }

    pub fn applied(&mut self) {
        let may_apply = self.may_apply();
        let Some((Assignment { mut plan, .. }, phase)) = self.current.take_if(|_| may_apply) else { return };
        self.state = Some(plan.stamp);
        self.unconfirmed = None;
        match phase {
            Phase::Committed(committed) => self.journal.push_back(committed),
            phase => self.unconfirmed = Some(self.pending(&plan, &phase)),
        }
        self.cleared();
        let is_current_epoch = (plan.stamp.term, plan.stamp.epoch) == (self.newest.term, self.newest.epoch);
        let continues_alone = plan.shares.len() == 1 && is_current_epoch && plan.stamp.step < self.last;
        plan.stamp.step = plan.stamp.step.next();
        let next = self.upcoming.pop_front().or(continues_alone.then(|| Assignment::new(plan)));
        self.current = next.map(|plan| (plan, Phase::Summing));
    }

    pub fn fed(&mut self, transfer: Transfer) {
        self.transfers.iter_mut().for_each(|(own, is_started)| *is_started |= *own == transfer);
    }

    pub fn followed(&mut self, state: Stamp) -> Option<ToLeader> {
        let link = self.following?.link;
        (self.state, self.unconfirmed) = (Some(state), None);
        self.journal.clear();
        Some(ToLeader::Following { link, state })
    }

    pub fn follow_failed(&mut self, reason: String) -> Option<ToLeader> {
        Some(ToLeader::TransferBroken { link: self.following.take()?.link, reason })
    }

    fn pending(&self, plan: &Plan, phase: &Phase) -> Pending {
        Pending {
            plan: Plan { slots: self.summed.iter().copied().collect(), ..plan.clone() },
            loss: self.total_loss,
            holds_total: *phase == Phase::Waiting { holds_total: true },
        }
    }

    pub fn member_status(&mut self) -> Option<ToLeader> {
        Some(ToLeader::MemberStatus(MemberStatus {
            pending: self.current.as_ref().map(|(own, phase)| self.pending(&own.plan, phase)),
            halt: self.unanswered_halt.take()?,
            state: self.state,
            unconfirmed: self.unconfirmed.clone(),
            journal: self.journal.iter().cloned().collect(),
        }))
    }
}
