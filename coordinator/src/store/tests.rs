//! One suite for both stores, then what is peculiar to each. The etcd is a real one.

use coord_proto::v1::{self, LossHistory, ResultFile};
use coord_test_servers::{Etcd, signal, wait_for};
use futures::future::join_all;

use super::format::FORMAT;
use super::*;

/// A store's location, which can be opened again as a restarted coordinator would.
enum Location {
    File(tempfile::TempDir),
    Etcd(Etcd, Option<Candidate>),
}

async fn elect(etcd: &Etcd) -> Candidate {
    let config = EtcdConfig { urls: etcd.urls.clone(), prefix: "/coord".into(), ..Default::default() };
    let candidate = Candidate::register(config, &[]).await.unwrap();
    let renewing = candidate.clone();
    tokio::spawn(async move { renewing.renew_until_lost().await });
    candidate.campaign().await.unwrap();
    candidate
}

impl Location {
    fn file() -> Self {
        Self::File(tempfile::tempdir().unwrap())
    }

    fn etcd() -> Self {
        Self::Etcd(Etcd::start(1), None)
    }

    async fn open(&mut self) -> Result<Store> {
        match self {
            Self::File(folder) => Store::in_file(&folder.path().join("store")).await,
            Self::Etcd(etcd, leader) => {
                if let Some(old) = leader.take() {
                    old.resign().await;
                }
                leader.insert(elect(etcd).await).store().await
            }
        }
    }
}

macro_rules! on_both {
    ($($case:ident),*) => {$(
        mod $case {
            #[tokio::test]
            async fn in_a_file() {
                super::$case(super::Location::file()).await;
            }

            #[tokio::test]
            async fn in_etcd() {
                super::$case(super::Location::etcd()).await;
            }
        }
    )*};
}

on_both!(
    changes_keep_their_order_and_outlast_a_restart,
    a_batch_of_any_size_is_written,
    a_newer_format_is_refused
);

async fn keys(store: &Store, prefix: &str, first: &str) -> Vec<String> {
    store.scan::<u32>(prefix, first).await.unwrap().into_iter().map(|(key, _)| key).collect()
}

async fn changes_keep_their_order_and_outlast_a_restart(mut location: Location) {
    let store = location.open().await.unwrap();
    let batch = ["a/1", "a/2", "a/3", "ab", "b/1", "b/2"]
        .into_iter()
        .fold(Batch::default(), |batch, key| batch.put(key, &1u32));
    store.write(batch.delete("a/2".into()).delete_under("b/".into()).put("b/2", &2u32)).await.unwrap();
    let counts: Vec<_> =
        (0..300u32).map(|count| store.write(Batch::default().put("count", &count))).collect();
    // Each write is queued when it is first polled, and this many are polled in order.
    join_all(counts).await.into_iter().for_each(Result::unwrap);
    drop(store);

    let store = location.open().await.unwrap();
    assert_eq!(keys(&store, "a/", "a/").await, ["a/1", "a/3"]);
    assert_eq!(keys(&store, "a/", "a/2").await, ["a/3"]);
    assert_eq!(keys(&store, "b/", "b/").await, ["b/2"]);
    assert_eq!([store.get("count").await.unwrap(), store.get("a").await.unwrap()], [Some(299u32), None]);
}

async fn a_batch_of_any_size_is_written(mut location: Location) {
    let (store, value) = (location.open().await.unwrap(), vec![7u8; 20_000]);
    store
        .write((0..1200).fold(Batch::default(), |batch, at| batch.put(key::nth("big/", at), &value)))
        .await
        .unwrap();
    store
        .write((0..1200).fold(Batch::default(), |batch, at| batch.put(key::nth("small/", at), &1u32)))
        .await
        .unwrap();
    let read = store.scan::<Vec<u8>>("big/", "big/").await.unwrap();
    assert!(read.into_iter().eq((0..1200).map(|at| (key::nth("big/", at), value.clone()))));
    assert_eq!(keys(&store, "small/", "small/").await.len(), 1200);
}

