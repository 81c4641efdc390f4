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
        "cannot reach a coordinator at {addresses}: {cause}. Check that `coord serve` or `coord ui` is running, or give \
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

    /// Fails as soon as every address has failed and none is a standby's, since a standby means that an
    /// election may be under way. Until then each address that fails is tried again, because a coordinator
    /// that is restarting may win that election.
    pub async fn dial(&self) -> Result<TlsStream<TcpStream>, ConnectError> {
        let (deadline, addresses) = (Instant::now() + DIAL_TIMEOUT, &self.addresses());
        let attempt = |index: usize, delay| async move {
            tokio::time::sleep(delay).await;
            (index, self.open(&addresses[index]).await)
        };
        let mut attempts: FuturesUnordered<_> =
            (0..addresses.len()).zip(0..).map(|(index, turn)| attempt(index, ATTEMPT_DELAY * turn)).collect();
        let mut failures = Vec::from_iter(addresses.iter().map(|_| None));
        while let Some((index, outcome)) = attempts.next().await {
            match outcome {
                Ok(stream) => {
                    self.known().sort_by_key(|known| *known != addresses[index]);
                    return Ok(stream);
                }
                Err(error) => failures[index] = Some(error),
            }
            if !failures.iter().any(|failure| matches!(failure, None | Some(ConnectError::NoLeader(_)))) {
                break;
            }
            if Instant::now() < deadline {
                attempts.push(attempt(index, ATTEMPT_DELAY));
            }
        }
        Err(failures.into_iter().flatten().max().unwrap_or(ConnectError::Unusable))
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

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;
    use crate::Fingerprint;

    /// A port that refuses connections until `listen` is called.
    fn closed_port() -> TcpSocket {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        socket
    }

    fn dialer(addresses: [std::net::SocketAddr; 2]) -> Dialer {
        let addresses = addresses.map(|address| address.to_string()).into();
        Dialer::new(&Token { addresses, authority: Fingerprint([7; 32]), secret: "secret".into() }).unwrap()
    }

    #[tokio::test]
    async fn a_restarted_coordinator_is_tried_again_while_another_stands_by_or_is_frozen() {
        for is_frozen in [false, true] {
            let (restarting, other) = (closed_port(), TcpListener::bind("127.0.0.1:0").await.unwrap());
            let dialer = dialer([restarting.local_addr().unwrap(), other.local_addr().unwrap()]);
            let restart = async {
                // The other address is dialled second, so the first has refused by now.
                let _unanswered = is_frozen.then_some(other.accept().await.unwrap());
                let restarted = restarting.listen(1).unwrap();
                // A standby closes every connection.
                while tokio::select! { _ = restarted.accept() => false, _ = other.accept() => true } {}
            };
            tokio::select! {
                outcome = dialer.dial() => panic!("frozen: {is_frozen}; gave up with {:?}", outcome.err()),
                () = restart => {}
            }
        }
    }

    #[tokio::test]
    async fn addresses_that_all_refuse_are_reported_as_unreachable() {
        let ports = [closed_port(), closed_port()];
        let outcome = dialer(ports.each_ref().map(|port| port.local_addr().unwrap())).dial().await;
        assert!(matches!(outcome, Err(ConnectError::Unreachable { .. })), "{:?}", outcome.err());
    }
}
