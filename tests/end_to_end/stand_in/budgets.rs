//! Counts the operations, copies and synchronisations of a step. They limit a fast card, which waits for the host.

use coord_proto::worker::command;
use coord_test_servers::cached;
use serde_json::Value;

use super::{Trace, stand_in};
use crate::support::{AGREEMENT, Cluster, Daemon, ProxyEvent, TrainerProxy, disagreement};

/// The agent's trainers use micro-batches of one image, and launch each kernel themselves.
fn traced_agent(cluster: &Cluster, devices: &str) -> Daemon {
    traced_agent_with(cluster, devices, "off")
}

fn traced_agent_with(cluster: &Cluster, devices: &str, fast_paths: &str) -> Daemon {
    let (proxy, traces) = (TrainerProxy::default(), cluster.dir.path("traces"));
    proxy.set_hook(|_, event| {
        if let ProxyEvent::Command(command::Body::Open(open)) = event {
            open.memory_plans[0].micro_batch = 1;
        }
    });
    std::fs::create_dir(&traces).unwrap();
    Daemon::agent(
        proxy
            .agent_command(cluster, "rig", devices)
            .env("STAND_IN_TRACE", traces)
            .env("COORD_FAST_PATHS", fast_paths),
    )
}

/// Trains for two steps and for four. Half of the difference is each card's events in one steady-state step.
fn steady_step(cluster: &Cluster, train: &str, lora: &str) -> impl Fn(&str) -> Vec<f64> + use<> {
    let traces = |steps: u32| {
        cluster.dir.job("job", &format!("steps = {steps}\n{train}"));
        cluster.dir.edit("job.toml", "[lora]", &format!("[lora]\n{lora}"));
        let output = cluster.coord("submit job.toml").succeeded().stderr;
        assert!(!output.contains("warning"), "{output}");
        (Trace::take_all(&cluster.dir), output.contains("encoding "))
    };
    // A cluster's first job also encodes the images, and its traces come with the self-test's.
    let (short, _) = std::iter::repeat_with(|| traces(2)).find(|(_, has_encoded)| !has_encoded).unwrap();
    let (long, _) = traces(4);
    move |event| {
        long.iter().zip(&short).map(|(long, short)| (long.total(event) - short.total(event)) / 2.0).collect()
    }
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_step_synchronises_once_with_any_optimizer_dropout_and_number_of_micro_batches() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let _agent = traced_agent(&cluster, "--device nvidia:0");
    let dropouts = "conv_rank = 4\ndropout = 0.1\nrank_dropout = 0.1\nmodule_dropout = 0.1";
    let mut operations = Vec::new();
    for optimizer in
        ["adamw", "adamw8bit", "adafactor", "prodigy", "lion", "came", "dadaptadam", "adamwschedulefree"]
    {
        let step = steady_step(
            &cluster,
            &format!("batch = 2\nprecision = 'fp16'\noptimizer = '{optimizer}'"),
            dropouts,
        );
        assert_eq!((step("synchronisation"), step("bytes-pageable")), (vec![1.0], vec![0.0]), "{optimizer}");
        // Two images' inputs take 16 kB, and their masks would take 100 kB.
        assert!(step("bytes-to-card")[0] < 20e3, "{optimizer}");
        operations.push(step("operation")[0]);
    }
    println!("operations: {operations:?}");
    assert!(
        operations.iter().all(|&count| count < 1.5 * operations[0]),
        "an optimizer takes kernels for each tensor"
    );
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_step_takes_fewer_operations_than_release_15ebad3_and_half_of_diffusers() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let _agent = traced_agent(&cluster, "--device nvidia:0");
    let peers: Value =
        serde_json::from_slice(&std::fs::read(cached("references/operations.json")).unwrap()).unwrap();
    // The counts were measured by running this test with that release's programs in COORD_TEST_BIN.
    for (targets, release) in [("transformer", 721.0), ("attention", 555.0)] {
        let step = steady_step(&cluster, "batch = 1\nprecision = 'bf16'", &format!("targets = '{targets}'"));
        let (ours, theirs) = (step("operation")[0], peers[targets].as_f64().unwrap());
        println!("{targets}: {ours} operations; the release takes {release}, and diffusers {theirs}");
        assert!(ours <= 0.85 * release && ours <= 0.5 * theirs);
    }
}

