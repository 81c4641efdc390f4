//! Measures the speed-up of the lossy sync modes on a slow link, and their cost in held-out loss.

use std::fs;
use std::time::SystemTime;

use serde_json::Value;

use crate::distant;
use crate::support::{Cluster, Network, TestDir, repository};

const STEPS: u32 = 600;
/// A harder case: far from convergence, with few steps for each worker.
const SHORT_STEPS: u32 = 160;
/// The time to send one gradient, as a multiple of one worker's step time.
const SLOWNESS: f64 = 3.0;

/// The demo's subject: nine images to train on, and three to hold out.
fn write_job(dir: &TestDir, name: &str, seed: u32, steps: u32, cluster: &str) {
    for number in 0..12 {
        let image = fs::read(repository(&format!("docs/examples/demo/images/{number:02}.png"))).unwrap();
        dir.write(&format!("{}/{number}.png", if number < 9 { "seen" } else { "unseen" }), image);
    }
    let job = format!(
        "model.base = {:?}\nvalidation.images = 'unseen'\nlora.rank = 8\noutput.precision = 'fp32'\n\
         data = [{{images = 'seen', prompt = 'a photo of a sks circle'}}]\n\
         train = {{steps = {steps}, batch = 4, learning_rate = 1e-3, schedule = 'cosine', seed = {seed}}}\n[cluster]\n{cluster}",
        repository("tests/fixtures/shapes-sd")
    );
    dir.write(&format!("{name}.toml"), job);
}

fn commits<const N: usize>(
    cluster: &mut Cluster,
    name: &str,
    fields: [&str; N],
) -> Vec<(SystemTime, [f64; N])> {
    let words = format!(" committed job={}", cluster.status(name)["id"]);
    crate::events(&cluster.coordinators[0].process().stderr(), &words, fields)
}

/// Prints each mode's speed, and returns the sync interval that the scheduler chose, in steps.
fn speed() -> u64 {
    let network = Network::new(2);
    let mut cluster = Cluster::at(TestDir::new(), &format!("{}.254", network.subnet), "");
    let mut seconds_per_step = |name: &str, steps: u32, keys: &str| {
        let _agents = [1, 2].map(|machine| network.agent(&cluster, machine, ""));
        write_job(&cluster.dir, name, 1, steps, keys);
        cluster.coord(&format!("submit {name}.toml")).succeeded();
        let lines = cluster.coord(&format!("logs {name} --json")).stdout;
        let output: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let interval = output.iter().find_map(|line| {
            line["text"].as_str()?.split(" every ").nth(1)?.split(' ').next()?.parse::<u64>().ok()
        });
        let commits = commits(&mut cluster, name, ["step"]);
        let ((from, [first]), (to, [last])) = (commits[0], commits[commits.len() - 1]);
        let bytes = fs::metadata(cluster.dir.path(&format!("out/{name}/{name}.safetensors"))).unwrap().len();
        (to.duration_since(from).unwrap().as_secs_f64() / (last - first), interval, bytes)
    };
    let (alone, _, bytes) = seconds_per_step("alone", STEPS / 2, "workers = 1");
    let kilobits = bytes as f64 / 125.0 / (SLOWNESS * alone);
    (1..=2).for_each(|machine| {
        network.limit_uplink(machine, &format!("rate {kilobits:.0}kbit burst 8kb latency 100ms"))
    });
    println!("one worker takes {alone:.4} s a step; the links are set to {kilobits:.0} kbit/s");
    let mut chosen = 0;
    for (sync, steps) in [("exact", 40), ("compressed", 100), ("local", STEPS)] {
        let (seconds, interval, _) = seconds_per_step(sync, steps, &format!("workers = 2\nsync = '{sync}'"));
        println!("two workers, {sync}: {:.2} times the samples a second of one", alone / seconds);
        chosen = interval.unwrap_or(chosen);
    }
    chosen
}

