//! What each role may do.

use std::num::NonZeroU32;

use governor::Quota;

/// The limit for each user.
pub const MAX_UNFINISHED_JOBS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Role {
    /// A trainer process. Its secret is in its ticket, and is valid while it is a member. Its name is its job's id.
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

    /// Parses the roles that a stored token can have.
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Agent, Self::User, Self::Admin].into_iter().find(|role| role.name() == name)
    }

    /// The rate limit for each token. Blob calls are exempt, since the store's size limits them.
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

/// The roles that may make a gRPC call, the usual one first. Unlisted calls are for admins only.
pub fn allowed_roles(service: &str, method: &str) -> &'static [Role] {
    use Role::{Admin, Agent, Trainer, User};
    match (service, method) {
        ("coord.v1.Jobs" | "coord.v1.Rentals", _) | ("coord.v1.Fleet", "ListAgents") => &[Admin, User],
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
