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
