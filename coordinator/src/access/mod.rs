//! Authentication and authorization: the cluster's certificates, its tokens and their roles.

mod agent_names;
mod identity;
mod rules;
mod secrets;

pub use agent_names::AgentNames;
pub use identity::Identity;
pub use rules::{MAX_UNFINISHED_JOBS, Role, allowed_roles};
pub use secrets::{Caller, Secrets, TemporarySecret, new_secret};
