//! A random fault every 15 seconds. One agent, its trainer and one coordinator are never killed,
//! so that their memory can be watched throughout; that coordinator is frozen instead. The agents' disks are small
//! file systems, which needs root.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::support::{Cluster, Daemon, PAIR, SmallDisk, signal, wait_for};
use crate::{kill_and_read_log, leader, redone_steps, resident_mebibytes};

const PERIOD: Duration = Duration::from_secs(15);
/// Longer than the timeouts that detect a failure.
const OUTAGE: Duration = Duration::from_secs(8);
const DUTY: &str = "--duty 20%";
const NAMES: [&str; 3] = ["watched", "b", "c"];

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillTrainer,
    FreezeTrainer,
    KillAgent,
    FreezeAgent,
    StopAgent,
    LoseLeader,
    KillEtcdMember,
    DamageCache,
    FillDisk,
}

fn freeze(process: u32) {
    signal(process, "STOP");
    sleep(OUTAGE);
    signal(process, "CONT");
}

pub fn run(minutes: u32, seed: u64) {
    use Fault::*;
    let (mut cluster, mut random) = (Cluster::with_etcd(3, 2), StdRng::seed_from_u64(seed));
    let disks = NAMES.map(|name| SmallDisk::mount(&cluster.dir.path(name)));
    let mut agents: Vec<Daemon> = NAMES.iter().map(|name| cluster.agent(name, DUTY)).collect();
    let (job, tables) = ("job", "[checkpoint]\nevery = \"20s\"");
    cluster.dir.job(job, &format!("{}{tables}", PAIR.replace("workers = 2", "workers = 3")));
    cluster.dir.edit("job.toml", "[output]", "[output]\nevery = 25");
    cluster.coord("submit job.toml --detach").succeeded();
    cluster.wait_for_workers(job, &NAMES);
    let watched = [cluster.coordinators[0].process().id(), agents[0].id(), agents[0].children()[0]];

    let (mut logs, mut memory, started) = (String::new(), Vec::new(), Instant::now());
    let mut faults = Vec::new();
    for turn in 0..4 * minutes {
        sleep((PERIOD * turn).saturating_sub(started.elapsed()));
        memory.push(watched.map(resident_mebibytes));
        // Every fault comes once before any is repeated.
        if faults.is_empty() {
            faults = vec![
                KillTrainer,
                FreezeTrainer,
                KillAgent,
                FreezeAgent,
                StopAgent,
                LoseLeader,
                KillEtcdMember,
                DamageCache,
                FillDisk,
            ];
            faults.shuffle(&mut random);
        }
        let (fault, victim) = (faults.pop().unwrap(), random.random_range(1..3));
        println!(
            "{:4} s, step {}: {fault:?}; MiB {:.0?}",
            started.elapsed().as_secs(),
            cluster.step(job),
            memory[turn as usize]
        );
        let trainer = |agent: &Daemon| wait_for("a trainer", || agent.children().pop());
        match fault {
            KillTrainer => signal(trainer(&agents[victim]), "KILL"),
            FreezeTrainer => signal(trainer(&agents[victim]), "STOP"),
            DamageCache => {
                cluster.dir.damage_cached_model(&format!("{}/blobs", NAMES[victim]));
                signal(trainer(&agents[victim]), "KILL");
            }
            // The first agent's trainer writes the checkpoints and the models.
            FillDisk => {
                disks[0].fill();
                sleep(OUTAGE);
                disks[0].empty();
            }
            FreezeAgent => freeze(agents[victim].id()),
            KillAgent | StopAgent => {
                let old = agents.remove(victim);
                signal(old.id(), if matches!(fault, KillAgent) { "KILL" } else { "TERM" });
                old.finish();
                agents.insert(victim, cluster.agent(NAMES[victim], DUTY));
            }
            LoseLeader if wait_for("a leader", || leader(&cluster)) == 0 => freeze(watched[0]),
            LoseLeader => {
                logs += &kill_and_read_log(&mut cluster.coordinators[1].process);
                cluster.restart(1);
            }
            KillEtcdMember => {
                let member = &mut cluster.etcd.as_mut().unwrap().0.members[random.random_range(0..3)];
                member.kill();
                sleep(OUTAGE);
                member.start();
            }
        }
        // Lifts the quarantine that three faults in quick succession rightly cause.
        wait_for("a leader", || {
            (cluster.coord(&format!("drain {} --undo", NAMES[victim])).code == Some(0)).then_some(())
        });
    }
    cluster.wait_for_workers(job, &NAMES);
    logs.extend(cluster.coordinators.iter_mut().map(|one| one.process().stderr()));
    println!("committed steps that were redone: {} of {}", redone_steps(&logs), cluster.step(job));
    for (column, name) in ["coordinator", "agent", "trainer"].into_iter().enumerate() {
        let highest = |part: &[[f64; 3]]| part.iter().map(|row| row[column]).fold(0.0, f64::max);
        println!(
            "{name}, the most MiB in each fifth: {:.0?}",
            Vec::from_iter(memory.chunks(memory.len().div_ceil(5)).map(highest))
        );
    }
    cluster.assert_nothing_redone(job);
    cluster.assert_agrees("job");
}
