//! Measures the time from a fault to the next committed step, from the coordinator's log.

use std::time::SystemTime;

use crate::support::{Cluster, PAIR, signal, wait_for};
use crate::{events, kill_and_read_log, leader, redone_steps, spread};

const ROUNDS: usize = 5;
/// Enough steps between faults that a device is not quarantined.
const STEPS_BETWEEN: u64 = 60;

fn seconds_to_commit(cluster: &mut Cluster, coordinator: usize, since: SystemTime, workers: f64) -> f64 {
    wait_for("a commit", || {
        let commits =
            events(&cluster.coordinators[coordinator].process().stderr(), " committed ", ["workers"]);
        let next = commits.into_iter().find(|&(at, [count])| at > since && count == workers)?;
        Some(next.0.duration_since(since).unwrap().as_secs_f64())
    })
}

fn inject_fault(process: u32, name: &str) -> SystemTime {
    let before = SystemTime::now();
    signal(process, name);
    before
}

pub fn run() {
    let mut cluster = Cluster::with_etcd(3, 2);
    let (_survivor, mut victim) = (cluster.agent("a", ""), cluster.agent("b", ""));
    let job = cluster.detach("job", PAIR);
    let settle = |cluster: &Cluster| {
        cluster.wait_for_workers(&job, &["a", "b"]);
        cluster.wait_for_step(&job, cluster.step(&job) + STEPS_BETWEEN);
    };
    settle(&cluster);
    println!("an undisturbed step: {:.3} s", cluster.status(&job)["seconds_per_step"].as_f64().unwrap());

    for (whom, name) in
        [("a trainer", "KILL"), ("an agent", "KILL"), ("a trainer", "STOP"), ("an agent", "STOP")]
    {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let since =
                inject_fault(if whom == "an agent" { victim.id() } else { victim.children()[0] }, name);
            times.push(seconds_to_commit(&mut cluster, 0, since, 1.0));
            match (whom, name) {
                ("an agent", "KILL") => victim = cluster.agent("b", ""),
                ("an agent", _) => signal(victim.id(), "CONT"),
                _ => {}
            }
            settle(&cluster);
        }
        println!("SIG{name} to {whom}: {}", spread(times));
    }

    let mut logs = String::new();
    for name in ["KILL", "STOP", "TERM"] {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let old = leader(&cluster).unwrap();
            let since = inject_fault(cluster.coordinators[old].process().id(), name);
            times.push(seconds_to_commit(&mut cluster, 1 - old, since, 2.0));
            logs += &kill_and_read_log(&mut cluster.coordinators[old].process);
            cluster.restart(old);
            settle(&cluster);
        }
        println!("SIG{name} to the leading coordinator: {}", spread(times));
    }
    logs.extend(cluster.coordinators.iter_mut().map(|one| one.process().stderr()));
    println!("committed steps that were redone: {} of {}", redone_steps(&logs), cluster.step(&job));
}
