//! Agents that join, drain, crash and return, and preemption by priority.

use std::fs;

use crate::on_both_stores;
use crate::support::{Cluster, ENDLESS, PAIR, signal, wait_for};

on_both_stores!(
    a_job_that_loses_every_agent_resumes_from_its_checkpoint,
    a_higher_priority_job_preempts_and_no_step_is_lost
);

fn a_job_that_loses_every_agent_resumes_from_its_checkpoint(cluster: Cluster) {
    let agents = ["a", "b"].map(|name| cluster.agent(name, "--duty 15%"));
    let job = cluster.detach("job", &format!("{PAIR}[checkpoint]\nevery = 5"));
    cluster.wait_for_log(&job, "checkpoint at step 10");
    let orphan = agents[0].children()[0];
    drop(agents);
    let is_gone =
        || fs::read_to_string(format!("/proc/{orphan}/stat")).map_or(true, |stat| stat.contains(") Z "));
    wait_for("a trainer to end with its agent", || is_gone().then_some(()));

    let _other = cluster.agent("c", "--duty 15%");
    cluster.wait_for_log(&job, "resuming from the checkpoint");
    cluster.wait_for_workers(&job, &["c"]);
    cluster.assert_agrees("job");
}

#[test]
fn a_corrupt_checkpoint_falls_back_to_the_previous_one() {
    let cluster = Cluster::start();
    let _agent = cluster.agent("rig", "--duty 15%");
    let job = cluster.detach("job", &format!("{ENDLESS}[checkpoint]\nevery = 5"));
    cluster.wait_for_step(&job, 11);
    cluster.coord("pause job").succeeded();
    let [.., (older, _), (newest, path)] = &cluster.dir.checkpoints("server/blobs")[..] else { panic!() };
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();

    cluster.coord("resume job").succeeded();
    let logs = cluster.wait_for_log(&job, &format!("resuming from the checkpoint of step {older}\n"));
    assert!(logs.contains(&format!("the checkpoint of step {newest} is damaged")), "{logs}");
    cluster.wait_for_step(&job, u64::from(newest + 2));
    cluster.assert_agrees("job");
}

#[test]
fn a_lone_worker_whose_agent_froze_rejoins_without_losing_steps() {
    let cluster = Cluster::start();
    let agent = cluster.agent("rig", "--duty 15%");
    let job = cluster.detach("job", ENDLESS);
    cluster.wait_for_step(&job, 2);
    signal(agent.id(), "STOP");
    cluster.wait_for_state(&job, "queued");
    signal(agent.id(), "CONT");
    cluster.wait_for_log(&job, "going on after step");
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
fn an_agent_joins_a_job_that_it_speeds_up() {
    let cluster = Cluster::start();
    let _first = cluster.agent("a", "--duty 50%");
    let job = cluster.detach("job", "steps = 1000000\nbatch = 32");
    cluster.wait_for_step(&job, 2);
    let _second = cluster.agent("b", "--duty 50%");
    cluster.wait_for_workers(&job, &["a", "b"]);
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
fn drain_and_sigterm_leave_between_steps_and_the_last_to_go_saves_the_state() {
    let cluster = Cluster::start();
    let [first, second] = ["a", "b"].map(|name| cluster.agent(name, "--duty 15%"));
    let job = cluster.detach("job", PAIR);
    cluster.wait_for_step(&job, 2);
    cluster.coord("drain nobody").failed(2, &["no agent `nobody`"]);
    cluster.coord("drain a").succeeded();
    assert_eq!(
        (first.children(), &cluster.coord("agents --json").json()[0]["draining"]),
        (vec![], &true.into())
    );
    cluster.wait_for_workers(&job, &["b"]);
    cluster.coord("drain a --undo").succeeded();
    cluster.wait_for_workers(&job, &["a", "b"]);

    for agent in [second, first] {
        signal(agent.id(), "TERM");
        agent.finish().succeeded();
    }
    let step = cluster.wait_for_state(&job, "queued")["step"].clone();
    let _third = cluster.agent("c", "--duty 15%");
    let logs = cluster.wait_for_log(&job, &format!("resuming from the checkpoint of step {step}\n"));
    assert!(!logs.contains("warning"), "{logs}");
    cluster.assert_agrees("job");
}

fn a_higher_priority_job_preempts_and_no_step_is_lost(cluster: Cluster) {
    let _agent = cluster.agent("rig", "--duty 15%");
    let low = cluster.detach("low", ENDLESS);
    cluster.wait_for_step(&low, 2);
    let high = cluster.detach("high", &format!("{ENDLESS}[cluster]\npriority = 1"));
    cluster.wait_for_step(&high, 1);
    let step = cluster.wait_for_state(&low, "queued")["step"].clone();
    cluster.coord("cancel high").succeeded();
    let logs = cluster.wait_for_log(&low, &format!("resuming from the checkpoint of step {step}\n"));
    assert!(logs.contains(&format!("job {high} has a higher priority")), "{logs}");
    cluster.assert_agrees("low");
}
