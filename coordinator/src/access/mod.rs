//! The cluster's certificates, and who may call what.

mod gate;
mod identity;
mod rules;
mod secrets;

pub use gate::guard;
pub use identity::Identity;
pub use rules::{MOST_UNFINISHED_JOBS, Role};
pub use secrets::{Caller, LentSecret, Secrets, new_secret};
