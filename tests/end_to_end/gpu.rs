//! Every check that needs a card: `make test-gpu DEVICE=nvidia:0`.

use crate::learning::learn_the_demo;
use crate::support::{AGREEMENT, Desk, disagreement};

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
fn the_card_keeps_within_the_prediction_and_within_what_is_lent() {
    let desk = Desk::new();
    let run = |name: &str, options: String| {
        desk.job(name, "steps = 3\nbatch = 8\nresolution = 512\nprecision = \"fp32\"\ntiled_vae = true");
        desk.coord(&format!("run {name}.toml {} {options}", card())).succeeded();
        let worker = &desk.report(name)["workers"][0];
        let [peak, predicted] = ["peak_bytes", "predicted_bytes"].map(|key| worker[key].as_u64().unwrap());
        assert!(0 < peak && peak <= predicted, "{worker}");
        (peak, predicted)
    };
    let lent = run("roomy", String::new()).1 - (200 << 20);
    assert!(run("cramped", format!("--memory {lent}B")).0 <= lent);
    assert!(disagreement(&desk.untrained(false), &desk.lora("roomy"), &desk.lora("cramped")) < AGREEMENT);
}
