//! Opens a coordinator's store and socket, and serves gRPC and the dashboard.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coord_blobs::{ArchiveLocation, BlobFolder, BlobStore, Limit};
use coord_proto::{Token, WINDOW_BYTES};
use futures::future::OptionFuture;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};

use crate::access::{Identity, Role, TemporarySecret};
use crate::cluster::Cluster;
use crate::drafts::{DraftOptions, Drafts};
use crate::fleet::Fleet;
use crate::pools::Pool;
use crate::rentals::{RentOptions, Rentals};
use crate::store::{Batch, Store, key};
use crate::tokens::TokenFiles;
use crate::{dispatch, gc, renting, rpc, supervise, web};

pub(crate) const STORE_FILE: &str = "coord.redb";
/// What `coord migrate` renames that file to.
pub(crate) const MIGRATED_FILE: &str = "coord.redb.migrated";
/// New blobs are safe from collection for this long, so that a client can upload the rest of a job and submit
/// it.
const UPLOAD_GRACE: Duration = Duration::from_secs(3600);
/// A large fleet connects all at once when a coordinator starts.
const BACKLOG: u32 = 4096;
const MAX_CALLS_PER_CONNECTION: u32 = 1024;

#[derive(Clone)]
pub struct Config {
    pub listen: SocketAddr,
    /// `host:port` for the tokens. If empty, they get this machine's own addresses.
    pub advertise: Vec<String>,
    pub data_dir: PathBuf,
    /// With an archive, this folder is only a cache.
    pub blobs: BlobFolder,
    pub archive: Option<ArchiveLocation>,
    pub max_store_bytes: u64,
    /// Whether the coordinator runs inside `coord run`. No other agent can join then, so a job that fits
    /// nowhere fails instead of waiting, and a stored job resumes only if it is submitted again.
    pub embedded: bool,
    /// Where the dashboard and the metrics are also served, without TLS.
    pub http: Option<SocketAddr>,
    /// The tokens are also kept in the Kubernetes Secrets PREFIX-admin and PREFIX-agent.
    pub secret_prefix: Option<String>,
    pub drafts: DraftOptions,
    pub renting: RentOptions,
    pub pools: Vec<Pool>,
}

/// A coordinator's listening socket, and the addresses that it advertises.
pub(crate) struct Listener {
    pub socket: TcpListener,
    pub addresses: Vec<String>,
}

impl Listener {
    pub fn open(Config { listen, advertise, .. }: &Config) -> Result<Self> {
        let bind = || {
            let socket = if listen.is_ipv4() {
                tokio::net::TcpSocket::new_v4()
            } else {
                tokio::net::TcpSocket::new_v6()
            }?;
            socket.set_reuseaddr(coord_platform::IS_UNIX)?;
            socket.bind(*listen)?;
            socket.listen(BACKLOG)?.into_std()
        };
        let socket =
            bind().with_context(|| format!("cannot listen on {listen}; choose another with --listen"))?;
        let addresses =
            if advertise.is_empty() { own_addresses(socket.local_addr()?) } else { advertise.clone() };
        Ok(Self { socket, addresses })
    }

    pub fn try_clone(&self) -> std::io::Result<Self> {
        Ok(Self { socket: self.socket.try_clone()?, addresses: self.addresses.clone() })
    }
}

/// Closes the fleet when dropped, so that dropping the leases does not kill the trainers.
pub(crate) struct CloseFleetOnDrop(pub Arc<Fleet>);

impl Drop for CloseFleetOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub struct Coordinator {
    pub(crate) cluster: Arc<Cluster>,
    listener: TcpListener,
    identity: Identity,
    data_dir: PathBuf,
    secret_prefix: Option<String>,
    http: Option<tokio::net::TcpListener>,
    dashboard: String,
    drafts: DraftOptions,
    temporary_secrets: Vec<TemporarySecret>,
}

impl Coordinator {
    /// Opens a cluster's only coordinator, whose store is a file in its data folder.
    pub async fn open(config: Config) -> Result<Self> {
        let data_dir = &config.data_dir;
        std::fs::create_dir_all(data_dir).with_context(|| format!("cannot make {}", data_dir.display()))?;
        // A new cluster here would overwrite the token files of the one that has moved.
        ensure!(
            data_dir.join(STORE_FILE).exists() || !data_dir.join(MIGRATED_FILE).exists(),
            "the cluster in {} has moved into etcd; add the --etcd and --blobs that `coord migrate` was given",
            data_dir.display()
        );
        let store = Store::in_file(&data_dir.join(STORE_FILE)).await?;
        let listener = Listener::open(&config)?;
        Self::with_store(store, config, listener).await
    }

