use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use crate::pinning::PinnedAuthority;
use crate::v1::blobs_client::BlobsClient;
use crate::v1::fleet_client::FleetClient;
use crate::v1::jobs_client::JobsClient;
use crate::worker::agents_client::AgentsClient;
use crate::worker::relay_client::RelayClient;
use crate::{COORDINATOR_NAME, Token, printable, root_cause};

/// Room for the list of a very large dataset's blobs.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// HTTP/2's default of 1 MiB would cap a link with a 100 ms round trip near 84 Mbit/s.
pub const WINDOW_BYTES: u32 = 16 << 20;

/// How long transient failures are put up with: enough for a coordinator to be restarted.
pub const RETRY_PATIENCE: Duration = Duration::from_secs(60);
pub const RETRY_PAUSE: Duration = Duration::from_millis(500);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The head start that each of a token's addresses has over the next.
const STAGGER: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("`{0}` is not an address; write it as HOST:PORT")]
    BadAddress(String),
    #[error("the token names no coordinator or has no usable secret; copy it again from the coordinator")]
    Unusable,
    #[error(
        "the server at {0} is not the coordinator that made this token (its certificate is another \
         cluster's); use a token from its data folder"
    )]
    WrongCluster(String),
    #[error(
        "cannot reach a coordinator at {addresses}: {cause}. Check that `coord serve` is running, or give \
         its address with --server"
    )]
    Unreachable { addresses: String, cause: String },
}

/// An encrypted channel that presents a token's secret with every call.
pub type Link = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// One TCP connection to a coordinator, reopened by the next call if it breaks.
#[derive(Clone)]
pub struct Connection {
    link: Link,
    address: String,
}

/// Connects to whichever of the token's addresses answers first with the right certificate.
pub async fn connect(token: &Token) -> Result<Connection, ConnectError> {
    let mut bearer: AsciiMetadataValue =
        format!("Bearer {}", token.secret).parse().map_err(|_| ConnectError::Unusable)?;
    bearer.set_sensitive(true);

    let attempt = async |(address, turn): (&String, u32)| {
        tokio::time::sleep(STAGGER * turn).await;
        (address.clone(), open(address, token).await)
    };
    let mut attempts: FuturesUnordered<_> = token.addresses.iter().zip(0..).map(attempt).collect();
    let mut failure = ConnectError::Unusable;
    while let Some((address, result)) = attempts.next().await {
        match result {
            Ok(channel) => return Ok(Connection { link: Link::new(channel, Bearer(bearer)), address }),
            Err(_) if matches!(failure, ConnectError::WrongCluster(_)) => {}
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn open(address: &str, token: &Token) -> Result<Channel, ConnectError> {
    let bad_address = || ConnectError::BadAddress(printable(address));
    let tls = ClientTlsConfig::new().domain_name(COORDINATOR_NAME).timeout(CONNECT_TIMEOUT);
    let endpoint = Endpoint::from_shared(format!("https://{address}"))
        .and_then(|endpoint| endpoint.tls_config_with_verifier(tls, PinnedAuthority::new(token.authority)))
        .map_err(|_| bad_address())?
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .http2_keep_alive_interval(Duration::from_secs(5))
        .keep_alive_timeout(Duration::from_secs(20));
    endpoint.uri().port().ok_or_else(bad_address)?;
    endpoint.connect().await.map_err(|error| match root_cause(&error) {
        cause if cause.contains("invalid peer certificate") => ConnectError::WrongCluster(printable(address)),
        cause => ConnectError::Unreachable { addresses: printable(&token.addresses.join(" or ")), cause },
    })
}

impl Connection {
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn jobs(&self) -> JobsClient<Link> {
        JobsClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn fleet(&self) -> FleetClient<Link> {
        FleetClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn blobs(&self) -> BlobsClient<Link> {
        BlobsClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn agents(&self) -> AgentsClient<Link> {
        AgentsClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn relay(&self) -> RelayClient<Link> {
        RelayClient::new(self.link.clone())
    }
}

/// A failed call in words: the coordinator's own, or what became of the connection.
pub fn explain(status: &Status) -> String {
    match std::error::Error::source(status) {
        Some(source) => format!("the connection to the coordinator failed: {}", root_cause(source)),
        None => printable(status.message()),
    }
}

/// Whether a call failed for want of a connection, so that it is worth making again.
pub fn is_transient(status: &Status) -> bool {
    status.code() == tonic::Code::Unavailable || std::error::Error::source(status).is_some()
}
