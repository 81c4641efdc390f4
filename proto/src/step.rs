//! Converts the step protocol's messages to and from protobuf. A missing stamp reads as the oldest possible
//! one, which both state machines drop.

use coord_step as step;
use coord_step::{MemberId, Slot, Step, Term, ToLeader, ToMember};

use crate::worker::{self, command, report, to_leader, to_member};

fn to_wire<T, Wire: From<T>>(value: T) -> Option<Wire> {
    Some(value.into())
}

fn from_wire<Wire: Default, T: From<Wire>>(field: Option<Wire>) -> T {
    field.unwrap_or_default().into()
}

fn shares_to_wire(shares: Vec<(MemberId, u32)>) -> Vec<worker::Share> {
    shares.into_iter().map(|(member, slots)| worker::Share { member: member.0, slots }).collect()
}

fn shares_from_wire(shares: Vec<worker::Share>) -> Vec<(MemberId, u32)> {
    shares.into_iter().map(|share| (MemberId(share.member), share.slots)).collect()
}

fn slots_to_wire(slots: Vec<Slot>) -> Vec<u32> {
    slots.into_iter().map(|slot| slot.0).collect()
}

fn slots_from_wire(slots: Vec<u32>) -> Vec<Slot> {
    slots.into_iter().map(Slot).collect()
}

fn pass(stamp: step::Stamp, slots: Vec<Slot>) -> worker::Pass {
    worker::Pass { stamp: to_wire(stamp), slots: slots_to_wire(slots), ..Default::default() }
}

impl From<step::Stamp> for worker::Stamp {
    fn from(stamp: step::Stamp) -> Self {
        Self { term: stamp.term.0, epoch: stamp.epoch.0, step: stamp.step.0 }
    }
}

impl From<worker::Stamp> for step::Stamp {
    fn from(stamp: worker::Stamp) -> Self {
        Self { term: Term(stamp.term), epoch: step::Epoch(stamp.epoch), step: Step(stamp.step) }
    }
}

impl From<step::Plan> for worker::Plan {
    fn from(step::Plan { stamp, shares, slots, passes, wants_sketch }: step::Plan) -> Self {
        Self {
            stamp: to_wire(stamp),
            shares: shares_to_wire(shares),
            slots: slots_to_wire(slots),
            allows_claims: passes.is_some(),
            passes: passes.unwrap_or_default(),
            wants_sketch,
        }
    }
}

impl From<worker::Plan> for step::Plan {
    fn from(
        worker::Plan { stamp, shares, slots, allows_claims, passes, wants_sketch }: worker::Plan,
    ) -> Self {
        Self {
            stamp: from_wire(stamp),
            shares: shares_from_wire(shares),
            slots: slots_from_wire(slots),
            passes: allows_claims.then_some(passes),
            wants_sketch,
        }
    }
}

impl From<step::Pending> for worker::Pending {
    fn from(step::Pending { plan, loss, holds_total }: step::Pending) -> Self {
        Self { plan: to_wire(plan), loss, holds_total }
    }
}

impl From<worker::Pending> for step::Pending {
    fn from(worker::Pending { plan, loss, holds_total }: worker::Pending) -> Self {
        Self { plan: from_wire(plan), loss, holds_total }
    }
}

impl From<step::Committed> for worker::Committed {
    fn from(
        step::Committed { step, loss, shares, busy_seconds, mean_busy_seconds }: step::Committed,
    ) -> Self {
        Self { step: step.0, loss, shares: shares_to_wire(shares), busy_seconds, mean_busy_seconds }
    }
}

impl From<worker::Committed> for step::Committed {
    fn from(
        worker::Committed { step, loss, shares, busy_seconds, mean_busy_seconds }: worker::Committed,
    ) -> Self {
        Self { step: Step(step), loss, shares: shares_from_wire(shares), busy_seconds, mean_busy_seconds }
    }
}

impl From<step::Transfer> for worker::Transfer {
    fn from(transfer: step::Transfer) -> Self {
        Self { link: to_wire(transfer.link), peer: transfer.peer.0 }
    }
}

impl From<worker::Transfer> for step::Transfer {
    fn from(transfer: worker::Transfer) -> Self {
        Self { link: from_wire(transfer.link), peer: MemberId(transfer.peer) }
    }
}

impl From<step::Sketch> for worker::Sketch {
    fn from(sketch: step::Sketch) -> Self {
        Self { norm: sketch.norm, projections: sketch.projections.into() }
    }
}

impl From<worker::Sketch> for step::Sketch {
    fn from(sketch: worker::Sketch) -> Self {
        Self { norm: sketch.norm, projections: sketch.projections.try_into().unwrap_or_default() }
    }
}

