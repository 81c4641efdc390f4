//! Devices that keep failing or compute wrongly, and jobs that fail everywhere. A bad device is
//! simulated by a real trainer with corrupted files.

use std::fs;
use std::path::PathBuf;

use coord_blobs::{Blob, BlobFolder};
use coord_proto::worker::command;
use serde_json::Value;

use crate::support::{
    Cluster, Daemon, ENDLESS, PAIR, ProxyEvent, TestDir, TrainerProxy, repository, signal, wait_for,
};

fn quarantine_reason(cluster: &Cluster, agent: &str) -> Value {
    let agents = cluster.coord("agents --json").json();
    agents.as_array().unwrap().iter().find(|one| one["name"] == agent).unwrap()["devices"][0]["set_aside"]
        .clone()
}

/// Starts the agent `bad`, whose UNet has every weight changed just after the agent has verified it.
fn agent_with_wrong_unet(cluster: &Cluster, options: &str, change: impl Fn(u16) -> u16) -> Daemon {
    let mut bytes =
        fs::read(repository("tests/fixtures/shapes-sd/unet/diffusion_pytorch_model.safetensors")).unwrap();
    let cached = cluster.dir.path(&format!("bad/blobs/{}", Blob::of(&bytes).sha256));
    let start = 8 + safetensors::SafeTensors::read_metadata(&bytes).unwrap().0;
    bytes[start..]
        .as_chunks_mut()
        .0
        .iter_mut()
        .for_each(|half| *half = change(u16::from_le_bytes(*half)).to_le_bytes());
    let proxy = TrainerProxy::default();
    proxy.set_hook(move |_, event| {
        if let ProxyEvent::Command(command::Body::Open(_)) = event {
            fs::write(&cached, &bytes).unwrap();
        }
    });
    proxy.agent(cluster, "bad", options)
}

#[test]
fn a_job_that_crashes_its_only_device_three_times_fails_with_the_cause_and_can_be_resumed() {
    let cluster = Cluster::start();
    let agent = cluster.agent("rig", "--duty 15%");
    cluster.dir.job("job", ENDLESS);
    let mut submit = cluster.start_coord("submit job.toml");
    let job = submit.wait_for_stderr(" as job ");
    let mut last = None;
    for name in ["KILL", "KILL", "ABRT"] {
        let trainer = wait_for("a new trainer", || agent.children().pop().filter(|&id| last != Some(id)));
        signal(*last.insert(trainer), name);
    }
    submit.finish().failed(1, &["job failed at step", "rig/cpu", "crashed (signal: 6 (SIGABRT)"]);
    assert_eq!(cluster.dir.report("job")["state"], "failed");
    assert_eq!(quarantine_reason(&cluster, "rig"), Value::Null, "nothing shows that the device is at fault");

    cluster.coord(&format!("resume {job}")).succeeded();
    cluster.wait_for_progress(&job);
    cluster.assert_agrees("job");
}

#[test]
fn a_trainer_that_cannot_start_fails_the_job_with_its_stderr() {
    let dir = TestDir::new();
    dir.job("job", "");
    let trainer = dir.wrapped_trainer("[[ $* == *serve* ]] && { echo the driver is gone >&2; exit 3; }");
    let run = Daemon::start(dir.command("run job.toml --device cpu").env("COORD_TRAINER", trainer));
    run.finish().failed(1, &["failed at step 0", "the driver is gone"]);
}

#[test]
fn a_device_that_keeps_crashing_is_quarantined_across_a_restart_until_drain_undo() {
    let mut cluster = Cluster::start();
    cluster.dir.write("broken", "");
    let script = format!(
        "[[ $* == *serve* && -e {:?} ]] && {{ echo fell off the bus >&2; exit 3; }}",
        cluster.dir.path("broken")
    );
    let trainer = cluster.dir.wrapped_trainer(&script);
    let _agents = [
        Daemon::agent(cluster.agent_command("bad", "--duty 15%").env("COORD_TRAINER", trainer)),
        cluster.agent("good", "--duty 15%"),
    ];
    let job = cluster.detach("job", PAIR);
    let logs = cluster.wait_for_log(&job, "quarantined bad/cpu: fell off the bus");
    assert_eq!(logs.matches("lost bad/cpu").count(), 3, "{logs}");

    cluster.restart(0);
    wait_for("both agents", || (cluster.coord("agents --json").json().as_array()?.len() == 2).then_some(()));
    assert!(quarantine_reason(&cluster, "bad").as_str().unwrap().ends_with("fell off the bus"));
    fs::remove_file(cluster.dir.path("broken")).unwrap();
    cluster.coord("drain bad --undo").succeeded();
    cluster.wait_for_workers(&job, &["bad", "good"]);
    cluster.assert_agrees("job");
}

