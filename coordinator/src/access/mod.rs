//! The cluster's certificates, and who may call what.

mod gate;
mod identity;
mod rules;
mod secrets;

pub use gate::authorize;
pub use identity::Identity;
pub use rules::{MAX_UNFINISHED_JOBS, Role};
pub use secrets::{Caller, Secrets, TemporarySecret, new_secret};
