//! Network partitions and full disks. These tests need root: `make test-root`.

use crate::support::{Cluster, ENDLESS, Network, PAIR, SmallDisk, TestDir, shell, wait_for};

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
    let mounted = ["server", "rig"].map(|name| SmallDisk::mount(&dir.path(name)));
    let mut cluster = Cluster::at(dir, &coord_test_servers::own_loopback().to_string(), "");
    // The disks must be unmounted before the cluster's folder is removed.
    let disks = mounted;
    let _agent = cluster.agent("rig", "--duty 15%");
    let job = cluster.detach("job", &format!("{ENDLESS}[checkpoint]\nevery = 3"));
    cluster.wait_for_log(&job, "saved a checkpoint");

    disks[1].fill();
    cluster.wait_for_log(&job, "free some space on that disk");
    cluster.wait_for_progress(&job);
    disks[1].empty();

    disks[0].fill();
    cluster.wait_for_log(&job, "on the coordinator: cannot use");
    cluster.dir.job("other", "seed = 2");
    cluster.coord("submit other.toml --detach").failed(1, &["on the coordinator", "free some space"]);
    let pause = cluster.start_coord("pause job");
    wait_for("the last checkpoint to wait", || {
        (cluster.status(&job)["reason"].as_str()?.starts_with("saving")).then_some(())
    });
    disks[0].empty();
    pause.finish().succeeded();

    let step = cluster.step(&job);
    cluster.restart(0);
    cluster.coord("resume job").succeeded();
    cluster.wait_for_log(&job, &format!("resuming from the checkpoint of step {step}\n"));
    cluster.assert_agrees("job");
}

#[test]
#[ignore = "needs root"]
fn training_goes_on_past_a_model_and_a_sample_that_an_agents_full_disk_holds_up() {
    let cluster = Cluster::start();
    let disk = SmallDisk::mount(&cluster.dir.path("rig"));
    let _agent = cluster.agent("rig", "--duty 15%");
    cluster.dir.job("job", &format!("{ENDLESS}[samples]\nprompts = ['a']\nsteps = 1\nevery = 4"));
    cluster.dir.edit("job.toml", "[output]", "[output]\nevery = 4");
    cluster.coord("submit job.toml --detach").succeeded();
    cluster.wait_for_step("job", 1);
    disk.fill();
    cluster.wait_for_step("job", cluster.step("job") + 9);

    let pause = cluster.start_coord("pause job");
    cluster.wait_until("job", |status| {
        status["reason"].as_str().is_some_and(|reason| reason.contains("free some space"))
    });
    disk.empty();
    pause.finish().succeeded();
    let status = cluster.status("job");
    for step in (4..=status["step"].as_u64().unwrap()).step_by(4) {
        let due = [format!("job-step{step:08}.safetensors"), format!("samples/job-step{step:08}-00.png")];
        assert!(
            due.into_iter().all(|path| status["files"].as_array().unwrap().contains(&path.into())),
            "{status:#}"
        );
    }
}
