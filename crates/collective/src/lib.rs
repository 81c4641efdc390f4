//! All-reduce and state transfer between the trainers of one job.
//!
//! The coordinator calls [`plan_routes`] with what it knows of the links, and sends each trainer its
//! [`Route`]. GPUs that share NCCL or RCCL reduce through that library first. The rest goes over TLS streams
//! whose ends both prove that they hold the job's [`Ticket`]: up a tree within each site, and around a ring
//! of the trees' roots.
//!
//! May import: proto, step, platform.

mod codec;
mod collective;
mod connector;
mod error;
mod handshake;
mod links;
mod listener;
mod relay;
#[cfg(test)]
mod tests;
mod ticket;
mod topology;
mod transfer;
mod vendor;

pub use codec::COMPRESSED_BYTES_EACH;
pub use collective::Collective;
pub use connector::Mesh;
pub use coord_proto::worker::{Route, Ticket};
pub use error::{CollectiveError, DeviceError, LibraryError};
pub use ticket::{Authority, TicketIssuer};
use tokio::io::{AsyncRead, AsyncWrite};
pub use topology::{RankInfo, Topology, plan_routes};
pub use transfer::{TransferReceiver, TransferSender};
pub use vendor::{Device, LIBRARY_VARIABLE, Library};

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

type Stream = Box<dyn Duplex>;
