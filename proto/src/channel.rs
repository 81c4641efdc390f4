use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint, Uri};
use tonic::{Request, Status};

use crate::dial::Dialer;
use crate::v1::blobs_client::BlobsClient;
use crate::v1::fleet_client::FleetClient;
use crate::v1::jobs_client::JobsClient;
use crate::v1::rentals_client::RentalsClient;
use crate::v1::tokens_client::TokensClient;
use crate::worker::agents_client::AgentsClient;
use crate::worker::relay_client::RelayClient;
use crate::{COORDINATOR_NAME, ConnectError, Token, printable};

/// The gRPC message limit, which leaves room for the list of a very large dataset's blobs.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The HTTP/2 flow-control window. The default of 1 MiB would cap a link with a 100 ms round trip near 84
/// Mbit/s.
pub const WINDOW_BYTES: u32 = 16 << 20;

/// How long transient failures are retried: long enough for a coordinator to restart.
pub const RETRY_PATIENCE: Duration = Duration::from_secs(60);
pub const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// An encrypted channel that presents a token's secret with every call.
pub type AuthorizedChannel = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        if let Some(trace) = coord_telemetry::current_trace().and_then(|trace| trace.parse().ok()) {
            request.metadata_mut().insert("traceparent", trace);
        }
        Ok(request)
    }
}

/// The bearer secret of a call; empty if it has none.
pub fn bearer(metadata: &tonic::metadata::MetadataMap) -> &str {
    let header = metadata.get("authorization").and_then(|value| value.to_str().ok());
    header.and_then(|header| header.strip_prefix("Bearer ")).unwrap_or_default()
}

/// One connection to the leading coordinator. If it breaks, the next call opens one to whichever leads then.
#[derive(Clone)]
pub struct Connection {
    channel: AuthorizedChannel,
    dialer: Arc<Dialer>,
}

pub async fn connect(token: &Token) -> Result<Connection, ConnectError> {
    let mut bearer: AsciiMetadataValue =
        format!("Bearer {}", token.secret).parse().map_err(|_| ConnectError::Unusable)?;
    bearer.set_sensitive(true);

    let dialer = Arc::new(Dialer::new(token)?);
    let (mut first, redialer) = (Some(dialer.dial().await?), dialer.clone());
    let connector = tower::service_fn(move |_| {
        let (first, dialer) = (first.take(), redialer.clone());
        async move {
            match first {
                Some(stream) => Ok(TokioIo::new(stream)),
                None => dialer.dial().await.map(TokioIo::new),
            }
        }
    });
    // The dialer does TLS itself, since only a handshake shows which coordinator leads.
    let origin = |scheme| format!("{scheme}://{COORDINATOR_NAME}").parse::<Uri>().unwrap_or_default();
    let channel = Endpoint::from(origin("http"))
        .origin(origin("https"))
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .http2_keep_alive_interval(Duration::from_secs(5))
        .keep_alive_timeout(Duration::from_secs(20))
        .connect_with_connector_lazy(connector);
    Ok(Connection { channel: AuthorizedChannel::new(channel, Bearer(bearer)), dialer })
}

impl Connection {
    /// The known addresses of coordinators, starting with the one that answered last.
    pub fn addresses(&self) -> Vec<String> {
        self.dialer.addresses()
    }

    /// Adds addresses to try when the connection is next opened.
    pub fn learn(&self, addresses: Vec<String>) {
        self.dialer.learn(addresses);
    }

    /// The underlying channel, for a service that has no method here.
    pub fn link(&self) -> AuthorizedChannel {
        self.channel.clone()
    }

    pub fn jobs(&self) -> JobsClient<AuthorizedChannel> {
        JobsClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn fleet(&self) -> FleetClient<AuthorizedChannel> {
        FleetClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn tokens(&self) -> TokensClient<AuthorizedChannel> {
        TokensClient::new(self.channel.clone())
    }

    pub fn rentals(&self) -> RentalsClient<AuthorizedChannel> {
        RentalsClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn blobs(&self) -> BlobsClient<AuthorizedChannel> {
        BlobsClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn agents(&self) -> AgentsClient<AuthorizedChannel> {
        AgentsClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn relay(&self) -> RelayClient<AuthorizedChannel> {
        RelayClient::new(self.channel.clone())
    }
}

/// Describes a failed call to a user: the coordinator's message, or the cause of the connection's failure.
pub fn explain(status: &Status) -> String {
    let mut causes =
        std::iter::successors(std::error::Error::source(status), |cause| cause.source()).peekable();
    if causes.peek().is_none() {
        return printable(status.message());
    }
    // The other causes come from HTTP/2 and TLS, whose messages mean nothing to a user.
    let refusal = causes.find_map(|cause| cause.downcast_ref::<ConnectError>());
    refusal.map_or("the connection to the coordinator was lost".into(), ToString::to_string)
}

/// Whether a call failed because the coordinator was unavailable, so that it is worth retrying.
pub fn is_transient(status: &Status) -> bool {
    status.code() == tonic::Code::Unavailable || std::error::Error::source(status).is_some()
}
