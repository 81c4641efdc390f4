//! Processes that die. A job that must be caught in mid-run is slowed by `--duty`.

use std::fs;

use crate::support::{AGREEMENT, Cluster, Desk, disagreement, signal, wait_for};

const ENDLESS: &str = "steps = 1000000\nbatch = 2";
const TRAIN: &str = "steps = 60\nbatch = 6\nlearning_rate = 1e-3\n";

#[test]
fn a_trainer_that_crashes_fails_the_job_with_the_cause_and_its_agent_lives_on() {
    let cluster = Cluster::start();
    let agent = cluster.agent("rig", "");
    for (name, cause) in [("ABRT", "crashed (signal: 6 (SIGABRT)"), ("KILL", "killed (SIGKILL)")] {
        cluster.desk.job("job", ENDLESS);
        let mut submit = cluster.start_coord("submit job.toml");
        cluster.wait_for_step(&submit.wait_to_say(" as job "), 2);
        signal(agent.children()[0], name);
        submit.finish().failed(1, &["job failed at step", "rig/cpu", cause]);
        assert_eq!(cluster.desk.report("job")["state"], "failed");
    }
    cluster.fetch_when_done(&cluster.detach("next", "steps = 2"));
}

#[test]
fn a_trainer_that_cannot_start_fails_the_job_in_its_own_words() {
    let desk = Desk::new();
    desk.job("job", "");
    let trainer = desk.wrapped_trainer("[[ $* == *serve* ]] && { echo the driver is gone >&2; exit 3; }");
    let run = crate::support::Daemon::start(
        desk.command("run job.toml --device cpu").env("COORD_TRAINER", trainer),
    );
    run.finish().failed(1, &["failed at step 0", "the driver is gone"]);
}

#[test]
fn survivors_take_over_from_a_dead_trainer_and_a_dead_agent() {
    let cluster = Cluster::start();
    let [first, second, _third] = ["a", "b", "c"].map(|name| cluster.agent(name, "--duty 25%"));
    let job = cluster.detach("shared", &format!("{TRAIN}[cluster]\nworkers = 3"));
    cluster.wait_for_step(&job, 3);
    signal(first.children()[0], "KILL");
    cluster.wait_for_step(&job, cluster.status(&job)["step"].as_u64().unwrap() + 2);
    let orphan = second.children()[0];
    drop(second);
    cluster.fetch_when_done(&job);

    let (desk, logs) = (&cluster.desk, cluster.logs(&job));
    assert!(logs.contains("lost a/cpu: the trainer was killed") && logs.contains("lost b/cpu"), "{logs}");
    assert!(!logs.contains("checkpoint"), "no committed step may be redone:\n{logs}");
    assert_eq!(desk.samples("shared").iter().sum::<u64>(), 360);
    assert!(
        disagreement(&desk.untrained(false), &desk.train_alone("calm", TRAIN), &desk.lora("shared"))
            < AGREEMENT
    );
    let is_gone =
        || fs::read_to_string(format!("/proc/{orphan}/stat")).map_or(true, |stat| stat.contains(") Z "));
    wait_for("a trainer to end with its agent", || is_gone().then_some(()));
}

#[test]
fn jobs_and_blobs_outlast_the_coordinator() {
    let mut cluster = Cluster::start();
    let _agent = cluster.agent("rig", "--duty 25%");
    let finished = cluster.detach("finished", "steps = 2");
    cluster.wait_for_state(&finished, "succeeded");
    cluster.desk.job("running", &format!("{TRAIN}[checkpoint]\nevery = 5"));
    let mut follower = cluster.start_coord("submit running.toml");
    let running = follower.wait_to_say(" as job ");
    let queued = cluster.detach("queued", "steps = 2");
    wait_for("a checkpoint", || cluster.logs(&running).contains("checkpoint at step 5").then_some(()));

    cluster.restart();
    follower.finish().succeeded();
    [&finished, &queued].into_iter().for_each(|job| cluster.fetch_when_done(job));
    let desk = &cluster.desk;
    assert!(cluster.logs(&running).contains("resuming from the checkpoint"));
    assert_eq!(desk.lora("finished"), desk.lora("queued"));
    assert_eq!(desk.lora("running"), desk.train_alone("calm", TRAIN));
    assert_eq!(desk.report("running")["loss"], desk.report("calm")["loss"]);
    assert_eq!(desk.samples("running"), [360]);
}

#[test]
fn run_resumes_after_ctrl_c_and_a_crash_and_past_a_damaged_checkpoint() {
    let desk = Desk::new();
    desk.job("job", &format!("{TRAIN}[checkpoint]\nevery = 5"));
    let start = || desk.start("run job.toml --device cpu --threads 1 --duty 25%");
    let mut run = start();
    run.wait_to_say("checkpoint at step 10");
    signal(run.children()[0], "STOP");
    desk.coord("run job.toml --device cpu").failed(2, &["another `coord run`"]);
    signal(run.id(), "INT");
    run.finish().failed(1, &["interrupted"]);

    let mut run = start();
    run.wait_to_say("resuming from the checkpoint");
    run.wait_to_say("saved a checkpoint");
    drop(run);

    // Only a checkpoint's header has a step in it.
    let step_of = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes).split("\"step\":\"").nth(1)?.split('"').next()?.parse::<u32>().ok()
    };
    let blobs =
        fs::read_dir(desk.path("out/job/.coord/state/blobs")).unwrap().map(|entry| entry.unwrap().path());
    let mut checkpoints: Vec<_> =
        blobs.filter_map(|path| Some((step_of(&fs::read(&path).ok()?)?, path))).collect();
    checkpoints.sort();
    // The very newest may not have been recorded when the crash came.
    checkpoints.iter().rev().take(2).for_each(|(_, path)| fs::write(path, "damaged").unwrap());

    let said = desk.coord("run job.toml --device cpu --threads 1").succeeded().stderr;
    assert!(said.contains("is damaged or gone") && said.contains("resuming from the checkpoint"), "{said}");
    assert_eq!(desk.lora("job"), desk.train_alone("calm", TRAIN));

    let again =
        |options| desk.coord(&format!("run job.toml --device cpu --threads 1 {options}")).succeeded().stderr;
    assert!(again("").contains("trained already"));
    assert!(again("--fresh").contains("encoding 12 pictures"));
}