impl From<ToMember> for command::Body {
    fn from(message: ToMember) -> Self {
        use to_member::Body;
        let body = match message {
            ToMember::Plan(plan) => Body::Plan(plan.into()),
            ToMember::Commit(Term(term), stamp, committed) => {
                Body::Commit(worker::Commit { term, stamp: to_wire(stamp), committed: to_wire(committed) })
            }
            ToMember::Yield { stamp, slots, min_unbegun } => {
                Body::YieldSlots(worker::Pass { min_unbegun, ..pass(stamp, slots) })
            }
            ToMember::Grant(stamp, slots) => Body::Grant(pass(stamp, slots)),
            ToMember::NoneLeft(stamp) => Body::NoneLeft(stamp.into()),
            ToMember::Halt(stamp) => Body::Halt(stamp.into()),
            ToMember::Transfer(transfer) => Body::Transfer(transfer.into()),
            ToMember::EndTransfer(transfer) => Body::EndTransfer(transfer.into()),
            ToMember::Follow(transfer) => Body::Follow(transfer.into()),
            ToMember::Stored(step) => Body::Stored(step.0),
        };
        Self::ToMember(worker::ToMember { body: Some(body) })
    }
}

impl From<worker::ToMember> for ToMember {
    fn from(message: worker::ToMember) -> Self {
        use to_member::Body;
        match message.body.unwrap_or(Body::Plan(Default::default())) {
            Body::Plan(plan) => Self::Plan(plan.into()),
            Body::Commit(commit) => {
                Self::Commit(Term(commit.term), from_wire(commit.stamp), from_wire(commit.committed))
            }
            Body::YieldSlots(worker::Pass { stamp, slots, min_unbegun, .. }) => {
                Self::Yield { stamp: from_wire(stamp), slots: slots_from_wire(slots), min_unbegun }
            }
            Body::Grant(pass) => Self::Grant(from_wire(pass.stamp), slots_from_wire(pass.slots)),
            Body::NoneLeft(stamp) => Self::NoneLeft(stamp.into()),
            Body::Halt(stamp) => Self::Halt(stamp.into()),
            Body::Transfer(transfer) => Self::Transfer(transfer.into()),
            Body::EndTransfer(transfer) => Self::EndTransfer(transfer.into()),
            Body::Follow(transfer) => Self::Follow(transfer.into()),
            Body::Stored(step) => Self::Stored(Step(step)),
        }
    }
}

impl From<ToLeader> for report::Body {
    fn from(message: ToLeader) -> Self {
        use to_leader::Body;
        let body = match message {
            ToLeader::StepReady(step::StepReady { stamp, slots, loss, busy_seconds, sketch }) => {
                let (stamp, slots, sketch) = (to_wire(stamp), slots_to_wire(slots), sketch.map(Into::into));
                Body::StepReady(worker::StepReady { stamp, slots, loss, busy_seconds, sketch })
            }
            ToLeader::Claim(stamp) => Body::Claim(stamp.into()),
            ToLeader::Yielded { stamp, slots, has_more } => {
                Body::Yielded(worker::Pass { has_more, ..pass(stamp, slots) })
            }
            ToLeader::Keeping(stamp) => Body::Keeping(stamp.into()),
            ToLeader::ReduceFailed { stamp, reason } => {
                Body::ReduceFailed(worker::Failure { stamp: to_wire(stamp), reason })
            }
            ToLeader::MemberStatus(status) => Body::MemberStatus(worker::MemberStatus {
                halt: to_wire(status.halt),
                state: status.state.map(Into::into),
                unconfirmed: status.unconfirmed.map(Into::into),
                pending: status.pending.map(Into::into),
                journal: status.journal.into_iter().map(Into::into).collect(),
            }),
            ToLeader::Following { link, state } => {
                Body::Following(worker::Following { link: to_wire(link), state: to_wire(state) })
            }
            ToLeader::TransferBroken { link, reason } => {
                Body::TransferBroken(worker::Failure { stamp: to_wire(link), reason })
            }
        };
        Self::ToLeader(worker::ToLeader { body: Some(body) })
    }
}

impl From<worker::ToLeader> for ToLeader {
    fn from(message: worker::ToLeader) -> Self {
        use to_leader::Body;
        match message.body.unwrap_or(Body::StepReady(Default::default())) {
            Body::StepReady(worker::StepReady { stamp, slots, loss, busy_seconds, sketch }) => {
                let (slots, sketch) = (slots_from_wire(slots), sketch.map(Into::into));
                Self::StepReady(step::StepReady {
                    stamp: from_wire(stamp),
                    slots,
                    loss,
                    busy_seconds,
                    sketch,
                })
            }
            Body::Claim(stamp) => Self::Claim(stamp.into()),
            Body::Yielded(worker::Pass { stamp, slots, has_more, .. }) => {
                Self::Yielded { stamp: from_wire(stamp), slots: slots_from_wire(slots), has_more }
            }
            Body::Keeping(stamp) => Self::Keeping(stamp.into()),
            Body::ReduceFailed(failed) => {
                Self::ReduceFailed { stamp: from_wire(failed.stamp), reason: failed.reason }
            }
            Body::MemberStatus(status) => Self::MemberStatus(step::MemberStatus {
                halt: from_wire(status.halt),
                state: status.state.map(Into::into),
                unconfirmed: status.unconfirmed.map(Into::into),
                pending: status.pending.map(Into::into),
                journal: status.journal.into_iter().map(Into::into).collect(),
            }),
            Body::Following(following) => {
                Self::Following { link: from_wire(following.link), state: from_wire(following.state) }
            }
            Body::TransferBroken(failed) => {
                Self::TransferBroken { link: from_wire(failed.stamp), reason: failed.reason }
            }
        }
    }
}
