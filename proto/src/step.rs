//! The step protocol's messages on the wire.

use coord_step as step;
use coord_step::{MemberId, Slot, ToLeader, ToMember};

use crate::worker::{self, command, report};

impl From<step::Stamp> for worker::Stamp {
    fn from(stamp: step::Stamp) -> Self {
        Self { term: stamp.term.0, epoch: stamp.epoch.0, step: stamp.step.0 }
    }
}

impl From<worker::Stamp> for step::Stamp {
    fn from(stamp: worker::Stamp) -> Self {
        Self { term: step::Term(stamp.term), epoch: step::Epoch(stamp.epoch), step: step::Step(stamp.step) }
    }
}

impl From<ToMember> for command::Body {
    fn from(message: ToMember) -> Self {
        match message {
            ToMember::Commit(stamp) => Self::Commit(stamp.into()),
            ToMember::Plan(plan) => Self::Plan(worker::Plan {
                stamp: Some(plan.stamp.into()),
                members: plan.members.iter().map(|member| member.0).collect(),
                slots: plan.slots.iter().map(|slot| slot.0).collect(),
            }),
        }
    }
}

impl From<ToLeader> for report::Body {
    fn from(message: ToLeader) -> Self {
        match message {
            ToLeader::ReduceFailed { stamp, reason } => {
                Self::ReduceFailed(worker::ReduceFailed { stamp: Some(stamp.into()), reason })
            }
            ToLeader::Holding(holding) => Self::Holding(worker::Holding {
                stamp: Some(holding.stamp.into()),
                slots: holding.slots.iter().map(|slot| slot.0).collect(),
                loss: holding.loss,
                busy_seconds: holding.busy_seconds,
            }),
        }
    }
}

// A missing stamp reads as the oldest possible one, which both state machines drop.

impl From<worker::Plan> for ToMember {
    fn from(plan: worker::Plan) -> Self {
        Self::Plan(step::Plan {
            stamp: plan.stamp.unwrap_or_default().into(),
            members: plan.members.into_iter().map(MemberId).collect(),
            slots: plan.slots.into_iter().map(Slot).collect(),
        })
    }
}

impl From<worker::Holding> for ToLeader {
    fn from(holding: worker::Holding) -> Self {
        Self::Holding(step::Holding {
            stamp: holding.stamp.unwrap_or_default().into(),
            slots: holding.slots.into_iter().map(Slot).collect(),
            loss: holding.loss,
            busy_seconds: holding.busy_seconds,
        })
    }
}

impl From<worker::ReduceFailed> for ToLeader {
    fn from(failed: worker::ReduceFailed) -> Self {
        Self::ReduceFailed { stamp: failed.stamp.unwrap_or_default().into(), reason: failed.reason }
    }
}
