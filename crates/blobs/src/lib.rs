//! Content-addressed files, named by their SHA-256: the folders and object stores that hold them, their size
//! limits, and their transfer over gRPC.
//!
//! May import: platform, proto.

mod blob;
mod cache;
mod chunks;
mod client;
mod error;
mod folder;
mod progress;
mod quota;
mod scratch;
mod service;
mod shared_store;
mod store;

pub use blob::{Blob, Digest, Hashing, InvalidBlob};
pub use cache::Cache;
pub use client::{Remote, TransferError};
pub use error::FolderError;
pub use folder::{BlobFolder, Entry, write_atomically};
pub use progress::Tally;
pub use quota::Limit;
pub use scratch::Scratch;
pub use service::{BlobService, Keeper, Pieces, read_out};
pub use shared_store::{ArchiveLocation, LocationError};
pub use store::BlobStore;

/// Large enough to keep a link busy, and well under gRPC's message limit.
const CHUNK_BYTES: usize = 1 << 20;
