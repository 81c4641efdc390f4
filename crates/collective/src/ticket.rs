use std::io;
use std::sync::Arc;

use aws_lc_rs::hmac;
use coord_proto::worker::Ticket;
use coord_step::MemberId;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, Issuer, KeyPair,
};
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::{CollectiveError, Stream};

const RUN_TITLE: &str = "coord job";

/// A new certificate authority. Its certificates are valid from 1975 to 4096, so that a machine with a wrong
/// clock can still connect.
pub struct Authority(pub CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(title: &str) -> Result<Self, rcgen::Error> {
        CertifiedIssuer::self_signed(authority_params(title), KeyPair::generate()?).map(Self)
    }

    pub fn certify(&self, name: &str) -> Result<(Certificate, KeyPair), rcgen::Error> {
        certify(&self.0, name)
    }
}

fn authority_params(title: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.distinguished_name.push(DnType::CommonName, title);
    params
}

fn certify(issuer: &Issuer<KeyPair>, name: &str) -> Result<(Certificate, KeyPair), rcgen::Error> {
    let key = KeyPair::generate()?;
    let mut params = CertificateParams::new([name.to_owned()])?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok((params.signed_by(&key, issuer)?, key))
}

/// Issues the tickets of one run of one job. Its authority signs nothing else.
///
/// A ticket names its member, and opens only that member's links. The leader never plans a link with a member
/// that has left, and never reuses its id, so its ticket is then of no use and needs no revocation list.
#[derive(Clone, PartialEq, prost::Message)]
#[prost(skip_debug)]
pub struct TicketIssuer {
    #[prost(bytes = "vec", tag = "1")]
    authority: Vec<u8>,
    #[prost(string, tag = "2")]
    key_pem: String,
}

impl std::fmt::Debug for TicketIssuer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TicketIssuer").finish_non_exhaustive()
    }
}

fn unusable(error: impl ToString) -> CollectiveError {
    CollectiveError::Ticket(error.to_string())
}

impl TicketIssuer {
    pub fn new() -> Result<Self, CollectiveError> {
        let Authority(authority) = Authority::new(RUN_TITLE).map_err(unusable)?;
        Ok(Self { authority: authority.der().to_vec(), key_pem: authority.key().serialize_pem() })
    }

    pub fn issue(&self, member: MemberId) -> Result<Ticket, CollectiveError> {
        let issuer =
            Issuer::new(authority_params(RUN_TITLE), KeyPair::from_pem(&self.key_pem).map_err(unusable)?);
        let (certificate, key) = certify(&issuer, &member_name(member)).map_err(unusable)?;
        Ok(Ticket {
            authority: self.authority.clone().into(),
            certificate: certificate.der().to_vec().into(),
            key: key.serialize_der().into(),
            relay_secret: self.relay_secret(member),
        })
    }

    /// It is derived from the authority's key, so that a new leader finds the same one.
    pub fn relay_secret(&self, member: MemberId) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.key_pem.as_bytes());
        hex::encode(hmac::sign(&key, &member.0.to_le_bytes()))
    }
}

fn member_name(member: MemberId) -> String {
    format!("member-{}.coord.internal", member.0)
}

fn server_name(member: MemberId) -> io::Result<ServerName<'static>> {
    member_name(member).try_into().map_err(io::Error::other)
}

/// The certificate that the other end of an accepted stream has proved to be its own.
pub(crate) struct PeerCertificate(CertificateDer<'static>);

impl PeerCertificate {
    pub fn check(&self, member: MemberId) -> io::Result<()> {
        let certificate = ParsedCertificate::try_from(&self.0).map_err(io::Error::other)?;
        verify_server_name(&certificate, &server_name(member)?).map_err(io::Error::other)
    }
}

/// Mutual TLS in which each end accepts only tickets of the same run.
#[derive(Clone)]
pub(crate) struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl Tls {
    pub fn new(ticket: &Ticket) -> Result<Self, CollectiveError> {
        Self::build(ticket).map_err(unusable)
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
        Ok(Self { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }

    pub async fn connect(&self, stream: Stream, peer: MemberId) -> io::Result<client::TlsStream<Stream>> {
        self.connector.connect(server_name(peer)?, stream).await
    }

    pub async fn accept(&self, stream: Stream) -> io::Result<(server::TlsStream<Stream>, PeerCertificate)> {
        let stream = self.acceptor.accept(stream).await?;
        let own = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let certificate = PeerCertificate(own.ok_or(io::ErrorKind::PermissionDenied)?.clone());
        Ok((stream, certificate))
    }
}
