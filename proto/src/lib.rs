//! The wire protocol: the generated gRPC types, access tokens, and the connection to the leading coordinator.
//! [`v1`] is public and stable; [`worker`] is internal.
//!
//! May import: step, telemetry.

mod channel;
mod dial;
mod heartbeat;
mod pinning;
mod step;
mod text;
mod token;
mod values;

pub use channel::{
    AuthorizedChannel, Connection, MAX_MESSAGE_BYTES, RETRY_PATIENCE, RETRY_PAUSE, WINDOW_BYTES, bearer,
    connect, explain, is_transient,
};
pub use dial::ConnectError;
pub use generated::v1;
pub use generated::worker::v1 as worker;
pub use heartbeat::{HEARTBEAT, Silence};
pub use pinning::{COORDINATOR_NAME, Fingerprint};
pub use text::{counted, duration, printable, root_cause};
pub use token::{Token, TokenError};

/// The descriptors of `coord.v1`, for reflection.
pub const PUBLIC_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// Incremented whenever agents and coordinators of different builds would misunderstand each other.
pub const PROTOCOL_VERSION: u32 = 11;

pub fn protocol_mismatch(agent: u32, coordinator: u32) -> String {
    format!(
        "this agent speaks protocol {agent} and the coordinator {coordinator}; install the same coord on both"
    )
}

#[allow(clippy::large_enum_variant)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("coord.v1");
    }
    pub mod worker {
        pub mod v1 {
            tonic::include_proto!("coord.worker.v1");
        }
    }
}
