//! The cluster's certificates, and who may call what.

mod identity;
mod rules;
mod secrets;

pub use identity::Identity;
pub use rules::{MAX_UNFINISHED_JOBS, Role, allowed_roles};
pub use secrets::{Caller, Secrets, TemporarySecret, new_secret};
