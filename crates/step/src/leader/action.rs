use crate::{Committed, MemberId, Step, ToMember};

/// What a leader's driver must do or know.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(MemberId, ToMember),
    Committed(Committed),
    /// A new leader has found where the job stands, and what is known of the steps up to there.
    Adopted {
        applied: Step,
        journal: Vec<Committed>,
    },
    /// A follower has caught up, and takes part from the step after this one.
    Entered(MemberId, Step),
    /// A member's weights have drifted, and it follows `from` until they are replaced.
    Healing {
        member: MemberId,
        from: MemberId,
        drift: f64,
    },
    /// The leader has no more to say to this worker, which owes it nothing.
    Released(MemberId),
    /// The job goes on without a worker that the others cannot work with.
    Expelled(MemberId, String),
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// The members have been sent the commit of the last step.
    Finished,
    /// The members wait between two steps, because it was asked or because all of them must leave.
    Stopped,
    /// Nobody who has the state is left.
    Deserted,
    /// A member summed other slots than it was given.
    WrongSlots(MemberId),
}
