//! Memory prediction on a card, and recovery when another process takes its memory.

use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use coord_proto::worker::report;

use super::Card;
use crate::support::{AGREEMENT, Cluster, ProxyEvent, TestDir, TrainerProxy, disagreement, program};

#[test]
#[ignore = "needs a GPU"]
fn the_card_keeps_within_its_prediction_and_its_savers_change_nothing() {
    let card = Card::exclusive();
    let dir = TestDir::new();
    let run = |name: &str, train: &str, options: &str| {
        dir.job(
            name,
            &format!("{train}\nbatch = 4\nresolution = 256\nprecision = \"fp32\"\ntiled_vae = true"),
        );
        // At this rank, moving the optimizer's state to the host saves a significant amount.
        dir.edit(&format!("{name}.toml"), "rank = 8", "rank = 512");
        dir.coord(&format!("run {name}.toml {} {options} --threads 1", card.option))
    };
    run("start", "steps = 1\nlearning_rate = 1e-30", "").succeeded();
    run("ample", "steps = 3", "").succeeded();

    let refusal = run("refused", "steps = 3", "--memory 1MiB").failed(1, &["it needs "]).stderr;
    let least = refusal.split("it needs ").nth(1).unwrap().split(" and ").next().unwrap();
    // The figure is rounded to a tenth of its unit.
    let rounding = if least.ends_with("GiB") { 52 << 20 } else { 2 << 20 };
    let limit = coord_agent::parse_memory(least).unwrap() + rounding;
    let output = run("tight", "steps = 3", &format!("--memory {limit}B")).succeeded().stderr;
    assert!(output.contains("micro-batch 1") || output.contains("activation checkpointing"), "{output}");
    // The memory plan at the minimum depends on the card, so it is printed and not checked.
    println!("{output}");

    for name in ["ample", "tight"] {
        let worker = &dir.report(name)["workers"][0];
        let [peak, predicted] = ["peak_bytes", "predicted_bytes"].map(|key| worker[key].as_u64().unwrap());
        assert!(0 < peak && peak <= predicted, "{worker}");
    }
    assert!(disagreement(&dir.lora("start"), &dir.lora("ample"), &dir.lora("tight")) < AGREEMENT);
}

/// Takes all but `spare` bytes of a trainer's card, until its standard input closes.
fn fill_card(trainer: u32, vendor: &str, spare: u64) -> Child {
    let environment = std::fs::read(format!("/proc/{trainer}/environ")).unwrap();
    let variables = environment.split(|&byte| byte == 0).filter_map(|entry| {
        let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
        Some([name, &value[1..]].map(std::ffi::OsStr::from_bytes).into())
    });
    let mut filler = Command::new(program("examples/fill-card"));
    filler
        .args([vendor, &spare.to_string()])
        .env_clear()
        .envs::<_, &std::ffi::OsStr, &std::ffi::OsStr>(variables)
        .env_remove("PYTORCH_ALLOC_CONF");
    let mut filler = filler.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let output = BufReader::new(filler.stdout.take().unwrap()).lines().next();
    println!("{}", output.expect("the card could not be filled").unwrap());
    filler
}

#[test]
#[ignore = "needs a GPU"]
fn a_card_that_another_process_fills_after_planning_takes_a_smaller_plan() {
    let (card, cluster, proxy) = (Card::exclusive(), Cluster::start(), TrainerProxy::default());
    let (_agent, dir) = (proxy.agent(&cluster, "rig", &card.option), &cluster.dir);
    let train = "steps = 2\nbatch = 16\nresolution = 256\nprecision = 'fp32'\nlearning_rate = 1e-3";
    cluster.fetch_when_done(&cluster.detach("ample", train));
    let runtime_bytes =
        cluster.coord("agents --json").json()[0]["devices"][0]["capability"]["runtime_bytes"].take();
    let peak =
        dir.report("ample")["workers"][0]["peak_bytes"].as_u64().unwrap() - runtime_bytes.as_u64().unwrap();

    let (filler, vendor) =
        (Arc::new(Mutex::new(None)), card.option.split([' ', ':']).nth(1).unwrap().to_owned());
    let held = filler.clone();
    proxy.set_hook(move |trainer, event| {
        if let ProxyEvent::Report(report::Body::Loaded(_)) = event {
            *held.lock().unwrap() = Some(fill_card(trainer, &vendor, peak / 2));
        }
    });
    let job = cluster.detach("tight", train);
    cluster.fetch_when_done(&job);
    filler.lock().unwrap().take().unwrap().wait().unwrap();

    let logs = cluster.logs(&job);
    // Prints the original error, which differs between cards and libraries.
    println!("{logs}");
    assert!(logs.contains("memory ran out; going on with"), "{logs}");
    assert!(disagreement(&dir.untrained(false), &dir.lora("ample"), &dir.lora("tight")) < AGREEMENT);
}
