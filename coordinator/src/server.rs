use std::fs;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_blobs::{BlobFolder, BlobService};
use coord_proto::v1::blobs_server::BlobsServer;
use coord_proto::v1::fleet_server::FleetServer;
use coord_proto::v1::jobs_server::JobsServer;
use coord_proto::worker::agents_server::AgentsServer;
use coord_proto::worker::relay_server::RelayServer;
use coord_proto::{MAX_MESSAGE_BYTES, Token, WINDOW_BYTES};
use tokio::net::TcpListener;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};

use crate::access::{Identity, LentSecret, Role};
use crate::cluster::Cluster;
use crate::rpc::{RelayService, Service};
use crate::store::Store;
use crate::{dispatch, supervise};

pub struct Config {
    pub listen: SocketAddr,
    /// `host:port` for the tokens. If empty, they get this machine's own addresses.
    pub advertise: Vec<String>,
    pub data_dir: PathBuf,
    pub blobs: BlobFolder,
    /// Whether this is the inside of `coord run`. No other agent will ever join then, so a job that
    /// fits nowhere fails instead of waiting, and a stored job goes on only if it is submitted again.
    pub embedded: bool,
}

pub struct Coordinator {
    cluster: Arc<Cluster>,
    listener: TcpListener,
    identity: Identity,
    addresses: Vec<String>,
    data_dir: PathBuf,
    lent: Vec<LentSecret>,
}

impl Coordinator {
    pub async fn open(config: Config) -> Result<Self> {
        let Config { listen, advertise, data_dir, blobs, embedded } = config;
        fs::create_dir_all(&data_dir).with_context(|| format!("cannot make {}", data_dir.display()))?;
        let store = Store::open(&data_dir.join("coord.redb")).await?;
        let listener = TcpListener::bind(listen).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {listen}; choose another with --listen"))?;
        let addresses = if advertise.is_empty() { own_addresses(listener.local_addr()?) } else { advertise };
        let identity = Identity::load_or_make(&store).await?;
        let cluster = Cluster::open(store, blobs, embedded).await?;
        Ok(Self { cluster, listener, identity, addresses, data_dir, lent: Vec::new() })
    }

    pub fn local_address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    fn token(&self, secret: String) -> Token {
        Token { addresses: self.addresses.clone(), authority: self.identity.fingerprint(), secret }
    }

    /// A token that is good for as long as this process serves.
    pub fn temporary_token(&mut self, role: Role) -> Token {
        let lent = self.cluster.secrets.lend(role);
        let token = self.token(lent.secret.clone());
        self.lent.push(lent);
        token
    }

    /// Writes `<role>.token` with today's addresses. It keeps the secret that the file has.
    pub async fn write_token(&self, role: Role) -> Result<PathBuf> {
        let Cluster { secrets, store, .. } = &*self.cluster;
        let path = self.data_dir.join(format!("{}.token", role.name()));
        let written = fs::read_to_string(&path).ok().and_then(|text| text.parse::<Token>().ok());
        let secret = match written.filter(|token| secrets.role_of(&token.secret) == Some(role)) {
            Some(token) => token.secret,
            None => secrets.create(store, role).await?,
        };
        write_private(&path, &self.token(secret).reveal())
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    pub async fn serve(self) -> Result<()> {
        let Self { cluster, listener, identity, lent: _lent, .. } = self;
        if !cluster.embedded {
            for job in cluster.jobs.all().into_iter().filter(|job| !job.state().has_ended()) {
                supervise::adopt(&cluster, job);
            }
        }
        let service = Service(cluster.clone());
        let admitting = |roles| cluster.secrets.admitting(roles);
        let people = &[Role::Admin, Role::User];
        let blobs =
            BlobsServer::new(BlobService(cluster.blobs.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let serving = Server::builder()
            .tls_config(ServerTlsConfig::new().identity(identity.for_tls()).timeout(Duration::from_secs(20)))?
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            // This is how a machine that vanished without closing its connection is noticed.
            .http2_keepalive_interval(Some(Duration::from_secs(5)))
            .http2_keepalive_timeout(Some(Duration::from_secs(20)))
            .add_service(JobsServer::with_interceptor(service.clone(), admitting(people)))
            .add_service(FleetServer::with_interceptor(service.clone(), admitting(people)))
            .add_service(InterceptedService::new(blobs, admitting(&[Role::Admin, Role::User, Role::Agent])))
            .add_service(AgentsServer::with_interceptor(service, admitting(&[Role::Agent, Role::Admin])))
            .add_service(RelayServer::with_interceptor(RelayService::default(), admitting(&[Role::Trainer])))
            .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
        tokio::select! {
            outcome = serving => Ok(outcome?),
            never = dispatch::run(&cluster) => match never {},
        }
    }
}

/// Loopback first, then the addresses that other machines might reach.
fn own_addresses(listening: SocketAddr) -> Vec<String> {
    if !listening.ip().is_unspecified() {
        return vec![listening.to_string()];
    }
    let is_for_containers =
        |name: &str| ["docker", "br-", "veth", "virbr"].iter().any(|start| name.starts_with(start));
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let outward =
        interfaces.filter(|one| one.ip().is_ipv4() && !one.is_loopback() && !is_for_containers(&one.name));
    let addresses = [IpAddr::from(Ipv4Addr::LOCALHOST)].into_iter().chain(outward.map(|one| one.ip()));
    addresses.map(|ip| SocketAddr::new(ip, listening.port()).to_string()).collect()
}

/// A temporary file is made readable by its owner alone, and stays so when renamed.
fn write_private(path: &Path, line: &str) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    writeln!(file, "{line}")?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
