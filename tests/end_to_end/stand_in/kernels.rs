//! The fused kernels, which the real NVRTC compiles and whose source the stand-in runs.

use serde_json::Value;

use super::{Trace, stand_in};
use crate::support::{Cluster, Daemon, Lora, TestDir, disagreement, repository};

fn checks(device: &str, lacks: &str) -> Vec<Value> {
    let dir = TestDir::new();
    let mut command = dir.command(&format!("doctor --json --threads 1 --device {device}"));
    let shown =
        Daemon::start(command.env("STAND_IN_KERNELS", "1").env("STAND_IN_LACKS", lacks)).finish().json();
    let checks = shown["devices"][0]["capability"]["kernels"].as_array().unwrap().clone();
    assert_eq!(checks.len(), 9, "{shown:#}");
    checks
}

#[test]
#[ignore = "needs the stand-in card"]
fn each_kernel_matches_libtorch_in_each_precision_and_is_off_if_it_is_wrong_or_slower() {
    let _card = stand_in();
    for check in checks("nvidia:0", "") {
        assert!(check["failure"].is_null(), "{check}");
    }
    for (lacks, words) in [("correct-kernels", "it is wrong"), ("fast-kernels", "times the speed")] {
        for check in checks("amd:0", lacks) {
            assert!(check["failure"].as_str().is_some_and(|failure| failure.contains(words)), "{check}");
        }
    }
}

/// Returns the job's log, the operations that were launched, and the weights after the first step and the last.
fn train(cluster: &Cluster, agent: &str, family: &str, lora: &str) -> (String, Vec<String>, [Lora; 2]) {
    let base = match family {
        "shapes" => repository("tests/fixtures/shapes-sd"),
        _ => coord_test_servers::cached("references").join(family),
    };
    let [first, last] = [1, 4].map(|steps| {
        let name = format!("{agent}-{family}-{steps}");
        let job = format!(
            "model.base = {base:?}\ndata = [{{images = {:?}, prompt = 'a sks circle'}}]\nlora = {{{lora}}}\n\
             output.precision = 'fp32'\ncluster.agents = ['{agent}']\n\
             train = {{steps = {steps}, batch = 2, resolution = 64, precision = 'fp32', schedule = 'constant'}}",
            repository("docs/examples/demo/images")
        );
        cluster.dir.write(&format!("{name}.toml"), job);
        cluster.coord(&format!("submit {name}.toml")).succeeded();
        name
    });
    let events = Trace::take_all(&cluster.dir).into_iter().flat_map(|trace| trace.0);
    let operations = events.filter(|(event, _)| event == "operation").map(|(_, name)| name).collect();
    (cluster.logs(&last), operations, [first, last].map(|name| cluster.dir.lora(&name)))
}

#[test]
#[ignore = "needs the stand-in card"]
fn fused_kernels_train_what_libtorchs_do_and_replay_in_graphs() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    std::fs::create_dir(cluster.dir.path("traces")).unwrap();
    let _agents =
        [("fused", "nvidia:0", "on"), ("plain", "nvidia:1", "off")].map(|(name, device, fast_paths)| {
            let mut command = cluster.agent_command(name, &format!("--device {device}"));
            command.env("STAND_IN_KERNELS", "1").env("STAND_IN_TRACE", cluster.dir.path("traces"));
            Daemon::agent(command.env("COORD_FAST_PATHS", fast_paths))
        });
    let cases = [
        ("shapes", "conv_rank = 4, dropout = 0.1", ["group_norm_backward_Fp32", "gate_backward_Fp32"]),
        (
            "sdxl",
            "kind = 'lokr', targets = 'all', dora = true",
            ["group_norm_backward_Fp32", "gate_backward_Fp32"],
        ),
        ("klein", "", ["modulate_backward_Fp32", "gate_backward_Fp32"]),
    ];
    for (family, lora, kernels) in cases {
        Trace::take_all(&cluster.dir);
        let (log, operations, [_, fused]) = train(&cluster, "fused", family, lora);
        assert!(log.contains("fused kernels are on: channels-last group norm, gated"), "{log}");
        assert!(log.contains("graphs are on") && !log.contains("are off"), "{log}");
        assert!(kernels.iter().all(|&kernel| operations.contains(&kernel.into())), "{family}");
        let (log, operations, [first, plain]) = train(&cluster, "plain", family, lora);
        assert!(
            !log.contains("fused kernels") && !operations.iter().any(|name| name.ends_with("_Fp32")),
            "{log}"
        );
        let error = disagreement(&first, &plain, &fused);
        println!("{family}: {error:.1e}");
        assert!(error < 1e-3, "{family}: {error}");
    }
}
