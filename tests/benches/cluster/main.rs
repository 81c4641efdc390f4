//! Cluster benchmarks, with real processes on this machine's CPU. The Makefile has a target for each.
#![allow(clippy::unwrap_used)]

mod allreduce;
mod distant;
mod lossy;
mod recovery;
mod scale;
mod soak;
#[allow(dead_code, unused_imports)]
#[path = "../../end_to_end/support/mod.rs"]
mod support;

use std::time::SystemTime;

use support::Daemon;

fn main() {
    match &Vec::from_iter(std::env::args().skip(1)).iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["recovery"] => recovery::run(),
        ["soak", minutes, seed] => soak::run(minutes.parse().unwrap(), seed.parse().unwrap()),
        ["scale"] => scale::run(),
        ["allreduce"] => allreduce::run(),
        ["rank", folder, rank, hosts, megabytes] => allreduce::rank(
            folder.as_ref(),
            rank.parse().unwrap(),
            &Vec::from_iter(hosts.split(',')),
            megabytes.parse().unwrap(),
        ),
        ["overlap"] => lossy::overlap(),
        ["distant", workers, steps] => lossy::distant(workers.parse().unwrap(), steps.parse().unwrap()),
        ["lossy"] => lossy::run(),
        _ => panic!(
            "say `recovery`, `soak MINUTES SEED`, `scale`, `allreduce`, `overlap`, `distant WORKERS STEPS` or `lossy`"
        ),
    }
}

/// The time and the named fields of each line of a coordinator's log that has these words.
fn events<const N: usize>(log: &str, words: &str, fields: [&str; N]) -> Vec<(SystemTime, [f64; N])> {
    let event = |line: &str| {
        let field = |name| {
            line.split_once(&format!(" {name}="))
                .unwrap()
                .1
                .split_whitespace()
                .next()
                .unwrap()
                .parse()
                .unwrap()
        };
        (humantime::parse_rfc3339(line.split(' ').next().unwrap()).unwrap(), fields.map(field))
    };
    log.split_inclusive('\n').filter(|line| line.contains(words) && line.ends_with('\n')).map(event).collect()
}

fn spread(mut seconds: Vec<f64>) -> String {
    seconds.sort_by(f64::total_cmp);
    let [median, worst] = [seconds.len() / 2, seconds.len() - 1].map(|at| seconds[at]);
    format!("median {median:.3} s, worst {worst:.3} s of {}", seconds.len())
}

fn resident_mebibytes(process: u32) -> f64 {
    status_mebibytes(process, "VmRSS:")
}

fn status_mebibytes(process: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

/// Kills a coordinator, and returns its log.
fn kill_and_read_log(process: &mut Option<Daemon>) -> String {
    let process = process.take().unwrap();
    support::signal(process.id(), "KILL");
    process.finish().stderr
}

/// Counts the commits in these logs that repeat an earlier step.
fn redone_steps(logs: &str) -> usize {
    let steps: Vec<_> =
        events(logs, " committed ", ["step"]).into_iter().map(|(_, [step])| step as u64).collect();
    steps.len() - std::collections::HashSet::<&u64>::from_iter(&steps).len()
}

/// The index of the leading coordinator, if there is one.
fn leader(cluster: &support::Cluster) -> Option<usize> {
    let leads = |log: String| log.rfind("leading the cluster") > log.rfind("has not renewed");
    cluster
        .coordinators
        .iter()
        .position(|one| one.process.as_ref().is_some_and(|process| leads(process.stderr())))
}
