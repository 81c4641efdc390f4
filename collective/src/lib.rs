//! All-reduce over plain buffers, between the trainers of one job.
//!
//! The members form a ring of TLS streams on which both ends prove that they hold the job's
//! [`Ticket`]. A stream is direct where it can be, and goes through the coordinator otherwise.

mod error;
mod feed;
mod mesh;
mod relay;
mod ring;
mod ticket;

pub use coord_proto::worker::Ticket;
pub use error::CollectiveError;
pub use feed::{FeedReceiver, FeedSender};
pub use mesh::{Mesh, Route};
pub use ring::Ring;
pub use ticket::{Authority, issue_ticket};

use tokio::io::{AsyncRead, AsyncWrite};

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

type Stream = Box<dyn Duplex>;
