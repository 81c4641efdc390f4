use std::io;

#[derive(Debug, thiserror::Error)]
pub enum CollectiveError {
    #[error("the link to a peer broke: {0}")]
    Link(#[from] io::Error),
    #[error("the all-reduce failed a consistency check: {0}")]
    Protocol(&'static str),
    #[error("a peer cannot be reached directly, and the relay failed: {0}")]
    Relay(String),
    #[error("the vendor's library failed: {0}")]
    Library(String),
    #[error("the job's ticket is not usable: {0}")]
    Ticket(String),
}
