//! The step protocol: how several workers take one optimizer step together.
//!
//! The leader assigns each member some of the batch's *slots*. A member accumulates their gradients in its
//! *sum*, and the members all-reduce their sums into the *total*. Once every member holds the total, the
//! leader commits the step and the members apply it. A worker that lacks the training *state* (weights and
//! optimizer) is a *follower*, until a member, its *donor*, has brought it up to date.
//!
//! While steps are short and the membership is steady, the leader plans one step *ahead*. A member that has the
//! next plan applies its total without waiting for the commit, and its state is *unconfirmed* until that arrives.
//!
//! A member that has summed its slots may *claim* more. The leader asks another member to *yield* its last pass, and
//! grants those slots only once that member has confirmed that it has not begun them.
//!
//! [`Leader`] and [`Member`] are state machines that do no I/O and read no clock. Their drivers must deliver
//! each side's messages in order, and tell the leader when a member is gone.
//!
//! May import: nothing.

mod assignment;
mod ids;
mod leader;
pub mod local_scaling;
mod member;
mod message;
mod pace;
mod passes;
mod shares;
mod sketch;
#[cfg(test)]
mod tests;

pub use ids::{Epoch, MemberId, Slot, Stamp, Step, Term};
pub use leader::{Action, Ending, Leader, LeaderConfig, MAX_SECONDS_AHEAD};
pub use member::{Member, Work};
pub use message::{Committed, MemberStatus, Pending, Plan, StepReady, ToLeader, ToMember, Transfer};
pub use pace::Pace;
pub use shares::{Sharing, compute_seconds, shares};
pub use sketch::Sketch;
