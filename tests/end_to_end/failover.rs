//! Trainers keep running while coordinators, etcd members and the object store fail and restart.

use coord_test_servers::{Etcd, S3};

use crate::on_both_stores;
use coord_proto::worker::report;
use coord_step::ToLeader;

use crate::support::{Cluster, Daemon, ENDLESS, PAIR, ProxyEvent, TestDir, TrainerProxy, signal, wait_for};

on_both_stores!(
    a_restart_of_the_only_coordinator_restarts_no_trainer,
    a_lone_worker_finishes_without_a_coordinator
);

fn a_restart_of_the_only_coordinator_restarts_no_trainer(mut cluster: Cluster) {
    let agents = ["a", "b"].map(|name| cluster.agent(name, "--duty 15%"));
    cluster.wait_for_state(&cluster.detach("finished", "steps = 2\nbatch = 1"), "succeeded");
    let job = cluster.detach("job", PAIR);
    cluster.wait_for_step(&job, 3);
    let queued = cluster.detach("queued", "steps = 2\nbatch = 1");
    let trainers = agents.each_ref().map(Daemon::children);

    cluster.restart(0);
    cluster.wait_for_log(&job, "going on after step");
    cluster.wait_for_progress(&job);
    // The trainers also survive a clean shutdown.
    signal(cluster.coordinators[0].process().id(), "TERM");
    cluster.coordinators[0].process.take().unwrap().finish().succeeded();
    cluster.restart(0);
    cluster.wait_for_progress(&job);
    assert_eq!(agents.each_ref().map(Daemon::children), trainers);
    cluster.assert_nothing_redone(&job);

    cluster.assert_agrees("job");
    ["finished", &queued].into_iter().for_each(|job| cluster.fetch_when_done(job));
    assert_eq!(cluster.dir.lora("finished"), cluster.dir.lora("queued"));
}

fn a_lone_worker_finishes_without_a_coordinator(mut cluster: Cluster) {
    let (proxy, (finished, has_finished)) = (TrainerProxy::default(), std::sync::mpsc::channel());
    let _agent = proxy.agent(&cluster, "rig", "--duty 25%");
    proxy.set_hook(move |_, event| {
        if let ProxyEvent::Report(report::Body::ToLeader(message)) = event
            && matches!(message.clone().into(), ToLeader::StepReady(step_ready) if step_ready.stamp.step.0 == 40)
        {
            finished.send(()).unwrap();
        }
    });
    let train = "steps = 40\nbatch = 4\n[checkpoint]\nevery = 39\n";
    cluster.dir.job("job", train);
    cluster.dir.edit("job.toml", "[output]", "[output]\nevery = 13");
    let mut follower = cluster.start_coord("submit job.toml");
    cluster.wait_for_step(&follower.wait_for_stderr(" as job "), 2);
    // The store keeps writes in order, so once this job is stored, so are the first job's workers.
    cluster.detach("later", "[cluster]\nvendors = [\"amd\"]");
    cluster.coordinators[0].process = None;
    has_finished.recv().unwrap();

    cluster.restart(0);
    let (output, dir) = (follower.finish().succeeded().stderr, &cluster.dir);
    assert!(output.contains("going on after step 40") && !output.contains("never delivered"), "{output}");
    assert_eq!(dir.lora("job"), dir.train_alone("baseline", train));
    assert_eq!(dir.report("job")["loss"], dir.report("baseline")["loss"]);
    assert_eq!(dir.samples("job"), [160]);
    assert!(dir.path("out/job/job-step00000039.safetensors").exists());
}

#[test]
fn agents_and_followers_move_to_a_new_leader_when_one_is_killed_and_when_one_freezes() {
    let mut cluster = Cluster::with_etcd(1, 2);
    let [first, _second] = ["a", "b"].map(|name| cluster.agent(name, "--duty 15%"));
    cluster.dir.job("job", PAIR);
    let mut submit = cluster.start_coord("submit job.toml --out followed");
    let job = submit.wait_for_stderr(" as job ");
    let logs = cluster.start_coord("logs job --follow");
    cluster.wait_for_step(&job, 3);

    cluster.coordinators[0].process = None;
    cluster.wait_for_log(&job, "going on after step");
    cluster.wait_for_progress(&job);
    // The new leader can get the job's files only from S3.
    drop(first);
    let _third = cluster.agent("c", "--duty 15%");
    cluster.wait_for_workers(&job, &["b", "c"]);

    cluster.restart(0);
    let frozen = cluster.coordinators[1].process().id();
    signal(frozen, "STOP");
    cluster.coordinators[0].process().wait_for_stderr("going on after step");
    signal(frozen, "CONT");
    cluster.coordinators[1].process().wait_for_stderr("has not renewed this coordinator's lease");
    cluster.wait_for_progress(&job);

    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
    submit.finish().succeeded();
    assert!(cluster.dir.path("followed/job.safetensors").exists());
    assert!(logs.finish().succeeded().stdout.ends_with(" succeeded\n"));
}

