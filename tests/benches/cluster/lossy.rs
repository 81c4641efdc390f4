//! Measures the speed-up of the lossy sync modes on a slow link, and their cost in held-out loss.

use std::fs;

use serde_json::Value;

use crate::support::{Cluster, Network, TestDir, repository};

const STEPS: u32 = 600;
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
        let job = cluster.status(name)["id"].as_str().unwrap().to_owned();
        let commits = crate::events(
            &cluster.coordinators[0].process().stderr(),
            &format!(" committed job=\"{job}\""),
            ["step"],
        );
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

fn quality(interval: u64, workers: u32, steps: u32) {
    let dir = TestDir::new();
    let reduction = |seed: u32, keys: &str| {
        write_job(&dir, "job", seed, steps, &format!("workers = {workers}\n{keys}"));
        dir.coord(&format!("run job.toml --fresh --threads 1 {}", "--device cpu ".repeat(workers as usize)))
            .succeeded();
        let losses = &dir.report("job")["validation"];
        losses[0]["loss"].as_f64().unwrap() - losses[1]["loss"].as_f64().unwrap()
    };
    let exact = [1, 2, 3].map(|seed| reduction(seed, ""));
    for keys in ["sync = 'compressed'".into(), format!("sync = 'local'\nsync_every = {interval}")] {
        let kept = Vec::from_iter(
            (1..).zip(exact).map(|(seed, exact)| format!("{:.1}%", 100.0 * reduction(seed, &keys) / exact)),
        );
        println!(
            "{workers} workers, {steps} steps, {}: {} of exact's reduction in held-out loss",
            keys.replace('\n', ", "),
            kept.join(", ")
        );
    }
}

pub fn run() {
    quality(speed(), 2, STEPS);
    // A harder case: far from convergence, with more workers and few sync rounds.
    quality(16, 4, 160);
}
