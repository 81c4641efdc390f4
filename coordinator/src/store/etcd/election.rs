//! Leader election. The coordinator whose lease holds the key `leader` leads. The key is polled, since a
//! watch could fall behind a compaction.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use etcd_client::{Client, Compare, CompareOp, GetOptions, PutOptions, Txn, TxnOp};
use tokio::time::sleep;

use super::lease::{Lease, RENEWAL_INTERVAL, TTL};
use super::members::Members;
use super::{COORDINATORS, EtcdConfig, EtcdStore, FENCE, LEADER, SHORT_TIMEOUT, fence_value};
use crate::store::{Backend, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A coordinator that etcd knows to be alive, for as long as its lease is renewed.
#[derive(Clone)]
pub struct Candidate {
    members: Arc<Members>,
    lease: Lease,
}

impl Candidate {
    /// Fails unless etcd can be used now. `addresses` go into every token.
    pub async fn register(config: EtcdConfig, addresses: &[String]) -> Result<Self> {
        let members = Arc::new(Members::new(config)?);
        let mut tries = 2 * members.count();
        loop {
            tries -= 1;
            match members.try_once(TTL, |client| Lease::grant(client, &members, addresses)).await {
                Ok(lease) => return Ok(Self { members, lease }),
                Err(error) if tries == 0 => return Err(members.explain(&error)),
                Err(_) => sleep(RENEWAL_INTERVAL).await,
            }
        }
    }

    /// Gives up the lease, so that the next leader need not wait for it to run out.
    pub async fn resign(&self) {
        self.lease.revoke(&self.members).await;
    }

    /// Resigns and registers again, retrying for as long as etcd is unreachable.
    pub async fn register_again(&mut self, addresses: &[String]) -> Result<()> {
        self.resign().await;
        let members = &self.members;
        self.lease =
            members.call_with_retry(SHORT_TIMEOUT, |client| Lease::grant(client, members, addresses)).await?;
        Ok(())
    }

    /// Ends when the lease may have run out.
    pub async fn renew_until_lost(&self) {
        self.lease.renew_until_lost(&self.members).await;
    }

    /// Returns when this coordinator leads, and no earlier leader can write any more.
    pub async fn campaign(&self) -> Result<()> {
        let leader = &self.members.key(LEADER);
        loop {
            let look = |mut client: Client| async move { client.get(&**leader, None).await };
            let (found, lease) = (self.members.call_with_retry(SHORT_TIMEOUT, look).await?, self.lease.id());
            let has_claimed = match found.kvs().first() {
                Some(holder) if holder.lease() == lease => return Ok(()),
                Some(_) => false,
                None => {
                    let is_vacant = Compare::version(&**leader, CompareOp::Equal, 0);
                    let claim = &Txn::new().when([is_vacant, self.lease.is_current(lease)]).and_then([
                        TxnOp::put(&**leader, "", Some(PutOptions::new().with_lease(lease))),
                        TxnOp::put(self.members.key(FENCE), fence_value(self.lease.name, 0), None),
                    ]);
                    let send = |mut client: Client| async move { client.txn(claim.clone()).await };
                    self.members.call_with_retry(SHORT_TIMEOUT, send).await?.succeeded()
                }
            };
            if !has_claimed {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Opens the store. Call this once for each campaign that was won.
    pub async fn store(&self) -> Result<Store> {
        Store::open(
            Backend::Etcd(EtcdStore::new(self.members.clone(), self.lease.name)),
            &self.members.name(),
        )
        .await
    }

    /// The addresses of every live coordinator.
    pub async fn addresses(&self) -> Result<Vec<String>> {
        let list = |mut client: Client| async move {
            client.get(self.members.key(COORDINATORS), Some(GetOptions::new().with_prefix())).await
        };
        let listed = self.members.call_with_retry(SHORT_TIMEOUT, list).await?;
        let lines = listed.kvs().iter().flat_map(|entry| entry.value_str().unwrap_or_default().lines());
        Ok(lines.map(str::to_owned).collect())
    }
}
