use std::io;
use std::time::Duration;

#[derive(Debug, thiserror::Error)]
pub enum CollectiveError {
    #[error("the link to a peer broke: {}", coord_proto::root_cause(.0))]
    Link(#[from] io::Error),
    #[error("the all-reduce failed a consistency check: {0}")]
    Protocol(&'static str),
    #[error("a peer cannot be reached directly, and the relay failed: {0}")]
    Relay(String),
    #[error("the vendor's library failed: {0}")]
    Library(#[from] LibraryError),
    #[error("the job's ticket is not usable: {0}")]
    Ticket(String),
}

/// A failure of NCCL or RCCL. Each message is a clause that follows the library's name.
#[derive(Debug, thiserror::Error)]
pub enum LibraryError {
    #[error(transparent)]
    Load(#[from] libloading::Error),
    #[error("its version, {0}, is before 2.18")]
    TooOld(u32),
    #[error("{description}")]
    Call { code: i32, description: String },
    #[error("the buffers differ in length")]
    BufferLength,
    #[error("it has been stuck for {} s", .0.as_secs())]
    Stuck(Duration),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// An error from the runtime behind a [`Device`](crate::Device), whose type this crate does not know.
pub type DeviceError = Box<dyn std::error::Error + Send + Sync>;
