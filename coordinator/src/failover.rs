//! Several coordinators on one etcd. One leads, and the others stand by to take over its trainers.

use std::convert::Infallible;
use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::server::{CloseFleetOnDrop, Config, Coordinator, Listener, STORE_FILE};
use crate::store::{Candidate, EtcdConfig};

const ADDRESS_POLL: Duration = Duration::from_secs(1);
const ARCHIVE_RETRY_DELAY: Duration = Duration::from_secs(2);

/// Serves whenever this coordinator is elected, until `stop` completes.
pub async fn serve_with_etcd(config: Config, etcd: EtcdConfig, stop: impl Future<Output = ()>) -> Result<()> {
    let archive =
        config.archive.as_ref().context("--etcd needs --blobs, which every coordinator can reach")?;
    ensure!(
        !config.data_dir.join(STORE_FILE).exists(),
        "{} holds the cluster of a coordinator without etcd; move it with `coord migrate`, or choose another --data-dir",
        config.data_dir.display()
    );
    archive.check().await?;
    let listener = Listener::open(&config)?;
    let mut candidate = Candidate::register(etcd, &listener.addresses).await?;
    tracing::info!("listening on {}", listener.socket.local_addr()?);
    let turns = async {
        loop {
            let lead = async {
                tracing::info!("standing by");
                tokio::select! { won = candidate.campaign() => won?, never = hang_up(&listener.socket) => never? };
                serve_as_leader(config.clone(), listener.try_clone()?, candidate.clone()).await
            };
            tokio::select! {
                biased;
                () = candidate.renew_until_lost() => tracing::warn!("etcd has not renewed this coordinator's lease"),
                Err(error) = lead => {
                    // Another coordinator may be able to reach the object store.
                    ensure!(matches!(error.downcast_ref(), Some(coord_blobs::FolderError::Archive { .. })), error);
                    tracing::warn!("{error:#}");
                    candidate.resign().await;
                    tokio::time::sleep(ARCHIVE_RETRY_DELAY).await;
                }
            }
            tokio::select! { entered = candidate.register_again(&listener.addresses) => entered?, never = hang_up(&listener.socket) => never? };
        }
    };
    let outcome = tokio::select! { outcome = turns => outcome, () = stop => Ok(()) };
    candidate.resign().await;
    outcome
}

/// Accepts and closes connections, so that clients of a standby move on to the next address.
async fn hang_up(listener: &TcpListener) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener.try_clone()?)?;
    loop {
        if listener.accept().await.is_err() {
            tokio::time::sleep(ADDRESS_POLL).await;
        }
    }
}

/// Each period of leadership has its own runtime, so that none of its tasks or connections can outlive it.
struct LeaderRuntime(Option<Runtime>);

impl Drop for LeaderRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn serve_as_leader(config: Config, listener: Listener, candidate: Candidate) -> Result<Infallible> {
    let mut leader_runtime = LeaderRuntime(None);
    let runtime = leader_runtime.0.insert(Runtime::new()?);
    let (opened, cluster) = oneshot::channel();
    let serving = runtime.spawn(async move {
        let own = listener.addresses.clone();
        let coordinator = Coordinator::with_store(candidate.store().await?, config, listener).await?;
        let (cluster, tokens) = (coordinator.cluster.clone(), coordinator.token_files());
        let publish = async || {
            let mut addresses = own.clone();
            for address in candidate.addresses().await? {
                addresses.extend(Some(address).filter(|address| !addresses.contains(address)));
            }
            anyhow::Ok(cluster.addresses.send_if_modified(|old| std::mem::replace(old, addresses) != *old))
        };
        publish().await?;
        tokens.write().await?;
        opened
            .send(CloseFleetOnDrop(cluster.fleet.clone()))
            .ok()
            .context("this coordinator no longer leads")?;
        tracing::info!("leading the cluster");
        let keep_publishing = async {
            loop {
                tokio::time::sleep(ADDRESS_POLL).await;
                if publish().await?
                    && let Err(error) = tokens.write().await
                {
                    tracing::warn!("{error:#}");
                }
            }
        };
        tokio::select! { outcome = coordinator.serve() => outcome, outcome = keep_publishing => outcome }
    });
    // This is dropped before the runtime, whose tasks would otherwise kill their trainers as they end.
    let _close_fleet = cluster.await;
    serving.await?
}
