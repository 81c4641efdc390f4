//! Every check that needs a card: `make test-gpu DEVICE=nvidia:0`.

use crate::learning::learn_the_demo;
use crate::support::{AGREEMENT, Cluster, Daemon, Desk, ENDLESS, disagreement, signal};

const TRAIN: &str =
    "steps = 30\nbatch = 8\nlearning_rate = 1e-3\ntext_encoder_learning_rate = 5e-4\nprecision = \"fp32\"\n";

fn card() -> String {
    let device = std::env::var("COORD_TEST_DEVICE").expect("name a card: make test-gpu DEVICE=nvidia:0");
    format!("--device {device}")
}

#[test]
#[ignore = "needs a GPU"]
fn the_card_passes_its_self_test_in_fp32_and_fp16() {
    let device = &Desk::new().coord(&format!("doctor --json {}", card())).json()["devices"][0];
    println!("{device:#}");
    let checks = device["capability"]["precisions"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["failure"].is_null() || check["precision"] == "bf16"));
}

#[test]
#[ignore = "needs a GPU"]
fn the_card_alone_and_beside_a_cpu_agrees_with_the_cpu() {
    let desk = Desk::new();
    let (start, cpu) = (desk.untrained(true), desk.train_alone("cpu", TRAIN));
    for (name, workers, others) in [("card", 1, ""), ("mixed", 2, "--device cpu")] {
        desk.job(name, &format!("{TRAIN}[cluster]\nworkers = {workers}"));
        desk.coord(&format!("run {name}.toml {} {others}", card())).succeeded();
        assert!(disagreement(&start, &cpu, &desk.lora(name)) < AGREEMENT, "{name}");
        assert!(desk.samples(name).iter().all(|&samples| samples > 0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_card_learns_the_demo_in_mixed_precision() {
    for train in
        ["precision = \"auto\"", "precision = \"fp16\"\noptimizer = \"adamw8bit\"\nfrozen_weights = \"int8\""]
    {
        learn_the_demo(&Desk::new(), train, &card());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_card_keeps_within_its_prediction_and_its_savers_change_nothing() {
    let desk = Desk::new();
    let run = |name: &str, train: &str, options: &str| {
        desk.job(
            name,
            &format!("{train}\nbatch = 4\nresolution = 256\nprecision = \"fp32\"\ntiled_vae = true"),
        );
        // So large that moving the optimizer's state to the host is among the savers that matter.
        desk.edit(&format!("{name}.toml"), "rank = 8", "rank = 512");
        desk.coord(&format!("run {name}.toml {} {options}", card()))
    };
    run("start", "steps = 1\nlearning_rate = 0", "").succeeded();
    run("roomy", "steps = 3", "").succeeded();

    let refusal = run("refused", "steps = 3", "--memory 1MiB").failed(1, &["it needs "]).stderr;
    let least = refusal.split("it needs ").nth(1).unwrap().split(" and ").next().unwrap();
    // The figure is rounded to a tenth of its unit.
    let rounding = if least.ends_with("GiB") { 52 << 20 } else { 2 << 20 };
    let lent = coord_agent::parse_memory(least).unwrap() + rounding;
    let said = run("cramped", "steps = 3", &format!("--memory {lent}B")).succeeded().stderr;
    assert!(said.contains("micro-batch 1") || said.contains("activation checkpointing"), "{said}");
    // Which savers are needed at the very edge depends on the card, so they are shown, not checked.
    println!("{said}");

    for name in ["roomy", "cramped"] {
        let worker = &desk.report(name)["workers"][0];
        let [peak, predicted] = ["peak_bytes", "predicted_bytes"].map(|key| worker[key].as_u64().unwrap());
        assert!(0 < peak && peak <= predicted, "{worker}");
    }
    assert!(disagreement(&desk.lora("start"), &desk.lora("roomy"), &desk.lora("cramped")) < AGREEMENT);
}

/// NCCL refuses two ranks on one card of one host, so each agent poses as a host of its own.
#[test]
#[ignore = "needs a GPU"]
fn real_ranks_reduce_through_the_vendors_library_and_outlive_one_of_them() {
    let cluster = Cluster::start();
    let agents = ["a", "b", "c"].map(|name| {
        let options = format!("{} --duty 25% --memory 3GiB", card());
        Daemon::agent(cluster.agent_command(name, &options).env("NCCL_HOSTID", name))
    });
    let job = cluster.detach("job", &format!("{ENDLESS}precision = \"fp32\"\n[cluster]\nworkers = 3"));
    cluster.wait_for_team(&job, &["a", "b", "c"]);
    cluster.wait_for_progress(&job);
    signal(agents[2].id(), "KILL");
    cluster.wait_for_team(&job, &["a", "b"]);
    cluster.wait_for_progress(&job);
    let logs = cluster.logs(&job);
    assert!(logs.matches("through their vendor's library").count() >= 2, "{logs}");
    assert!(!logs.contains("over streams"), "{logs}");
    cluster.assert_nothing_redone(&job);
    cluster.assert_agrees("job");
}