async fn a_newer_format_is_refused(mut location: Location) {
    location.open().await.unwrap().write(Batch::default().put(key::FORMAT, &(FORMAT + 1))).await.unwrap();
    assert!(location.open().await.err().unwrap().to_string().ends_with("upgrade coord"));
}

#[tokio::test]
async fn a_file_that_is_in_use_is_refused() {
    let mut location = Location::file();
    let _store = location.open().await.unwrap();
    assert!(location.open().await.err().unwrap().to_string().starts_with("another coord is using"));
}

#[tokio::test]
async fn a_file_of_format_1_opens_whole() {
    let mut location = Location::file();
    let files = ["b", "a"].map(|path| ResultFile { path: path.into(), ..Default::default() });
    let job = v1::Job { id: "old".into(), step: 3000, files: files.clone().into(), ..Default::default() };
    let history = LossHistory { loss: (0..3000).map(|step| step as f32).collect(), ..Default::default() };
    let batch = Batch::default().put("jobs/old", &JobRecord { job: job.clone(), ..Default::default() });
    location
        .open()
        .await
        .unwrap()
        .write(batch.put("loss/old", &history).put(key::FORMAT, &1u32))
        .await
        .unwrap();

    let (store, folder) = (location.open().await.unwrap(), tempfile::tempdir().unwrap());
    let limit = coord_blobs::Limit { bytes: 0, grace: Default::default(), remedy: "" };
    let blobs =
        coord_blobs::BlobStore::open(coord_blobs::BlobFolder::open(folder.path()).unwrap(), None, limit);
    let jobs = crate::jobs::Jobs::load(&store, &blobs.await.unwrap().into()).await.unwrap();
    assert_eq!(jobs.all()[0].status(), job);
    assert_eq!(jobs.all()[0].loss_history().await.unwrap().loss, history.loss);
}

#[tokio::test]
async fn a_leader_that_has_been_replaced_cannot_write() {
    let mut location = Location::etcd();
    let (old, new) = (location.open().await.unwrap(), location.open().await.unwrap());
    new.write(Batch::default().put("key", &2u32)).await.unwrap();
    for batch in [Batch::default().put("key", &1u32), Batch::default()] {
        assert_eq!(old.write(batch).await.unwrap_err().to_string(), "another coordinator has taken over");
    }
    assert_eq!(new.get("key").await.unwrap(), Some(2u32));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_leader_stays_when_etcds_own_freezes_and_revokes_what_it_knew_on_thawing() {
    let etcd = Etcd::start(3);
    let store = elect(&etcd).await.store().await.unwrap();
    let frozen = etcd.leader();
    let control = |line: &str| etcd.control_through(&etcd.urls[(frozen + 1) % 3], line).ok();
    let holder = || {
        let found: serde_json::Value =
            serde_json::from_str(&control("--command-timeout=1s get /coord/leader -w json")?).unwrap();
        Some(
            ["create_revision", "lease"]
                .map(|key| found["kvs"][0][key].as_i64().expect("no coordinator leads")),
        )
    };
    let [claimed, first] = wait_for("the leader's key", holder);

    signal(etcd.members[frozen].id(), "STOP");
    wait_for("another lease", || holder().filter(|&[_, lease]| lease != first));
    // The frozen member revokes a lease that it has seen expire, as the others have by now.
    wait_for("the first lease to expire", || {
        control(&format!("lease timetolive {first:x}")).filter(|said| said.contains("expired"))
    });
    signal(etcd.members[frozen].id(), "CONT");
    wait_for("the frozen member", || etcd.control_through(&etcd.urls[frozen], "endpoint health").ok());

    store.write(Batch::default().put("key", &1u32)).await.unwrap();
    assert_eq!(wait_for("the leader's key", holder)[0], claimed);
}

#[tokio::test]
async fn old_values_are_compacted_away() {
    let mut location = Location::etcd();
    let store = location.open().await.unwrap();
    let Location::Etcd(etcd, _) = &location else { unreachable!() };
    etcd.control("get key --rev=1").unwrap();
    for turn in 0..40 {
        store.write(Batch::default().put("key", &vec![turn; 1_000_000])).await.unwrap();
    }
    assert!(etcd.control("get key --rev=1").unwrap_err().contains("compacted"));
}
