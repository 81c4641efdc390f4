//! Network partitions and full disks. These tests need root: `make test-root`.

use std::fs;
use std::io::Write;

use crate::support::{Cleanup, Cluster, ENDLESS, Network, PAIR, TestDir, shell, wait_for};

#[test]
#[ignore = "needs root"]
fn a_job_survives_partitions_of_one_machine_of_all_and_between_workers() {
    let network = Network::new(3);
    let cluster = Cluster::at(TestDir::new(), &format!("{}.254", network.subnet), "");
    let _agents = [1, 2, 3].map(|machine| network.agent(&cluster, machine, "--duty 15%"));
    let (job, everyone) =
        (cluster.detach("job", &PAIR.replace("workers = 2", "workers = 3")), ["m1", "m2", "m3"]);
    cluster.wait_for_workers(&job, &everyone);

    network.set_connected(1, false);
    cluster.wait_for_workers(&job, &everyone[1..]);
    network.set_connected(1, true);
    cluster.wait_for_workers(&job, &everyone);

    (1..=3).for_each(|machine| network.set_connected(machine, false));
    cluster.wait_for_state(&job, "queued");
    (1..=3).for_each(|machine| network.set_connected(machine, true));
    cluster.wait_for_log(&job, "going on after step");
    cluster.wait_for_progress(&job);
    cluster.wait_for_workers(&job, &everyone);

    // Isolates the machines from each other, but not from the coordinator.
    assert!(!cluster.logs(&job).contains("through the coordinator"));
    shell(&format!(
        "for n in 1 2 3; do bridge -n {}-0 link set dev port$n isolated on; done",
        network.bridge
    ));
    cluster.wait_for_log(&job, "its gradients go through the coordinator");
    cluster.wait_for_progress(&job);
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
#[ignore = "needs root"]
fn agents_that_accept_no_connection_train_over_slow_links_as_one_agent_does() {
    let network = Network::new(3);
    let cluster = Cluster::at(TestDir::new(), &format!("{}.254", network.subnet), "");
    // With this much queueing, a heartbeat that had to wait behind a gradient would time out.
    (1..=3).for_each(|machine| network.limit_uplink(machine, "rate 8mbit burst 16kb latency 400ms"));
    network.block_inbound(1);
    let _agents = [1, 2, 3].map(|machine| network.agent(&cluster, machine, ""));
    let (job, everyone) =
        (cluster.detach("job", &PAIR.replace("workers = 2", "workers = 3")), ["m1", "m2", "m3"]);
    cluster.wait_for_workers(&job, &everyone);
    assert!(!cluster.logs(&job).contains("through the coordinator"));

    // Two machines cannot reach each other, so the third relays between them.
    cluster.coord("pause job").succeeded();
    network.block_inbound(2);
    cluster.coord("resume job").succeeded();
    cluster.wait_for_log(&job, "m3/cpu sums and relays the gradients of");
    cluster.wait_for_progress(&job);

    cluster.coord("pause job").succeeded();
    network.block_inbound(3);
    cluster.coord("resume job").succeeded();
    cluster.wait_for_workers(&job, &everyone);
    cluster.wait_for_progress(&job);
    cluster.assert_agrees("job");
    let logs = cluster.logs(&job);
    assert!(logs.matches("through the coordinator").count() >= 4 && !logs.contains("lost "), "{logs}");
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_named_and_damages_nothing() {
    let dir = TestDir::new();
    let disks = ["server", "rig"].map(|name| dir.path(name).display().to_string());
    disks.iter().for_each(|disk| shell(&format!("mkdir {disk}; mount -t tmpfs -o size=64m tmpfs {disk}")));
    let mut cluster = Cluster::at(dir, &coord_test_servers::own_loopback().to_string(), "");
    let _cleanup = Cleanup(format!("umount -l {}", disks.join(" ")));
    let fill = |disk: &str| {
        let mut file = fs::File::create(format!("{disk}/filler")).unwrap();
        while file.write_all(&[0; 4096]).is_ok() {}
    };
    let empty = |disk: &str| fs::remove_file(format!("{disk}/filler")).unwrap();
    let _agent = cluster.agent("rig", "--duty 15%");
    let job = cluster.detach("job", &format!("{ENDLESS}[checkpoint]\nevery = 3"));
    cluster.wait_for_log(&job, "saved a checkpoint");

    fill(&disks[1]);
    cluster.wait_for_log(&job, "free some space on that disk");
    cluster.wait_for_progress(&job);
    empty(&disks[1]);

    fill(&disks[0]);
    cluster.wait_for_log(&job, "on the coordinator: cannot use");
    cluster.dir.job("other", "seed = 2");
    cluster.coord("submit other.toml --detach").failed(1, &["on the coordinator", "free some space"]);
    let pause = cluster.start_coord("pause job");
    wait_for("the last checkpoint to wait", || {
        (cluster.status(&job)["reason"].as_str()?.starts_with("saving")).then_some(())
    });
    empty(&disks[0]);
    pause.finish().succeeded();

    let step = cluster.step(&job);
    cluster.restart(0);
    cluster.coord("resume job").succeeded();
    cluster.wait_for_log(&job, &format!("resuming from the checkpoint of step {step}\n"));
    cluster.assert_agrees("job");
}
