//! The step protocol: how several workers take one optimizer step together.
//!
//! [`Leader`] and [`Member`] do no I/O and read no clock. Whoever drives them delivers each
//! side's messages in order, and tells the leader when a member is gone.

mod ids;
mod leader;
mod member;
mod message;
mod pace;
mod shares;
mod sketch;
#[cfg(test)]
mod tests;

pub use ids::{Epoch, MemberId, Slot, Stamp, Step, Term};
pub use leader::{Action, Ending, Leader, LeaderConfig};
pub use member::{Member, Work};
pub use message::{Committed, MemberStatus, Pending, Plan, StepReady, ToLeader, ToMember, Transfer};
pub use pace::Pace;
pub use shares::{Sharing, compute_seconds, shares};
pub use sketch::Sketch;
