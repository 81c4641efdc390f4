//! Files named by their SHA-256: the folder that holds them, and their transfer over gRPC.

mod blob;
mod chunks;
mod client;
mod folder;
mod service;
mod tally;

pub use blob::{Blob, Digest, InvalidBlob};
pub use client::{Remote, TransferError};
pub use folder::{BlobFolder, FolderError, write_atomically};
pub use service::BlobService;
pub use tally::Tally;

/// Large enough to keep a link busy, and well under gRPC's message limit.
const CHUNK_BYTES: usize = 1 << 20;
