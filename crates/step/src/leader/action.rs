use crate::{Committed, MemberId, Step, ToMember};

/// What a leader's driver must do or know.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(MemberId, ToMember),
    Committed(Committed),
    /// A new leader has recovered the job's last applied step, and what the members know of the steps up to
    /// it.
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
    /// The worker has left the job with no work outstanding, and gets no more messages.
    Released(MemberId),
    /// The job continues without a worker that repeatedly failed to exchange data with the others.
    Expelled(MemberId, String),
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// The members have been sent the commit of the last step.
    Finished,
    /// The members wait between two steps, because a stop was requested or all of them must leave.
    Stopped,
    /// No worker that has the state is left.
    Deserted,
    /// A member summed other slots than it was given.
    WrongSlots(MemberId),
}
