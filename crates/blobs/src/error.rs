use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

use crate::Digest;

#[derive(Debug, thiserror::Error)]
pub enum FolderError {
    #[error("cannot use {}: {cause}{}", path.display(), remedy(cause))]
    Io { path: PathBuf, cause: io::Error },
    #[error("blob {0:.12} does not match its size or SHA-256; its file is damaged or was changed in transit")]
    Mismatch(Digest),
    #[error("blob {digest:.12} resumes at byte {expected}, not {offset}")]
    Gap { digest: Digest, expected: u64, offset: u64 },
    #[error("blob {0:.12} is not there; submit its job again")]
    Missing(Digest),
    #[error(
        "{wanted} more do not fit beside the {used} that are in use, within the limit of {limit}; {remedy}"
    )]
    OverLimit { wanted: ByteSize, used: ByteSize, limit: ByteSize, remedy: &'static str },
    #[error("cannot use {url}: {cause}; check that the bucket is there, and the AWS_* variables")]
    Archive { url: String, cause: String },
}

impl FolderError {
    /// Whether freeing space would fix the error.
    pub fn is_full(&self) -> bool {
        match self {
            Self::Io { cause, .. } => is_full(cause),
            other => matches!(other, Self::OverLimit { .. }),
        }
    }
}

fn is_full(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn remedy(cause: &io::Error) -> &'static str {
    if is_full(cause) { "; free some space on that disk" } else { "" }
}

pub(crate) fn io_error(path: &Path) -> impl FnOnce(io::Error) -> FolderError {
    move |cause| FolderError::Io { path: path.to_owned(), cause }
}