/// Prints how much of an exchange is hidden behind the backward pass, when sending takes half as long as a member computes.
pub fn overlap() {
    let network = Network::new(2);
    let mut cluster = Cluster::at(TestDir::new(), &format!("{}.254", network.subnet), "");
    let mut train = |name: &str| {
        let _agents = [1, 2].map(|machine| network.agent(&cluster, machine, ""));
        cluster.dir.job(name, "steps = 16\nbatch = 24\nresolution = 192\n[cluster]\nworkers = 2");
        cluster.coord(&format!("submit {name}.toml")).succeeded();
        let commits = &commits(&mut cluster, name, ["busy_seconds"])[3..];
        let steps = commits.len() as f64 - 1.0;
        let seconds = commits[commits.len() - 1].0.duration_since(commits[0].0).unwrap().as_secs_f64();
        let bytes = fs::metadata(cluster.dir.path(&format!("out/{name}/{name}.safetensors"))).unwrap().len();
        (seconds / steps, commits[1..].iter().map(|(_, [busy])| busy).sum::<f64>() / steps, bytes as f64)
    };
    let (_, computing, bytes) = train("unlimited");
    let (sending, kilobits) = (computing / 2.0, bytes / 125.0 / (computing / 2.0));
    (1..=2).for_each(|machine| {
        network.limit_uplink(machine, &format!("rate {kilobits:.0}kbit burst 4kb latency 200ms"))
    });
    for round in 0..3 {
        let (step, computing, _) = train(&format!("limited{round}"));
        println!(
            "a step of {step:.3} s computes for {computing:.3} s and sends for {sending:.3} s: {:.0}% of that is hidden",
            100.0 * (computing + sending - step) / sending
        );
    }
}

/// The fall in held-out loss.
fn learning(dir: &TestDir, name: &str) -> f64 {
    let losses = &dir.report(name)["validation"];
    losses[0]["loss"].as_f64().unwrap() - losses[1]["loss"].as_f64().unwrap()
}

fn learning_here(seed: u32, steps: u32, workers: u32, keys: &str) -> f64 {
    let dir = TestDir::new();
    write_job(&dir, "job", seed, steps, &format!("workers = {workers}\n{keys}"));
    dir.coord(&format!("run job.toml --threads 1 {}", "--device cpu ".repeat(workers as usize))).succeeded();
    learning(&dir, "job")
}

fn percentages(fractions: impl IntoIterator<Item = f64>) -> String {
    Vec::from_iter(fractions.into_iter().map(|fraction| format!("{:.1}%", 100.0 * fraction))).join(", ")
}

/// `exact` is each seed's learning with exact sync, which does not depend on the workers.
fn quality(workers: u32, steps: u32, keys: &str, exact: [f64; 3]) {
    let kept = (1..).zip(exact).map(|(seed, exact)| learning_here(seed, steps, workers, keys) / exact);
    println!(
        "{workers} workers, {steps} steps, {}: {} of exact's learning",
        keys.replace('\n', ", "),
        percentages(kept)
    );
}

/// Trains with `sync = "local"` and the planner's rounds, on 20 Mbit/s links with round trips of 100 ms.
fn across_the_internet(workers: u32, steps: u32, exact: [f64; 3]) {
    let network = Network::new(workers);
    let _line = distant::connect(&network, workers, "rate 20mbit burst 32kb");
    let mut cluster = Cluster::at(TestDir::new(), &distant::address(&network, distant::HERE), "");
    // Together the workers use one core, so that each runs as if it had its own slower device.
    let options = format!("--duty {}%", 100 / workers);
    let _agents =
        Vec::from_iter((1..=workers).map(|machine| distant::agent(&network, &cluster, machine, &options)));
    let train = |(seed, exact): (u32, f64)| {
        let name = format!("seed{seed}");
        write_job(&cluster.dir, &name, seed, steps, &format!("workers = {workers}\nsync = 'local'"));
        cluster.coord(&format!("submit {name}.toml")).succeeded();
        let commits = commits(&mut cluster, &name, ["mean_busy_seconds"]);
        let seconds = commits[commits.len() - 1].0.duration_since(commits[0].0).unwrap().as_secs_f64();
        let computing = commits[1..].iter().map(|(_, [busy])| busy).sum::<f64>() / seconds;
        ((learning(&cluster.dir, &name) / exact, computing), commits.len())
    };
    let ((kept, computing), rounds): ((Vec<_>, Vec<_>), Vec<_>) = (1..).zip(exact).map(train).unzip();
    println!(
        "{workers} distant workers, {steps} steps in {rounds:?} rounds: {} of exact's learning, computing for {}",
        percentages(kept),
        percentages(computing)
    );
}

fn exact(steps: u32) -> [f64; 3] {
    [1, 2, 3].map(|seed| learning_here(seed, steps, 1, ""))
}

pub fn distant(workers: u32, steps: u32) {
    across_the_internet(workers, steps, exact(steps));
}

pub fn run() {
    let (long, short) = (exact(STEPS), exact(SHORT_STEPS));
    for (workers, steps, interval, exact) in [(2, STEPS, speed(), long), (4, SHORT_STEPS, 16, short)] {
        quality(workers, steps, "sync = 'compressed'", exact);
        quality(workers, steps, &format!("sync = 'local'\nsync_every = {interval}"), exact);
    }
}
