//! Records in etcd. A lease alone cannot stop a deposed leader, so every write is conditional on the key
//! `fence`, which a new leader overwrites. The fence also counts the writes, so that one which timed out and
//! arrives late cannot undo a newer one.

mod election;
mod lease;
mod members;

use std::collections::HashSet;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub use election::Candidate;
use etcd_client::{Client, Compare, CompareOp, DeleteOptions, GetOptions, Txn, TxnOp, TxnOpResponse};
pub use members::EtcdConfig;
use members::{Members, compaction_warning};
use tokio::sync::Mutex;

use super::Change;

const LEADER: &str = "leader";
const COORDINATORS: &str = "coordinators/";
const FENCE: &str = "fence";
const RECORDS: &str = "records/";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout of calls that must be retried on another member before the lease expires.
const SHORT_TIMEOUT: Duration = Duration::from_millis(1500);
/// etcd takes 128 operations and 1.5 MiB in a request, and one operation is the fence's.
const TRANSACTION_LIMITS: (usize, usize) = (127, 1 << 20);
const PAGE: i64 = 500;
/// The time and the written bytes after which to compact. etcd keeps every old value until then, and turns
/// read-only at its quota.
const COMPACT_AFTER: (Duration, usize) = (Duration::from_secs(300), 32 << 20);

fn fence_value(lease: i64, writes: u64) -> String {
    format!("{lease:x}/{writes}")
}

pub struct EtcdStore {
    members: Arc<Members>,
    lease: i64,
    writer: Mutex<Writer>,
    has_warned: Once,
}

struct Writer {
    writes: u64,
    /// The revision that the next compaction goes up to, its time, and the bytes written since.
    mark: Option<(i64, Instant, usize)>,
}

impl EtcdStore {
    fn new(members: Arc<Members>, lease: i64) -> Self {
        Self { members, lease, writer: Mutex::new(Writer { writes: 0, mark: None }), has_warned: Once::new() }
    }

    fn key(&self, key: &str) -> String {
        self.members.key(&format!("{RECORDS}{key}"))
    }

    pub(super) async fn write(&self, changes: Vec<Change>) -> Result<()> {
        let mut writer = self.writer.lock().await;
        for changes in transactions(changes) {
            let bytes: usize = changes.iter().map(size).sum();
            let revision = self.commit(changes, &mut writer.writes).await?;
            let (marked, since, written) = writer.mark.get_or_insert((revision, Instant::now(), 0));
            *written += bytes;
            if since.elapsed() > COMPACT_AFTER.0 || *written > COMPACT_AFTER.1 {
                self.compact(*marked).await;
                writer.mark = Some((revision, Instant::now(), 0));
            }
        }
        Ok(())
    }

    async fn commit(&self, changes: Vec<Change>, writes: &mut u64) -> Result<i64> {
        let operation = |change| match change {
            Change::Put(key, value) => TxnOp::put(self.key(&key), value, None),
            Change::Delete(key) => TxnOp::delete(self.key(&key), None),
            Change::DeleteUnder(prefix) => {
                TxnOp::delete(self.key(&prefix), Some(DeleteOptions::new().with_prefix()))
            }
        };
        let operations: Vec<_> = changes.into_iter().map(operation).collect();
        loop {
            let (fence, next) = (self.members.key(FENCE), fence_value(self.lease, *writes + 1));
            let transaction = &Txn::new()
                .when([Compare::value(&*fence, CompareOp::Equal, fence_value(self.lease, *writes))])
                .and_then([&operations[..], &[TxnOp::put(&*fence, &*next, None)]].concat())
                .or_else([TxnOp::get(fence, None)]);
            let send = |mut client: Client| async move { client.txn(transaction.clone()).await };
            let answer = self.members.call_with_retry(CALL_TIMEOUT, send).await?;
            if answer.succeeded() {
                *writes += 1;
                return Ok(answer.header().map_or(0, |header| header.revision()));
            }
            // A call whose answer was lost has been carried out. It may have been an earlier
            // write's, and making this one twice does no harm.
            let is_own = matches!(&answer.op_responses()[..], [TxnOpResponse::Get(found)]
                if found.kvs().first().is_some_and(|fence| fence.value() == next.as_bytes()));
            ensure!(is_own, "another coordinator has taken over");
            *writes += 1;
        }
    }

    /// No error stops the coordinator, since the operator's own compaction may have got further.
    async fn compact(&self, revision: i64) {
        let compact = |mut client: Client| async move { Ok(client.compact(revision, None).await) };
        if let Ok(Err(error)) = self.members.try_once(CALL_TIMEOUT, compact).await {
            match compaction_warning(&error) {
                Some(warning) => self.has_warned.call_once(|| tracing::warn!("{warning}")),
                None => tracing::debug!("etcd was not compacted: {error}"),
            }
        }
    }

    pub async fn range(&self, start: String, end: String) -> Result<Vec<(String, Vec<u8>)>> {
        let (mut start, skipped) = (self.key(&start), self.key("").len());
        let options = &GetOptions::new().with_range(self.key(&end)).with_limit(PAGE);
        let mut records = Vec::new();
        loop {
            let from = &start;
            let read = |client: Client| async move {
                client
                    .kv_client()
                    .max_decoding_message_size(usize::MAX)
                    .get(&**from, Some(options.clone()))
                    .await
            };
            let mut page = self.members.call_with_retry(CALL_TIMEOUT, read).await?;
            for (key, value) in page.take_kvs().into_iter().map(|entry| entry.into_key_value()) {
                start = String::from_utf8(key)?;
                records.push((start[skipped..].to_owned(), value));
            }
            if !page.more() {
                return Ok(records);
            }
            start.push('\0');
        }
    }
}

fn size(change: &Change) -> usize {
    match change {
        Change::Put(key, value) => key.len() + value.len(),
        Change::Delete(key) | Change::DeleteUnder(key) => key.len(),
    }
}

/// Splits changes, in order, into at least one transaction that etcd accepts: small enough, and
/// touching no key twice.
fn transactions(changes: Vec<Change>) -> Vec<Vec<Change>> {
    let (mut done, mut open) = (Vec::new(), Vec::new());
    let (mut keys, mut bytes) = (HashSet::new(), 0);
    for change in changes {
        let (Change::Put(key, _) | Change::Delete(key) | Change::DeleteUnder(key)) = &change;
        let is_range = |change: &Change| matches!(change, Change::DeleteUnder(_));
        let clashes =
            keys.contains(key) || open.last().is_some_and(|last| is_range(last) != is_range(&change));
        if !open.is_empty()
            && (clashes || open.len() == TRANSACTION_LIMITS.0 || bytes + size(&change) > TRANSACTION_LIMITS.1)
        {
            done.push(std::mem::take(&mut open));
            (keys, bytes) = (HashSet::new(), 0);
        }
        keys.insert(key.clone());
        bytes += size(&change);
        open.push(change);
    }
    done.push(open);
    done
}
