//! The step protocol's messages on the wire. A missing stamp reads as the oldest possible one,
//! which both state machines drop.

use coord_step as step;
use coord_step::{MemberId, Slot, Step, ToLeader, ToMember};

use crate::worker::{self, command, report, to_leader, to_member};

fn out<T, Wire: From<T>>(value: T) -> Option<Wire> {
    Some(value.into())
}

fn back<Wire: Default, T: From<Wire>>(field: Option<Wire>) -> T {
    field.unwrap_or_default().into()
}

fn shares_out(shares: Vec<(MemberId, u32)>) -> Vec<worker::Share> {
    shares.into_iter().map(|(member, slots)| worker::Share { member: member.0, slots }).collect()
}

fn shares_back(shares: Vec<worker::Share>) -> Vec<(MemberId, u32)> {
    shares.into_iter().map(|share| (MemberId(share.member), share.slots)).collect()
}

fn slots_out(slots: Vec<Slot>) -> Vec<u32> {
    slots.into_iter().map(|slot| slot.0).collect()
}

impl From<step::Stamp> for worker::Stamp {
    fn from(stamp: step::Stamp) -> Self {
        Self { term: stamp.term.0, epoch: stamp.epoch.0, step: stamp.step.0 }
    }
}

impl From<worker::Stamp> for step::Stamp {
    fn from(stamp: worker::Stamp) -> Self {
        Self { term: step::Term(stamp.term), epoch: step::Epoch(stamp.epoch), step: Step(stamp.step) }
    }
}

impl From<step::Plan> for worker::Plan {
    fn from(step::Plan { stamp, shares, slots }: step::Plan) -> Self {
        Self { stamp: out(stamp), shares: shares_out(shares), slots: slots_out(slots) }
    }
}

impl From<worker::Plan> for step::Plan {
    fn from(worker::Plan { stamp, shares, slots }: worker::Plan) -> Self {
        Self { stamp: back(stamp), shares: shares_back(shares), slots: slots.into_iter().map(Slot).collect() }
    }
}

impl From<step::Committed> for worker::Committed {
    fn from(step::Committed { step, loss, shares, busy_seconds }: step::Committed) -> Self {
        Self { step: step.0, loss, shares: shares_out(shares), busy_seconds }
    }
}

impl From<worker::Committed> for step::Committed {
    fn from(worker::Committed { step, loss, shares, busy_seconds }: worker::Committed) -> Self {
        Self { step: Step(step), loss, shares: shares_back(shares), busy_seconds }
    }
}

impl From<step::Feed> for worker::Feed {
    fn from(feed: step::Feed) -> Self {
        Self { link: out(feed.link), peer: feed.peer.0 }
    }
}

impl From<worker::Feed> for step::Feed {
    fn from(feed: worker::Feed) -> Self {
        Self { link: back(feed.link), peer: MemberId(feed.peer) }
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
            ToMember::Commit(stamp, committed) => {
                Body::Commit(worker::Commit { stamp: out(stamp), committed: out(committed) })
            }
            ToMember::Halt(stamp) => Body::Halt(stamp.into()),
            ToMember::Feed(feed) => Body::Feed(feed.into()),
            ToMember::Unfeed(feed) => Body::Unfeed(feed.into()),
            ToMember::Follow(feed) => Body::Follow(feed.into()),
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
            Body::Commit(commit) => Self::Commit(back(commit.stamp), back(commit.committed)),
            Body::Halt(stamp) => Self::Halt(stamp.into()),
            Body::Feed(feed) => Self::Feed(feed.into()),
            Body::Unfeed(feed) => Self::Unfeed(feed.into()),
            Body::Follow(feed) => Self::Follow(feed.into()),
            Body::Stored(step) => Self::Stored(Step(step)),
        }
    }
}

impl From<ToLeader> for report::Body {
    fn from(message: ToLeader) -> Self {
        use to_leader::Body;
        let body =
            match message {
                ToLeader::Holding(step::Holding { stamp, slots, loss, busy_seconds, sketch }) => {
                    let (stamp, slots, sketch) = (out(stamp), slots_out(slots), sketch.map(Into::into));
                    Body::Holding(worker::Holding { stamp, slots, loss, busy_seconds, sketch })
                }
                ToLeader::ReduceFailed { stamp, reason } => {
                    Body::ReduceFailed(worker::Failure { stamp: out(stamp), reason })
                }
                ToLeader::Standing(standing) => Body::Standing(worker::Standing {
                    halt: out(standing.halt),
                    state: standing.state.map(Into::into),
                    pending: standing.pending.map(|step::Pending { plan, loss, holds_total }| {
                        worker::Pending { plan: out(plan), loss, holds_total }
                    }),
                    journal: standing.journal.into_iter().map(Into::into).collect(),
                }),
                ToLeader::Following { link, state } => {
                    Body::Following(worker::Following { link: out(link), state: out(state) })
                }
                ToLeader::FeedBroken { link, reason } => {
                    Body::FeedBroken(worker::Failure { stamp: out(link), reason })
                }
            };
        Self::ToLeader(worker::ToLeader { body: Some(body) })
    }
}

impl From<worker::ToLeader> for ToLeader {
    fn from(message: worker::ToLeader) -> Self {
        use to_leader::Body;
        match message.body.unwrap_or(Body::Holding(Default::default())) {
            Body::Holding(worker::Holding { stamp, slots, loss, busy_seconds, sketch }) => {
                let (slots, sketch) = (slots.into_iter().map(Slot).collect(), sketch.map(Into::into));
                Self::Holding(step::Holding { stamp: back(stamp), slots, loss, busy_seconds, sketch })
            }
            Body::ReduceFailed(failed) => {
                Self::ReduceFailed { stamp: back(failed.stamp), reason: failed.reason }
            }
            Body::Standing(standing) => {
                Self::Standing(step::Standing {
                    halt: back(standing.halt),
                    state: standing.state.map(Into::into),
                    pending: standing.pending.map(|worker::Pending { plan, loss, holds_total }| {
                        step::Pending { plan: back(plan), loss, holds_total }
                    }),
                    journal: standing.journal.into_iter().map(Into::into).collect(),
                })
            }
            Body::Following(following) => {
                Self::Following { link: back(following.link), state: back(following.state) }
            }
            Body::FeedBroken(failed) => Self::FeedBroken { link: back(failed.stamp), reason: failed.reason },
        }
    }
}