    pub(crate) async fn with_store(store: Store, config: Config, listener: Listener) -> Result<Self> {
        let Config {
            data_dir,
            blobs,
            archive,
            max_store_bytes,
            embedded,
            http,
            secret_prefix,
            drafts,
            renting,
            pools,
            ..
        } = config;
        ensure!(
            store.get::<bool>(key::MIGRATING).await?.is_none(),
            "`coord migrate` has not finished; run it again"
        );
        let remedy = "remove old jobs with `coord rm`, or raise --max-store";
        let url = archive.as_ref().map(ToString::to_string).unwrap_or_default();
        let blobs =
            BlobStore::open(blobs, archive, Limit { bytes: max_store_bytes, grace: UPLOAD_GRACE, remedy })
                .await?;
        let identity = Identity::load_or_make(&store).await?;
        let http = OptionFuture::from(http.map(listen_for_http)).await.transpose()?;
        let dashboard = match http.as_ref().map(|http| http.local_addr()).transpose()? {
            Some(address) => format!("http://{}", own_addresses(address).swap_remove(0)),
            None => format!("https://{}", listener.addresses.first().map_or("", String::as_str)),
        };
        let rentals = Rentals::load(renting, &store, identity.fingerprint()).await?;
        let cluster = Cluster::open(store, blobs, listener.addresses, embedded, rentals, pools).await?;
        check_blob_location(&cluster, url).await?;
        Ok(Self {
            cluster,
            listener: listener.socket,
            identity,
            data_dir,
            secret_prefix,
            http,
            dashboard,
            drafts,
            temporary_secrets: Vec::new(),
        })
    }

    pub fn local_address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub fn address_on_this_machine(&self) -> std::io::Result<String> {
        Ok(own_addresses(self.local_address()?).swap_remove(0))
    }

    pub fn token_files(&self) -> TokenFiles {
        TokenFiles {
            cluster: self.cluster.clone(),
            authority: self.identity.fingerprint(),
            data_dir: self.data_dir.clone(),
            dashboard: self.dashboard.clone(),
            secret_prefix: self.secret_prefix.clone(),
        }
    }

    /// A token that is valid for as long as this process serves.
    pub fn temporary_token(&mut self, role: Role) -> Token {
        let secret = self.cluster.secrets.create_temporary(role);
        let token = self.token_files().token(secret.secret.clone());
        self.temporary_secrets.push(secret);
        token
    }

    /// Dropping the future leaves the trainers running.
    pub async fn serve(self) -> Result<Infallible> {
        let tokens = self.token_files();
        let Self { cluster, listener, identity, http, drafts, temporary_secrets: _temporary_secrets, .. } =
            self;
        let _close_fleet = CloseFleetOnDrop(cluster.fleet.clone());
        for job in cluster.jobs.all().into_iter().filter(|job| !cluster.embedded && !job.state().is_at_rest())
        {
            if let Some(job_lock) = job.acquire().await {
                supervise::spawn(&cluster, job, job_lock);
            }
        }
        let drafts = Arc::new(Drafts::new(cluster.clone(), drafts));
        let plain_routes = web::router(tokens.clone(), drafts.clone(), false);
        let routes = web::router(tokens.clone(), drafts, true).fallback_service(rpc::router(tokens)?);
        let serving = Server::builder()
            .tls_config(ServerTlsConfig::new().identity(identity.for_tls()).timeout(Duration::from_secs(20)))?
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            // Keepalives detect a client that vanished without closing its connection.
            .http2_keepalive_interval(Some(Duration::from_secs(5)))
            .http2_keepalive_timeout(Some(Duration::from_secs(20)))
            .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
            .add_routes(routes.into())
            .serve_with_incoming(
                TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?).with_nodelay(Some(true)),
            );
        tokio::select! {
            outcome = serving => Err(outcome.map_or_else(Into::into, |()| anyhow!("the listener has closed"))),
            never = dispatch::run(cluster.clone()) => Ok(never),
            Err(error) = serve_plain_http(http, plain_routes) => Err(error),
            never = renting::run(cluster.clone()) => Ok(never),
            never = gc::run_periodically(&cluster) => Ok(never),
        }
    }
}

async fn listen_for_http(address: SocketAddr) -> Result<tokio::net::TcpListener> {
    let bound = tokio::net::TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address}; choose another with --http"))
}

async fn serve_plain_http(listener: Option<tokio::net::TcpListener>, routes: axum::Router) -> Result<()> {
    let Some(listener) = listener else { return Ok(()) };
    tracing::info!("the dashboard is also at http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes).await?)
}

/// Refuses a changed `--blobs` unless the blobs have been copied there.
async fn check_blob_location(cluster: &Cluster, url: String) -> Result<()> {
    let before = cluster.store.get::<String>(key::BLOBS_URL).await?.unwrap_or_default();
    if before == url {
        return Ok(());
    }
    let is_there = |job: &Arc<crate::jobs::Job>| job.manifest().is_ok_and(|blob| cluster.blobs.holds(&blob));
    let place = if before.is_empty() { "`blobs` in the data folder" } else { &before };
    ensure!(
        cluster.jobs.all().iter().all(is_there),
        "this cluster's blobs are in {place}; give the same --blobs as before, or copy them to the new place first"
    );
    cluster.store.write(Batch::default().put(key::BLOBS_URL, &url)).await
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
