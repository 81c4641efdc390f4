//! Finds the leading coordinator among a token's addresses. Only the leader completes a TLS handshake; a
//! standby closes the connection.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::pinning::PinnedAuthority;
use crate::{COORDINATOR_NAME, Token, printable, root_cause};

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// The head start that each address has over the next, as in Happy Eyeballs (RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Ordered from least to most informative. When every address fails, the most informative error is reported.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum ConnectError {
    #[error("the token names no coordinator or has no usable secret; copy it again from the coordinator")]
    Unusable,
    #[error("`{0}` is not an address; write it as HOST:PORT")]
    BadAddress(String),
    #[error(
        "cannot reach a coordinator at {addresses}: {cause}. Check that `coord serve` is running, or give \
         its address with --server"
    )]
    Unreachable { addresses: String, cause: String },
    #[error(
        "the server at {0} is not the coordinator that made this token (its certificate is another \
         cluster's); use a token from its data folder"
    )]
    WrongCluster(String),
    #[error(
        "the server at {0} hung up, as a coordinator does while it stands by, and no leader was found; \
         check etcd, and use a token that was written after every coordinator had started"
    )]
    NoLeader(String),
}

pub(crate) struct Dialer {
    addresses: Mutex<Vec<String>>,
    tls: TlsConnector,
    name: ServerName<'static>,
}

impl Dialer {
    pub fn new(token: &Token) -> Result<Self, ConnectError> {
        let mut config =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .map_err(|_| ConnectError::Unusable)?
                .dangerous()
                .with_custom_certificate_verifier(PinnedAuthority::new(token.authority))
                .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".into()];
        let name = COORDINATOR_NAME.try_into().map_err(|_| ConnectError::Unusable)?;
        Ok(Self { addresses: token.addresses.clone().into(), tls: Arc::new(config).into(), name })
    }

    fn known(&self) -> MutexGuard<'_, Vec<String>> {
        self.addresses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn addresses(&self) -> Vec<String> {
        self.known().clone()
    }

    pub fn learn(&self, mut addresses: Vec<String>) {
        let mut known = self.known();
        addresses.retain(|address| !known.contains(address));
        known.extend(addresses);
    }

    pub async fn dial(&self) -> Result<TlsStream<TcpStream>, ConnectError> {
        let deadline = Instant::now() + DIAL_TIMEOUT;
        let attempt = |(address, index): (String, u32)| async move {
            tokio::time::sleep(ATTEMPT_DELAY * index).await;
            loop {
                match self.open(&address).await {
                    // An election may be under way.
                    Err(ConnectError::NoLeader(_)) if Instant::now() < deadline => {
                        tokio::time::sleep(ATTEMPT_DELAY).await;
                    }
                    outcome => return (address, outcome),
                }
            }
        };
        let mut attempts: FuturesUnordered<_> = self.addresses().into_iter().zip(0..).map(attempt).collect();
        let mut failure = ConnectError::Unusable;
        while let Some((address, outcome)) = attempts.next().await {
            match outcome {
                Ok(stream) => {
                    self.known().sort_by_key(|known| *known != address);
                    return Ok(stream);
                }
                Err(error) => failure = failure.max(error),
            }
        }
        Err(failure)
    }

    async fn open(&self, address: &str) -> Result<TlsStream<TcpStream>, ConnectError> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidInput, UnexpectedEof};
        let open = async {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            self.tls.connect(self.name.clone(), socket).await
        };
        let outcome =
            timeout(DIAL_TIMEOUT, open).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        outcome.map_err(|error| {
            match (error.kind(), error.get_ref().and_then(|inner| inner.downcast_ref())) {
                (_, Some(rustls::Error::InvalidCertificate(_))) => {
                    ConnectError::WrongCluster(printable(address))
                }
                (InvalidInput, _) => ConnectError::BadAddress(printable(address)),
                (UnexpectedEof | ConnectionReset | BrokenPipe, _) => {
                    ConnectError::NoLeader(printable(address))
                }
                _ => ConnectError::Unreachable {
                    addresses: printable(&self.addresses().join(" or ")),
                    cause: root_cause(&error),
                },
            }
        })
    }
}
