use crate::{MemberId, Sketch, Slot, Stamp, Step};

#[derive(Clone, Debug, PartialEq)]
pub enum ToMember {
    Plan(Plan),
    /// Every member holds the total that was reduced under this stamp: apply it.
    Commit(Stamp, Committed),
    /// Take no further step and obey no older plan; answer with a [`MemberStatus`].
    Halt(Stamp),
    /// Send `peer` the state, and after it the total of every step.
    Transfer(Transfer),
    EndTransfer(Transfer),
    /// Take no part in steps, and replace the state with the one that `peer` sends.
    Follow(Transfer),
    /// The steps up to this one are on record, so the journal can do without them.
    Stored(Step),
}

/// One member's part in one step.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub stamp: Stamp,
    /// Everyone who reduces, in ring order, with the number of its slots. A member that is listed
    /// alone runs on by itself.
    pub shares: Vec<(MemberId, u32)>,
    /// All that the member's sum must contain, including what it has computed already.
    pub slots: Vec<Slot>,
}

impl Plan {
    pub fn members(&self) -> Vec<MemberId> {
        self.shares.iter().map(|&(member, _)| member).collect()
    }
}

/// One end of the stream over which a member brings another up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Its epoch is used for nothing else.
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
}

#[derive(Clone, Debug, PartialEq)]
pub enum ToLeader {
    StepReady(StepReady),
    ReduceFailed {
        stamp: Stamp,
        reason: String,
    },
    MemberStatus(MemberStatus),
    /// A follower has got as far as `state`.
    Following {
        link: Stamp,
        state: Stamp,
    },
    /// From either end.
    TransferBroken {
        link: Stamp,
        reason: String,
    },
}

/// The member has the step's total, to which it gave `slots`.
#[derive(Clone, Debug, PartialEq)]
pub struct StepReady {
    pub stamp: Stamp,
    pub slots: Vec<Slot>,
    /// The sum of these slots' losses.
    pub loss: f64,
    /// Time spent on these slots, without any waiting for others.
    pub busy_seconds: f64,
    /// Of the weights before the step, when one is due.
    pub sketch: Option<Sketch>,
}

/// Where a halted member stands.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberStatus {
    pub halt: Stamp,
    /// The stamp under which it applied its last step. Equal stamps mean equal histories.
    pub state: Option<Stamp>,
    pub pending: Option<Pending>,
    /// The steps that it has applied and that may not be on record.
    pub journal: Vec<Committed>,
}

/// The step that a halted member was in.
#[derive(Clone, Debug, PartialEq)]
pub struct Pending {
    /// With those of its slots that are in the sum.
    pub plan: Plan,
    pub loss: f64,
    pub holds_total: bool,
}