#[test]
fn a_job_outlasts_the_loss_of_any_etcd_member_and_of_all_and_of_the_object_store() {
    let mut cluster = Cluster::with_etcd(3, 2);
    let _agents = ["a", "b"].map(|name| cluster.agent(name, "--duty 15%"));
    let job = cluster.detach("job", &format!("{PAIR}[checkpoint]\nevery = 5"));
    // Retries a write until it succeeds, since an election can make it fail, for a user too.
    let write = |cluster: &Cluster| {
        cluster.dir.job("idle", "[cluster]\nvendors = [\"amd\"]");
        wait_for("a write", || (cluster.coord("submit idle.toml --detach").code == Some(0)).then_some(()));
    };
    cluster.wait_for_step(&job, 3);
    let etcd =
        |cluster: &mut Cluster, change: &dyn Fn(&mut Etcd)| change(&mut cluster.etcd.as_mut().unwrap().0);

    let leader = cluster.etcd.as_ref().unwrap().0.leader();
    etcd(&mut cluster, &|etcd| etcd.members[leader].kill());
    write(&cluster);
    etcd(&mut cluster, &|etcd| {
        etcd.members[leader].start();
        etcd.wait_until_healthy();
    });
    // Freezing each member in turn covers the one that the coordinator is connected to.
    for member in 0..3 {
        etcd(&mut cluster, &|etcd| signal(etcd.members[member].id(), "STOP"));
        write(&cluster);
        etcd(&mut cluster, &|etcd| {
            signal(etcd.members[member].id(), "CONT");
            etcd.wait_until_healthy();
        });
    }

    etcd(&mut cluster, &|etcd| etcd.members.iter_mut().for_each(|member| member.kill()));
    for coordinator in &mut cluster.coordinators {
        wait_for("the lease to lapse", || {
            let output = coordinator.process().stderr();
            (output.rfind("has not renewed") > output.rfind("standing by")).then_some(())
        });
    }
    etcd(&mut cluster, &|etcd| etcd.members.iter_mut().for_each(|member| member.start()));
    write(&cluster);

    cluster.etcd.as_mut().unwrap().1.server.kill();
    cluster.wait_for_step(&job, cluster.step(&job) + 7);
    let s3 = &mut cluster.etcd.as_mut().unwrap().1;
    s3.server.start();
    s3.wait_until_ready();
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
fn etcd_with_tls_and_a_password_works_and_each_mistake_is_named() {
    let etcd = Etcd::with_tls_and_password();
    let file = |name| etcd.path(name).display().to_string();
    let authority = format!("--etcd-ca {}", file("ca.pem"));
    let identity = format!("--etcd-cert {} --etcd-key {}", file("client.pem"), file("client.key"));
    let right = format!("{authority} {identity} --etcd-user coord");
    let mut cluster = Cluster::on_etcd(etcd, 1, &right);
    cluster.detach("job", ENDLESS);

    cluster.coordinators[0].process = None;
    let mut refuse = |options: String, variable: (&str, &str), words: &[&str]| {
        cluster.options = options;
        Daemon::start(cluster.serve_command(0).envs([variable])).finish().failed(1, words);
    };
    let (password, usual) = ("COORD_ETCD_PASSWORD", ("COORD_LOG", "off"));
    refuse(format!("{identity} --etcd-user coord"), usual, &["cannot use etcd at https://", "--etcd-ca"]);
    refuse(format!("{authority} --etcd-user coord"), usual, &["cannot use etcd at https://", "--etcd-cert"]);
    refuse(right.clone(), (password, "guess"), &["authentication failed", password]);
    refuse(format!("{right} --etcd-prefix /other"), usual, &["permission denied", "--etcd-prefix"]);
    refuse(right.clone(), ("AWS_SECRET_ACCESS_KEY", "guess"), &[S3::URL, "AWS_* variables"]);

    cluster.options = right;
    cluster.restart(0);
    assert_eq!(cluster.status("job")["state"], "queued");
}

#[test]
fn options_that_would_orphan_a_clusters_data_are_refused() {
    TestDir::new().coord("serve --etcd http://127.0.0.1:1").failed(2, &["--blobs"]);
    let mut cluster = Cluster::start();
    cluster.detach("job", ENDLESS);
    cluster.coordinators[0].process = None;
    cluster.dir.write("shared/notes", "");
    let serve =
        |options: &str| cluster.dir.coord(&format!("serve --listen 127.0.0.1:0 --data-dir server {options}"));
    serve("--blobs ftp://host").failed(2, &["s3://BUCKET"]);
    serve("--blobs shared --etcd http://127.0.0.1:1").failed(1, &["another --data-dir"]);
    serve("--blobs shared").failed(1, &["`blobs` in the data folder", "copy them"]);

    std::fs::remove_dir_all(cluster.dir.path("shared")).unwrap();
    std::fs::rename(cluster.dir.path("server/blobs"), cluster.dir.path("shared")).unwrap();
    cluster.options = "--blobs shared".into();
    cluster.restart(0);
    let _agent = cluster.agent("rig", "");
    cluster.wait_for_step("job", 1);
}
