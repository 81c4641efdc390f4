//! Whoever's lease holds the key `leader` leads. The key is polled, which no compaction can upset.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use etcd_client::{Client, Compare, CompareOp, Error, GetOptions, PutOptions, Txn, TxnOp};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::members::Members;
use super::{EtcdConfig, EtcdStore, FENCE, fence_value};
use crate::store::{Backend, Store};

const LEADER: &str = "leader";
const COORDINATORS: &str = "coordinators/";
/// Long enough for etcd to elect a leader of its own.
const LEASE: Duration = Duration::from_secs(5);
const RENEWAL: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(200);
/// For calls that must be repeated elsewhere within a lease.
const HASTE: Duration = Duration::from_millis(1500);

/// A coordinator that etcd knows to be alive, for as long as its lease is renewed.
#[derive(Clone)]
pub struct Candidate {
    members: Arc<Members>,
    lease: i64,
    granted: Instant,
}

impl Candidate {
    /// Fails unless etcd can be used now. `addresses` go into every token.
    pub async fn enter(config: EtcdConfig, addresses: &[String]) -> Result<Self> {
        let members = Arc::new(Members::new(config)?);
        let mut tries = 2 * members.count();
        loop {
            tries -= 1;
            match members.try_once(LEASE, |client| register(client, &members, addresses)).await {
                Ok((lease, granted)) => return Ok(Self { members, lease, granted }),
                Err(error) if tries == 0 => return Err(members.explain(&error)),
                Err(_) => sleep(RENEWAL).await,
            }
        }
    }

    /// Gives up the lease, so that the next leader need not wait for it to run out.
    pub async fn withdraw(&self) {
        let revoke = |mut client: Client| async move { client.lease_revoke(self.lease).await };
        let _ = timeout(2 * HASTE, self.members.insist(HASTE, revoke)).await;
    }

    /// Withdraws and enters again, however long etcd is away.
    pub async fn enter_again(&mut self, addresses: &[String]) -> Result<()> {
        self.withdraw().await;
        let members = &self.members;
        (self.lease, self.granted) =
            members.insist(HASTE, |client| register(client, members, addresses)).await?;
        Ok(())
    }

    /// Ends when the lease may have run out. It counts from before each call, so it is never late.
    pub async fn renew_until_lost(&self) {
        let mut renewed = self.granted;
        loop {
            let renew = |mut client: Client| async move {
                let asked = Instant::now();
                match client.lease_keep_alive(self.lease).await {
                    Err(Error::LeaseKeepAliveError(_)) => Ok(None),
                    answer => answer.map(|_| Some(asked)),
                }
            };
            match timeout_at(renewed + LEASE, self.members.insist(HASTE, renew)).await {
                Ok(Ok(Some(asked))) => renewed = asked,
                _ => return,
            }
            sleep(RENEWAL).await;
        }
    }

    /// Returns when this coordinator leads, and no earlier leader can write any more.
    pub async fn campaign(&self) -> Result<()> {
        let leader = &self.members.key(LEADER);
        loop {
            let look = |mut client: Client| async move { client.get(&**leader, None).await };
            match self.members.insist(HASTE, look).await?.kvs().first() {
                Some(holder) if holder.lease() == self.lease => return Ok(()),
                Some(_) => sleep(POLL).await,
                None => {
                    let claim =
                        Txn::new().when([Compare::version(&**leader, CompareOp::Equal, 0)]).and_then([
                            TxnOp::put(&**leader, "", Some(PutOptions::new().with_lease(self.lease))),
                            TxnOp::put(self.members.key(FENCE), fence_value(self.lease, 0), None),
                        ]);
                    let claim = &claim;
                    self.members
                        .insist(HASTE, |mut client| async move { client.txn(claim.clone()).await })
                        .await?;
                }
            }
        }
    }

    /// Once for each campaign that was won.
    pub async fn store(&self) -> Result<Store> {
        Store::open(Backend::Etcd(EtcdStore::new(self.members.clone(), self.lease)), &self.members.name())
            .await
    }

    /// Those of every coordinator that is alive.
    pub async fn addresses(&self) -> Result<Vec<String>> {
        let list = |mut client: Client| async move {
            client.get(self.members.key(COORDINATORS), Some(GetOptions::new().with_prefix())).await
        };
        let listed = self.members.insist(HASTE, list).await?;
        let lines = listed.kvs().iter().flat_map(|entry| entry.value_str().unwrap_or_default().lines());
        Ok(lines.map(str::to_owned).collect())
    }
}

async fn register(
    mut client: Client,
    members: &Members,
    addresses: &[String],
) -> Result<(i64, Instant), Error> {
    let asked = Instant::now();
    let lease = client.lease_grant(LEASE.as_secs() as i64, None).await?.id();
    let key = members.key(&format!("{COORDINATORS}{lease:x}"));
    client.put(key, addresses.join("\n"), Some(PutOptions::new().with_lease(lease))).await?;
    Ok((lease, asked))
}