#[test]
#[ignore = "needs the stand-in card"]
fn each_adapter_synchronises_once_and_takes_fewer_operations_than_lycoris() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let _agent = traced_agent(&cluster, "--device nvidia:0");
    let peers: Value =
        serde_json::from_slice(&std::fs::read(cached("references/operations.json")).unwrap()).unwrap();
    for (name, lora) in [("lokr", "kind = 'lokr'"), ("loha", "kind = 'loha'"), ("dora", "dora = true")] {
        let ours = steady_step(&cluster, "batch = 1\nprecision = 'bf16'", lora)("operation")[0];
        let theirs = peers[name].as_f64().unwrap();
        let train = "batch = 1\nprecision = 'bf16'\noptimizer = 'prodigy'\nema = 0.9\n[loss]\nmultires_noise_iterations = 4";
        let step = steady_step(&cluster, train, &format!("{lora}\nmax_norm = 0.01"));
        println!(
            "{name}: {ours} operations, {} with max_norm and more; LyCORIS takes {theirs}",
            step("operation")[0]
        );
        assert_eq!((step("synchronisation"), step("bytes-pageable")), (vec![1.0], vec![0.0]), "{name}");
        assert!(ours < theirs && step("operation")[0] < 1.25 * ours, "{name}");
    }
}

#[test]
#[ignore = "needs the stand-in card"]
fn with_graphs_a_step_takes_under_fifty_launches_and_synchronises_once() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let _agent = traced_agent_with(&cluster, "--device nvidia:0", "on");
    let cases = [
        ("precision = 'bf16'", ""),
        ("precision = 'fp16'\ntext_encoder_learning_rate = 1e-4", "conv_rank = 4\ndropout = 0.1"),
        ("precision = 'bf16'", "kind = 'lokr'\ndora = true"),
    ];
    for (train, lora) in cases {
        let step = steady_step(&cluster, &format!("batch = 1\n{train}"), lora);
        println!("{train} {lora}: {} launches", step("operation")[0]);
        assert!(step("operation")[0] < 50.0, "{train} {lora}");
        assert_eq!(
            (step("synchronisation"), step("bytes-pageable")),
            (vec![1.0], vec![0.0]),
            "{train} {lora}"
        );
    }
}

const SHARED: &str = "batch = 6\nprecision = 'fp32'\nlearning_rate = 1e-3";

fn assert_agrees_with_the_cpu(cluster: &Cluster) {
    let dir = &cluster.dir;
    assert!(dir.samples("job").iter().all(|&samples| samples > 0));
    let cpu = dir.train_alone("cpu", &format!("steps = 4\n{SHARED}"));
    assert!(disagreement(&dir.untrained(false), &cpu, &dir.lora("job")) < AGREEMENT);
}

#[test]
#[ignore = "needs the stand-in card"]
fn two_cards_under_nccl_copy_no_gradient_to_the_host() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let _agent = traced_agent(&cluster, "--device nvidia:0 --device nvidia:1");
    let step = steady_step(&cluster, &format!("{SHARED}\n[cluster]\nworkers = 2"), "");
    // Either card may export the model, so only their sum is steady. What remains is a loss and a norm for each
    // of the six micro-batches, and the total's norm.
    assert_eq!(step("bytes-to-host").iter().sum::<f64>(), 4.0 * 13.0);
    assert_agrees_with_the_cpu(&cluster);
}

#[test]
#[ignore = "needs the stand-in card"]
fn both_vendors_share_a_job_through_pinned_memory() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let _agent = traced_agent(&cluster, "--device nvidia:0 --device nvidia:1 --device amd:0");
    let step = steady_step(&cluster, &format!("{SHARED}\n[cluster]\nworkers = 3"), "");
    let logs = cluster.logs("job");
    let group = logs.lines().find(|line| line.ends_with("reduce through their vendor's library")).unwrap();
    assert_eq!(["nvidia:0", "nvidia:1", "amd:0"].map(|card| group.contains(card)), [true, true, false]);
    assert!(step("bytes-to-host").iter().sum::<f64>() > 3e5);
    assert_eq!(step("bytes-pageable").iter().sum::<f64>(), 0.0);
    assert_agrees_with_the_cpu(&cluster);
}
