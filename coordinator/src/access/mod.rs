//! Authentication and authorization: the cluster's certificates, its tokens and their roles.

mod agent_names;
mod identity;
mod rules;
mod secrets;
mod sign_in_codes;

pub use agent_names::AgentNames;
pub use identity::Identity;
pub use rules::{MAX_UNFINISHED_JOBS, Role, allowed_roles};
pub use secrets::{Caller, Secrets, TemporarySecret, new_secret};
pub use sign_in_codes::SignInCodes;
