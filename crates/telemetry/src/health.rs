use std::io;
use std::net::SocketAddr;

use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

/// Serves `grpc.health.v1` in the background, and returns the bound address. Kubernetes' probes support
/// neither TLS nor a token, so it uses neither, and reveals only that the process responds.
pub fn serve_health(address: SocketAddr) -> io::Result<SocketAddr> {
    let (incoming, (reporter, service)) =
        (TcpIncoming::bind(address)?, tonic_health::server::health_reporter());
    let bound = incoming.local_addr()?;
    tokio::spawn(async move {
        let _reporter = reporter;
        Server::builder().max_concurrent_streams(16).add_service(service).serve_with_incoming(incoming).await
    });
    Ok(bound)
}
