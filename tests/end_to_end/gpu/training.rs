//! Whole jobs on a card: alone, together with a CPU, and as several ranks.

use super::Card;
use crate::learning::learn_the_demo;
use crate::support::{AGREEMENT, Cluster, Daemon, ENDLESS, TestDir, disagreement, signal};

const TRAIN: &str =
    "steps = 30\nbatch = 8\nlearning_rate = 1e-3\ntext_encoder_learning_rate = 5e-4\nprecision = \"fp32\"\n";

#[test]
#[ignore = "needs a GPU"]
fn the_card_passes_its_self_test_in_fp32_and_fp16() {
    let card = Card::shared();
    let device =
        &TestDir::new().coord(&format!("doctor --json --threads 1 {}", card.option)).json()["devices"][0];
    println!("{device:#}");
    let checks = device["capability"]["precisions"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["failure"].is_null() || check["precision"] == "bf16"));
}

#[test]
#[ignore = "needs a GPU"]
fn the_card_alone_and_beside_a_cpu_agrees_with_the_cpu() {
    let card = Card::shared();
    let dir = TestDir::new();
    let (start, cpu) = (dir.untrained(true), dir.train_alone("cpu", TRAIN));
    for (name, workers, others) in [("card", 1, ""), ("mixed", 2, "--device cpu")] {
        dir.job(name, &format!("{TRAIN}[cluster]\nworkers = {workers}"));
        dir.coord(&format!("run {name}.toml {} {others} --threads 1", card.option)).succeeded();
        assert!(disagreement(&start, &cpu, &dir.lora(name)) < AGREEMENT, "{name}");
        assert!(dir.samples(name).iter().all(|&samples| samples > 0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_card_learns_the_demo_in_mixed_precision() {
    let card = Card::shared();
    for train in
        ["precision = \"auto\"", "precision = \"fp16\"\noptimizer = \"adamw8bit\"\nfrozen_weights = \"int8\""]
    {
        learn_the_demo(&TestDir::new(), train, &format!("{} --threads 1", card.option));
    }
}

/// NCCL refuses two ranks on one card of one host, so each agent poses as a host of its own.
#[test]
#[ignore = "needs a GPU"]
fn real_ranks_reduce_through_the_vendors_library_and_outlive_one_of_them() {
    let card = Card::exclusive();
    let cluster = Cluster::start();
    let agents = ["a", "b", "c"].map(|name| {
        let options = format!("{} --duty 25% --memory 2GiB", card.option);
        Daemon::agent(cluster.agent_command(name, &options).env("NCCL_HOSTID", name))
    });
    let job = cluster.detach("job", &format!("{ENDLESS}precision = \"fp32\"\n[cluster]\nworkers = 3"));
    cluster.wait_for_workers(&job, &["a", "b", "c"]);
    cluster.wait_for_progress(&job);
    signal(agents[2].id(), "KILL");
    cluster.wait_for_workers(&job, &["a", "b"]);
    cluster.wait_for_progress(&job);
    let logs = cluster.logs(&job);
    assert!(logs.matches("through their vendor's library").count() >= 2, "{logs}");
    assert!(!logs.contains("over streams"), "{logs}");
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}

#[test]
#[ignore = "needs a GPU"]
fn a_job_resumes_on_the_card_with_each_optimizers_state() {
    let (card, cluster) = (Card::shared(), Cluster::start());
    let (_agent, dir) = (cluster.agent("rig", &card.option), &cluster.dir);
    let start = dir.untrained(false);
    for optimizer in ["adamw", "adamw8bit", "adafactor", "prodigy", "lion"] {
        let train =
            |steps| format!("steps = {steps}\nbatch = 2\nprecision = 'fp32'\noptimizer = '{optimizer}'");
        let [whole, resumed] = [("whole", 6), ("resumed", 3)]
            .map(|(name, steps)| cluster.detach(&format!("{name}-{optimizer}"), &train(steps)));
        cluster.wait_for_state(&resumed, "succeeded");
        cluster.coord(&format!("resume {resumed} --steps 6")).succeeded();
        [&whole, &resumed].into_iter().for_each(|job| cluster.fetch_when_done(job));
        assert!(cluster.logs(&resumed).contains("resuming from"));
        let [whole, resumed] = ["whole", "resumed"].map(|name| dir.lora(&format!("{name}-{optimizer}")));
        assert!(
            disagreement(&start, &whole, &resumed) < super::matrix::change_bound(optimizer),
            "{optimizer}"
        );
    }
}
