//! What each role may do.

use std::num::NonZeroU32;

use governor::Quota;

/// For each user.
pub const MAX_UNFINISHED_JOBS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Role {
    /// Holds a job's ticket, for as long as one run lasts.
    Trainer = 0,
    Agent = 1,
    User = 2,
    Admin = 3,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Trainer => "trainer",
            Self::Agent => "agent",
            Self::User => "user",
            Self::Admin => "admin",
        }
    }

    /// Of those that a token can have.
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Agent, Self::User, Self::Admin].into_iter().find(|role| role.name() == name)
    }

    /// For each token, of calls other than those for blobs, which the store's size limits.
    pub(super) fn quota(self) -> Option<Quota> {
        let [each_second, burst] = match self {
            Self::Admin => return None,
            // A sweep is 256 jobs at once.
            Self::User => [50, 1000],
            // A whole fleet may share one token, and reconnect at one moment.
            Self::Agent | Self::Trainer => [1000, 20_000],
        };
        Some(Quota::per_second(NonZeroU32::new(each_second)?).allow_burst(NonZeroU32::new(burst)?))
    }
}

/// The roles that may make a gRPC call, the usual one first. Whatever is not listed is the admin's.
pub fn allowed_roles(service: &str, method: &str) -> &'static [Role] {
    use Role::{Admin, Agent, Trainer, User};
    match (service, method) {
        ("coord.v1.Jobs", _) | ("coord.v1.Fleet", "ListAgents") => &[Admin, User],
        (
            "coord.v1.Blobs"
            | "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection",
            _,
        ) => &[Admin, User, Agent],
        ("coord.worker.v1.Agents", _) => &[Agent, Admin],
        ("coord.worker.v1.Relay", _) => &[Trainer],
        _ => &[Admin],
    }
}
