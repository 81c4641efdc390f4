//! The gRPC services. `auth` authorizes each call before its service sees it.

mod agents;
mod auth;
mod blobs;
mod jobs;
mod relay;
mod rentals;
mod tokens;

use std::sync::Arc;

pub use auth::local_request;
use coord_proto::v1::{
    blobs_server::BlobsServer, fleet_server::FleetServer, jobs_server::JobsServer,
    rentals_server::RentalsServer, tokens_server::TokensServer,
};
use coord_proto::worker::{agents_server::AgentsServer, relay_server::RelayServer};
use coord_proto::{MAX_MESSAGE_BYTES, PUBLIC_DESCRIPTORS};
use tonic::service::Routes;

use crate::cluster::Cluster;
use crate::tokens::TokenFiles;

#[derive(Clone)]
pub struct Service(pub Arc<Cluster>);

pub fn router(tokens: TokenFiles) -> anyhow::Result<axum::Router> {
    let (cluster, service) = (tokens.cluster.clone(), Service(tokens.cluster.clone()));
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(PUBLIC_DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(JobsServer::new(service.clone()))
        .add_service(FleetServer::new(service.clone()))
        .add_service(BlobsServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(RentalsServer::new(service.clone()))
        .add_service(TokensServer::new(tokens))
        .add_service(AgentsServer::new(service))
        .add_service(RelayServer::new(relay::RelayService::default()))
        .add_service(tonic_health::server::health_reporter().1)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok(routes.into_axum_router().layer(axum::middleware::from_fn_with_state(cluster, auth::authorize)))
}

type RpcResult<T> = Result<tonic::Response<T>, tonic::Status>;
type Stream<T> = futures::stream::BoxStream<'static, Result<T, tonic::Status>>;
