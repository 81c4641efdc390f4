//! The gRPC services. Each call has passed its service's role check before it gets here.

mod agents;
mod jobs;
mod relay;

use std::sync::Arc;

pub use relay::RelayService;

use crate::cluster::Cluster;

#[derive(Clone)]
pub struct Service(pub Arc<Cluster>);

type Answer<T> = Result<tonic::Response<T>, tonic::Status>;
type Stream<T> = futures::stream::BoxStream<'static, Result<T, tonic::Status>>;

pub fn internal(error: anyhow::Error) -> tonic::Status {
    tonic::Status::internal(format!("{error:#}"))
}

/// The caller's mistake, unless the object store is away.
pub fn invalid(error: anyhow::Error) -> tonic::Status {
    match error.downcast_ref() {
        Some(coord_blobs::FolderError::Archive { .. }) => tonic::Status::unavailable(format!("{error:#}")),
        _ => tonic::Status::invalid_argument(format!("{error:#}")),
    }
}
