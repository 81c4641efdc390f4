//! A coordinator's lease, which must outlast any one frozen etcd member.
//!
//! A frozen etcd leader threatens it twice. Its followers forward renewals to it, so for a while calls hang on
//! every member; renewals therefore go to several members at once. And when it thaws, it revokes the leases that
//! seem to it to have expired, although its successor has renewed them (etcd-io/etcd#15247). The coordinator's
//! keys therefore move to a new lease, which that member has never seen, after each of etcd's elections.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::Result;
use etcd_client::{Client, Compare, CompareOp, Error, PutOptions, Txn, TxnOp};
use futures::future::select_all;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::Code;

use super::members::Members;
use super::{COORDINATORS, LEADER, SHORT_TIMEOUT};

/// Long enough for etcd to elect a leader of its own.
pub(super) const TTL: Duration = Duration::from_secs(5);
pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a renewal waits for one member before it asks the next as well.
const HEDGE_DELAY: Duration = Duration::from_millis(250);

/// The lease holds the key with the coordinator's addresses and, while the coordinator leads, the key
/// `leader`.
#[derive(Clone)]
pub(super) struct Lease {
    /// The id of the first lease. It names the coordinator until the lease is lost.
    pub name: i64,
    id: Arc<AtomicI64>,
    key: String,
    granted: Instant,
    /// etcd's Raft term when the lease was granted.
    term: u64,
}

impl Lease {
    pub async fn grant(mut client: Client, members: &Members, addresses: &[String]) -> Result<Self, Error> {
        let granted = Instant::now();
        let answer = client.lease_grant(TTL.as_secs() as i64, None).await?;
        let (name, term) = (answer.id(), answer.header().map_or(0, |header| header.raft_term()));
        let key = members.key(&format!("{COORDINATORS}{name:x}"));
        client.put(&*key, addresses.join("\n"), Some(PutOptions::new().with_lease(name))).await?;
        Ok(Self { name, id: Arc::new(name.into()), key, granted, term })
    }

    pub fn id(&self) -> i64 {
        self.id.load(Ordering::Relaxed)
    }

    /// True in a transaction unless the lease with this id has been lost or replaced.
    pub fn is_current(&self, id: i64) -> Compare {
        Compare::lease(&*self.key, CompareOp::Equal, id)
    }

    pub async fn revoke(&self, members: &Members) {
        let revoke = |mut client: Client| async move {
            match client.lease_revoke(self.id()).await {
                Err(Error::GRpcStatus(status)) if status.code() == Code::NotFound => Ok(()),
                answer => answer.map(drop),
            }
        };
        let _ = timeout(2 * SHORT_TIMEOUT, members.call_with_retry(SHORT_TIMEOUT, revoke)).await;
    }

    /// Ends when the lease may have run out. It counts from before each call, so it is never late.
    pub async fn renew_until_lost(&self, members: &Members) {
        let (mut each, mut renewed, mut known_term) = (members.each(), self.granted, self.term);
        loop {
            let attempts = each.iter().zip(0..).map(|(member, position)| {
                Box::pin(async move {
                    sleep(position * HEDGE_DELAY).await;
                    member.call_with_retry(SHORT_TIMEOUT, |client| self.renew(client)).await
                })
            });
            let Ok((Ok(Some((asked, term))), fastest, others)) =
                timeout_at(renewed + TTL, select_all(attempts)).await
            else {
                return;
            };
            drop(others);
            each.swap(0, fastest);
            renewed = asked;
            if term > known_term {
                let Ok(Ok(())) = timeout_at(renewed + TTL, self.replace(&each[0])).await else { return };
                known_term = term;
            }
            sleep(RENEWAL_INTERVAL).await;
        }
    }

    /// Returns when it asked, and etcd's term; or `None` if the lease is gone.
    async fn renew(&self, mut client: Client) -> Result<Option<(Instant, u64)>, Error> {
        let (asked, id) = (Instant::now(), self.id());
        let renewal = client.lease_keep_alive(id).await;
        // A deposed etcd leader answers renewals from its own stale state. It cannot answer a read in that way.
        let found = client.get(&*self.key, None).await?;
        if found.kvs().first().is_none_or(|entry| entry.lease() != id) {
            return Ok(None);
        }
        renewal.map(|_| Some((asked, found.header().map_or(0, |header| header.raft_term()))))
    }

    async fn replace(&self, member: &Members) -> Result<()> {
        let grant = |mut client: Client| async move { client.lease_grant(TTL.as_secs() as i64, None).await };
        let (old, new) = (self.id(), member.call_with_retry(SHORT_TIMEOUT, grant).await?.id());
        let hand_over = |key: &str| {
            let put = TxnOp::put(key, "", Some(PutOptions::new().with_lease(new).with_ignore_value()));
            TxnOp::txn(Txn::new().when([Compare::lease(key, CompareOp::Equal, old)]).and_then([put]))
        };
        let both = &Txn::new().and_then([hand_over(&self.key), hand_over(&member.key(LEADER))]);
        member
            .call_with_retry(SHORT_TIMEOUT, |mut client| async move { client.txn(both.clone()).await })
            .await?;
        self.id.store(new, Ordering::Relaxed);
        Ok(())
    }
}
