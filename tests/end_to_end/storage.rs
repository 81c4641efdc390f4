//! Stores and caches stay within their limits.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use coord_blobs::{Blob, Remote};
use coord_proto::v1::PutRequest;
use coord_test_servers::{Etcd, S3};

use crate::on_both_stores;
use crate::support::{Cluster, Daemon, ENDLESS, TestDir, wait_for};

on_both_stores!(only_the_last_checkpoints_are_kept_and_rm_deletes_what_a_job_made);

fn stored_blobs(cluster: &Cluster) -> usize {
    match &cluster.etcd {
        Some((_, s3)) => s3.objects().len(),
        None => fs::read_dir(cluster.dir.path("server/blobs")).unwrap().count(),
    }
}

fn only_the_last_checkpoints_are_kept_and_rm_deletes_what_a_job_made(mut cluster: Cluster) {
    let _agent = cluster.agent("rig", "--duty 25%");
    let job = cluster.detach("job", &format!("{ENDLESS}[checkpoint]\nevery = \"1s\"\nkeep = 2"));
    wait_for("four checkpoints", || {
        (cluster.logs(&job).matches("saved a checkpoint").count() >= 4).then_some(())
    });
    cluster.coord("rm job").failed(2, &["is running", "cancel or pause it first"]);
    cluster.coord("pause job").succeeded();
    assert_eq!(["server/blobs", "rig/blobs"].map(|folder| cluster.dir.checkpoints(folder).len()), [2, 0]);

    let (before, follower) = (stored_blobs(&cluster), cluster.start_coord("logs job --follow"));
    wait_for("the follower", || follower.stdout().contains("paused at").then_some(()));
    cluster.coord("rm job").succeeded();
    follower.finish().succeeded();
    assert_eq!(stored_blobs(&cluster), before - 3, "two checkpoints and the model of the pause");
    cluster.restart(0);
    cluster.coord("status job").failed(2, &["no job `job`"]);
    if let Some((etcd, _)) = &cluster.etcd {
        assert!(!etcd.control("get --prefix --keys-only /coord/").unwrap().contains(&job));
    }
}

/// Writes a blob that no job needs, last used two hours ago.
fn unused_blob(dir: &TestDir, folder: &str, mebibytes: usize) -> std::path::PathBuf {
    let bytes = vec![0; mebibytes << 20];
    let name = format!("{folder}/{}", coord_blobs::Digest::of(&bytes));
    dir.write(&name, bytes);
    let earlier = std::time::SystemTime::now() - std::time::Duration::from_secs(7200);
    fs::File::open(dir.path(&name)).unwrap().set_modified(earlier).unwrap();
    dir.path(&name)
}

#[test]
fn limits_evict_what_no_job_needs_and_refuse_what_does_not_fit() {
    let dir = TestDir::new();
    let unused = ["server/blobs", "rig/blobs"].map(|folder| unused_blob(&dir, folder, 30));
    let mut cluster = Cluster::at(dir, &coord_test_servers::own_loopback().to_string(), "--max-store 1MiB");
    cluster.dir.job("job", "steps = 2");
    cluster.coord("submit job.toml").failed(1, &["limit of 1.0 MiB", "raise --max-store"]);

    cluster.options = "--max-store 32MiB".into();
    cluster.restart(0);
    let small = cluster.agent("small", "--max-cache 1MiB");
    cluster.coord("submit job.toml").failed(1, &["small/cpu", "raise the agent's --max-cache"]);
    drop(small);
    let _agent = cluster.agent("rig", "--max-cache 32MiB");
    cluster.coord("resume job").succeeded();
    cluster.fetch_when_done("job");
    assert!(unused.iter().all(|path| !path.exists()));
}

#[test]
fn results_wait_for_room_in_a_full_store_and_no_jobs_files_are_evicted() {
    let mut cluster = Cluster::start();
    let _agent = cluster.agent("rig", "");
    cluster.fetch_when_done(&cluster.detach("first", "steps = 2"));
    let job = cluster.detach("job", ENDLESS);
    cluster.wait_for_step(&job, 1);
    cluster.coord("pause job").succeeded();
    cluster.coord("drain rig").succeeded();
    cluster.coord(&format!("resume job --steps {}", cluster.step(&job) + 1)).succeeded();

    let blobs = || fs::read_dir(cluster.dir.path("server/blobs")).unwrap().map(|entry| entry.unwrap().path());
    let long_ago = std::time::SystemTime::now() - std::time::Duration::from_secs(100 * 24 * 3600);
    blobs().for_each(|path| fs::File::open(path).unwrap().set_modified(long_ago).unwrap());
    let used: u64 = blobs().map(|path| path.metadata().unwrap().len()).sum();
    cluster.options = format!("--max-store {}B", used + 100_000);
    cluster.restart(0);
    wait_for("the agent", || (cluster.coord("drain rig --undo").code == Some(0)).then_some(()));
    cluster.wait_for_log(&job, "remove old jobs with `coord rm`");

    cluster.coord("fetch first --out again").succeeded();
    cluster.options.clear();
    cluster.restart(0);
    cluster.fetch_when_done(&job);
}

