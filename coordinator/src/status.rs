//! Converts errors to gRPC statuses.

use tonic::Status;

pub fn internal(error: anyhow::Error) -> Status {
    Status::internal(format!("{error:#}"))
}

/// Reports the caller's mistake, unless the object store is unreachable.
pub fn invalid(error: anyhow::Error) -> Status {
    match error.downcast_ref() {
        Some(coord_blobs::FolderError::Archive { .. }) => Status::unavailable(format!("{error:#}")),
        _ => Status::invalid_argument(format!("{error:#}")),
    }
}
