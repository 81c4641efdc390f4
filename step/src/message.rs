use crate::{MemberId, Slot, Stamp};

#[derive(Clone, Debug, PartialEq)]
pub enum ToMember {
    Plan(Plan),
    /// Every member holds the total of this step: apply it.
    Commit(Stamp),
}

/// One member's part in one step.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub stamp: Stamp,
    /// Everyone who reduces, in ring order. A member that is listed alone runs on by itself.
    pub members: Vec<MemberId>,
    /// All that the member's sum must contain, including what it has computed already.
    pub slots: Vec<Slot>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ToLeader {
    Holding(Holding),
    ReduceFailed { stamp: Stamp, reason: String },
}

/// The member has the step's total, to which it gave `slots`.
#[derive(Clone, Debug, PartialEq)]
pub struct Holding {
    pub stamp: Stamp,
    pub slots: Vec<Slot>,
    /// The sum of these slots' losses.
    pub loss: f64,
    /// Time spent on these slots, without any waiting for others.
    pub busy_seconds: f64,
}