#[tokio::test]
async fn a_blob_of_several_parts_comes_back_from_s3_when_the_copy_is_damaged() {
    let cluster = Cluster::with_etcd(1, 1);
    let (dir, bytes) = (&cluster.dir, Vec::from_iter((0..40_000_000u32).map(|at| (at % 251) as u8)));
    let token = fs::read_to_string(dir.path("admin.token")).unwrap().parse().unwrap();
    let (remote, blob) = (Remote(coord_proto::connect(&token).await.unwrap()), Blob::of(&bytes));
    dir.write("sent", &bytes);
    remote.upload(vec![(blob, dir.path("sent"))], &|_, _| ()).await.unwrap();

    dir.write(&format!("server/blobs/{}", blob.sha256), vec![0; bytes.len()]);
    remote.download(&blob, &dir.path("received"), &|_, _| ()).await.unwrap();
    assert!(fs::read(dir.path("received")).unwrap() == bytes);
}

#[tokio::test]
async fn an_upload_to_s3_may_take_longer_than_the_read_timeout() {
    let mut cluster = Cluster::with_etcd(1, 1);
    let address = cluster
        .etcd
        .as_ref()
        .unwrap()
        .1
        .variables()
        .into_iter()
        .find(|(name, _)| name.contains("ENDPOINT"))
        .unwrap()
        .1;
    // Passes requests on at 400 kB/s, and answers at once.
    let slow = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", slow.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in slow.incoming().flatten() {
            let mut server = TcpStream::connect(address.trim_start_matches("http://")).unwrap();
            let (mut answers, mut back) = (server.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut answers, &mut back));
            std::thread::spawn(move || {
                let mut piece = [0; 40_000];
                while let Ok(count @ 1..) = client.read(&mut piece)
                    && server.write_all(&piece[..count]).is_ok()
                {
                    std::thread::sleep(Duration::from_micros(count as u64 * 5 / 2));
                }
            });
        }
    });
    cluster.coordinators[0].process = None;
    let mut serve = Daemon::start(
        cluster.serve_command(0).env("AWS_ENDPOINT_URL", endpoint).env("AWS_READ_TIMEOUT", "3s"),
    );
    serve.wait_for_stderr("leading the cluster");

    let (dir, bytes) = (&cluster.dir, vec![7; 2_400_000]);
    let token = fs::read_to_string(dir.path("admin.token")).unwrap().parse().unwrap();
    let put = PutRequest { blob: Some(Blob::of(&bytes).into()), offset: 0, data: bytes.into() };
    coord_proto::connect(&token).await.unwrap().blobs().put(tokio_stream::once(put)).await.unwrap();
}

#[test]
fn a_cluster_moves_into_etcd_with_its_jobs_and_tokens() {
    let mut cluster = Cluster::start();
    let _agent = cluster.agent("rig", "--duty 25%");
    cluster.fetch_when_done(&cluster.detach("done", "steps = 2"));
    let job = cluster.detach("job", ENDLESS);
    cluster.wait_for_progress(&job);
    cluster.coord("pause job").succeeded();
    let state = |cluster: &Cluster| {
        ["jobs --json", "token list --json", "logs job"].map(|line| cluster.coord(line).succeeded().stdout)
    };
    let (before, (etcd, s3)) = (state(&cluster), (Etcd::start(1), S3::start()));
    let migrate = |cluster: &Cluster, folder: &str| {
        let line = format!("migrate --data-dir {folder} --etcd {} --blobs {}", etcd.urls[0], S3::URL);
        Daemon::start(cluster.dir.command(&line).envs(s3.variables())).finish()
    };
    migrate(&cluster, "server").failed(1, &["another coord is using", "stop it"]);
    cluster.coordinators[0].process = None;
    migrate(&cluster, "server").succeeded();
    migrate(&cluster, "server").failed(1, &["has moved already"]);
    Daemon::start(&mut cluster.serve_command(0)).finish().failed(1, &["has moved into etcd"]);
    cluster.dir.start("serve --listen 127.0.0.1:0 --data-dir other").wait_for_stderr("listening on");
    migrate(&cluster, "other").failed(1, &["another cluster", "--etcd-prefix"]);

    // Nothing of the old data folder is needed any more.
    for role in ["admin", "agent"] {
        fs::copy(
            cluster.dir.path(&format!("server/{role}.token")),
            cluster.dir.path(&format!("{role}.token")),
        )
        .unwrap();
    }
    fs::remove_dir_all(cluster.dir.path("server")).unwrap();
    cluster.etcd = Some((etcd, s3));
    cluster.restart(0);
    cluster.coordinators[0].process().wait_for_stderr("leading the cluster");
    let after = state(&cluster);
    assert_eq!([&after[0], &after[2]], [&before[0], &before[2]]);
    assert!(before[1].lines().all(|line| after[1].contains(line.trim_end_matches(','))));
    cluster.coord("fetch done --out again").succeeded();
    cluster.coord("resume job").succeeded();
    cluster.wait_for_progress(&job);
    cluster.assert_agrees("job");
}