#[test]
fn a_device_whose_gradients_are_not_finite_is_quarantined() {
    let cluster = Cluster::start();
    let _agents =
        [agent_with_wrong_unet(&cluster, "--duty 15%", |_| 0x7fff), cluster.agent("good", "--duty 15%")];
    cluster.wait_for_log(&cluster.detach("job", PAIR), "quarantined bad/cpu");
    assert!(quarantine_reason(&cluster, "bad").as_str().unwrap().contains("not finite"));
    cluster.assert_agrees("job");
}

#[test]
fn a_joiner_that_gets_a_duplicated_slot_wrong_is_quarantined_before_it_counts() {
    let cluster = Cluster::start();
    let [first, _second] = ["first", "second"].map(|name| cluster.agent(name, "--duty 15%"));
    let job = cluster.detach("job", PAIR);
    cluster.wait_for_step(&job, 2);
    drop(first);
    // One bit of each mantissa is stuck.
    let _bad = agent_with_wrong_unet(&cluster, "", |bits| bits | 0x0100);
    let logs = cluster.wait_for_log(&job, "quarantined bad/cpu: its result for a sample differs");
    assert!(!logs.contains("bad/cpu takes part"), "{logs}");
    cluster.assert_agrees("job");
}

#[test]
fn a_trainer_that_hangs_but_sends_heartbeats_is_detected() {
    let (cluster, proxy) = (Cluster::start(), TrainerProxy::default());
    let (sender, latents) = std::sync::mpsc::channel::<Vec<PathBuf>>();
    let cache = BlobFolder::open(cluster.dir.path("stuck/blobs")).unwrap();
    proxy.set_hook(move |_, event| {
        if let ProxyEvent::Command(command::Body::Load(load)) = event {
            let _ = sender
                .send(load.encodings.iter().map(|blob| cache.path(&blob.try_into().unwrap())).collect());
        }
    });
    let (stuck, _good) = (proxy.agent(&cluster, "stuck", "--duty 15%"), cluster.agent("good", "--duty 15%"));
    let job = cluster.detach("job", &PAIR.replace("batch = 4", "batch = 2"));
    // The coordinator knows a worker's speed after two steps.
    cluster.wait_for_step(&job, 6);
    // Reading a pipe that has no writer never ends, like a call into a driver that has hung.
    for latent in latents.recv().unwrap() {
        let pipe = latent.with_extension("pipe");
        assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        fs::rename(pipe, latent).unwrap();
    }
    cluster.wait_for_log(&job, "lost stuck/cpu: the device hangs");
    drop(stuck);
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
fn a_replica_that_drifts_is_resynchronised() {
    let (cluster, proxy) = (Cluster::start(), TrainerProxy::default());
    let cache = BlobFolder::open(cluster.dir.path("odd/blobs")).unwrap();
    // This worker takes slightly larger steps, as if it rounded differently.
    proxy.set_hook(move |_, event| {
        if let ProxyEvent::Command(command::Body::Open(open)) = event {
            let manifest = cache.read(&Blob::from_wire(open.manifest.as_ref()).unwrap()).unwrap();
            let mut manifest: Value = serde_json::from_slice(&manifest).unwrap();
            manifest["settings"]["train"]["learning_rate"] = 1.001e-4.into();
            open.manifest = Some(cache.put(manifest.to_string().as_bytes()).unwrap().into());
        }
    });
    let (odd, _others) = (proxy.agent(&cluster, "odd", ""), ["a", "b"].map(|name| cluster.agent(name, "")));
    let job = cluster.detach("job", "steps = 1000000\nbatch = 3\n[cluster]\nworkers = 3");
    cluster.wait_for_log(&job, "the weights on odd/cpu have drifted");
    cluster.wait_for_log(&job, "odd/cpu takes part after step");
    drop(odd);
    cluster.assert_agrees("job");
}
