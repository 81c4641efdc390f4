use crate::{MemberId, Sketch, Slot, Stamp, Step, Term};

#[derive(Clone, Debug, PartialEq)]
pub enum ToMember {
    /// A plan for the step after the one in progress also allows the member to apply that one before its commit.
    Plan(Plan),
    /// Every member holds the total that was reduced under this stamp: apply it. The term is the sender's.
    Commit(Term, Stamp, Committed),
    /// Give up these slots, the plan's last pass, unless fewer than `min_unbegun` slots are still to be begun. The reply is
    /// [`ToLeader::Yielded`] or [`ToLeader::Keeping`].
    Yield {
        stamp: Stamp,
        slots: Vec<Slot>,
        min_unbegun: u32,
    },
    /// Sum these slots too, which another member has yielded.
    Grant(Stamp, Vec<Slot>),
    /// No more slots will be granted, so the all-reduce may begin.
    NoneLeft(Stamp),
    /// Stop stepping, ignore older plans, and reply with a [`MemberStatus`].
    Halt(Stamp),
    /// Send `peer` the state, and after it the total of every step.
    Transfer(Transfer),
    EndTransfer(Transfer),
    /// Take no part in steps, and replace the state with the one that `peer` sends.
    Follow(Transfer),
    /// The coordinator has stored the steps up to this one, so the journal may drop them.
    Stored(Step),
}

/// One member's part in one step.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub stamp: Stamp,
    /// Every member of the all-reduce, in ring order, with its number of slots. A member that is listed alone
    /// continues with later steps without waiting for plans or commits.
    pub shares: Vec<(MemberId, u32)>,
    /// Every slot that the member's sum must contain, including those that it has already computed.
    pub slots: Vec<Slot>,
    /// If slots may be claimed in this step, the sizes of the passes into which `slots` is divided. Only whole passes are
    /// yielded, and never the first.
    pub passes: Option<Vec<u32>>,
    /// Whether the member must report a sketch of its weights with this step.
    pub wants_sketch: bool,
}

impl Plan {
    pub fn members(&self) -> Vec<MemberId> {
        self.shares.iter().map(|&(member, _)| member).collect()
    }
}

/// One end of the stream over which a donor brings a follower up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Identifies the stream. Its epoch is used for nothing else.
    pub link: Stamp,
    pub peer: MemberId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Committed {
    pub step: Step,
    /// The mean over the batch.
    pub loss: f64,
    pub shares: Vec<(MemberId, u32)>,
    /// The longest time that any member spent computing.
    pub busy_seconds: f64,
    /// The mean of those times.
    pub mean_busy_seconds: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ToLeader {
    StepReady(StepReady),
    /// The member has summed all its slots, and waits for [`ToMember::Grant`] or [`ToMember::NoneLeft`].
    Claim(Stamp),
    /// The member has given up these slots. `has_more` says whether it might give up another pass.
    Yielded {
        stamp: Stamp,
        slots: Vec<Slot>,
        has_more: bool,
    },
    /// The member will yield nothing more in this step.
    Keeping(Stamp),
    ReduceFailed {
        stamp: Stamp,
        reason: String,
    },
    MemberStatus(MemberStatus),
    /// A follower has reached `state`.
    Following {
        link: Stamp,
        state: Stamp,
    },
    /// A transfer failed. Either end may report it.
    TransferBroken {
        link: Stamp,
        reason: String,
    },
}

/// The member holds the step's total, to which it contributed `slots`.
#[derive(Clone, Debug, PartialEq)]
pub struct StepReady {
    pub stamp: Stamp,
    pub slots: Vec<Slot>,
    /// The sum of these slots' losses.
    pub loss: f64,
    /// Time spent on these slots, without any waiting for others.
    pub busy_seconds: f64,
    /// A sketch of the weights before the step, if the plan asks for one.
    pub sketch: Option<Sketch>,
}

/// A member's reply to a halt.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberStatus {
    pub halt: Stamp,
    /// The stamp under which the member applied its last step. Equal stamps mean equal histories.
    pub state: Option<Stamp>,
    /// The step that led to `state`, if the member has not heard of its commit.
    pub unconfirmed: Option<Pending>,
    pub pending: Option<Pending>,
    /// The applied steps that the coordinator may not have stored yet.
    pub journal: Vec<Committed>,
}

/// A member's part in a step that it does not know to be committed.
#[derive(Clone, Debug, PartialEq)]
pub struct Pending {
    /// The plan, with only the slots that are already in the sum.
    pub plan: Plan,
    /// The summed loss of the whole batch, if the member holds the total.
    pub loss: f64,
    pub holds_total: bool,
}
