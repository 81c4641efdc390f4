use std::sync::Arc;

use coord_proto::worker::Ticket;
use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{CollectiveError, Stream};

const PEER_NAME: &str = "trainer.coord.internal";

/// A new certificate authority. Its certificates are valid from 1975 to 4096, so that a machine with a wrong
/// clock can still connect.
pub struct Authority(pub CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(title: &str) -> Result<Self, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.distinguished_name.push(DnType::CommonName, title);
        CertifiedIssuer::self_signed(params, KeyPair::generate()?).map(Self)
    }

    pub fn certify(&self, name: &str) -> Result<(Certificate, KeyPair), rcgen::Error> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::new([name.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, name);
        Ok((params.signed_by(&key, &self.0)?, key))
    }
}

/// Issues a ticket for one run of one job. Its authority signs nothing else, and the authority's key is
/// dropped.
pub fn issue_ticket(relay_secret: String) -> Result<Ticket, CollectiveError> {
    let issue = || {
        let authority = Authority::new("coord job")?;
        let (certificate, key) = authority.certify(PEER_NAME)?;
        Ok(Ticket {
            authority: authority.0.der().to_vec().into(),
            certificate: certificate.der().to_vec().into(),
            key: key.serialize_der().into(),
            relay_secret,
        })
    };
    issue().map_err(|error: rcgen::Error| CollectiveError::Ticket(error.to_string()))
}

/// Mutual TLS in which each end accepts only the other holders of its ticket.
#[derive(Clone)]
pub(crate) struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    name: ServerName<'static>,
}

impl Tls {
    pub fn new(ticket: &Ticket) -> Result<Self, CollectiveError> {
        Self::build(ticket).map_err(|error| CollectiveError::Ticket(error.to_string()))
    }

    fn build(ticket: &Ticket) -> Result<Self, Box<dyn std::error::Error>> {
        let mut roots = RootCertStore::empty();
        roots.add(ticket.authority.to_vec().into())?;
        let chain = vec![CertificateDer::from(ticket.certificate.to_vec())];
        let key = || PrivatePkcs8KeyDer::from(ticket.key.to_vec()).into();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());

        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), key())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key())?;
        Ok(Self {
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
            name: PEER_NAME.try_into()?,
        })
    }

    pub async fn connect(&self, stream: Stream) -> std::io::Result<Stream> {
        Ok(Box::new(self.connector.connect(self.name.clone(), stream).await?))
    }

    pub async fn accept(&self, stream: Stream) -> std::io::Result<Stream> {
        Ok(Box::new(self.acceptor.accept(stream).await?))
    }
}
