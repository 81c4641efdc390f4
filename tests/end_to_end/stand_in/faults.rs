//! Cards, drivers and libraries with missing features or faults.

use std::process::Command;

use coord_proto::worker::{MemoryPlan, command};
use serde_json::{Value, json};

use super::{Trace, stand_in};
use crate::support::{Cluster, Daemon, ENDLESS, ProxyEvent, TestDir, TrainerProxy, signal, wait_for};

fn doctor(device: &str, lacks: &str) -> Value {
    let dir = TestDir::new();
    let mut command = dir.command(&format!("doctor --json --threads 1 --device {device}"));
    Daemon::start(command.env("STAND_IN_LACKS", lacks)).finish().json()["devices"][0].take()
}

fn each_precision(device: &Value, key: &str) -> Vec<Value> {
    device["capability"]["precisions"].as_array().unwrap().iter().map(|check| check[key].clone()).collect()
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_sticky_error_in_bf16_leaves_the_other_precisions_and_rccl_is_found() {
    let (_card, device) = (stand_in(), doctor("amd:0", "bf16"));
    let failures = each_precision(&device, "failure");
    assert!(failures[0].is_null() && failures[2].is_null(), "{device:#}");
    assert!(failures[1].as_str().unwrap().contains("HIP error: no kernel image"), "{device:#}");
    assert_eq!(device["capability"]["collective"], "rccl");
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_fast_path_that_fails_its_self_test_is_turned_off() {
    let _card = stand_in();
    let cases = [
        ("nvidia:0", "fused-attention", json!([]), false),
        ("nvidia:0", "cudnn-attention", json!(["COORD_ATTENTION=no-cudnn"]), true),
        ("nvidia:0", "expandable-segments", json!(["PYTORCH_ALLOC_CONF=expandable_segments:False"]), true),
        ("amd:0", "correct-attention", json!(["COORD_ATTENTION=unfused"]), false),
    ];
    for (device, lacks, variables, is_fused) in cases {
        let device = doctor(device, lacks);
        assert_eq!(
            (&device["variables"], each_precision(&device, "fused_attention")),
            (&variables, vec![json!(is_fused); 3]),
            "{lacks}"
        );
        assert!(each_precision(&device, "failure").iter().all(Value::is_null), "{device:#}");
    }
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_card_whose_graphs_fail_the_self_test_works_without_them() {
    let _card = stand_in();
    for (lacks, words) in [("graphs", "not supported"), ("correct-graphs", "a replay is wrong")] {
        let device = doctor("nvidia:0", lacks);
        let Value::String(failure) = &device["capability"]["graphs_failure"] else { panic!("{device:#}") };
        assert!(failure.contains(words) && device["capability"]["graphs"] == false, "{device:#}");
        assert!(each_precision(&device, "failure").iter().all(Value::is_null), "{device:#}");
    }
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_card_whose_second_stream_fails_its_check_streams_weights_in_the_first() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let (dir, proxy) = (&cluster.dir, TrainerProxy::default());
    proxy.set_hook(|_, event| {
        if let ProxyEvent::Command(command::Body::Open(open)) = event {
            let plan = MemoryPlan {
                gradient_checkpointing: true,
                offloaded_activations: true,
                streamed_percent: 100,
                ..open.memory_plans[0]
            };
            open.memory_plans = vec![plan];
        }
    });
    std::fs::create_dir(dir.path("traces")).unwrap();
    let weights =
        [("sound", ""), ("absent", "streams"), ("disordered", "stream-order")].map(|(name, lacks)| {
            let mut command = proxy.agent_command(&cluster, name, "--device nvidia:0");
            let _agent =
                Daemon::agent(command.env("STAND_IN_LACKS", lacks).env("STAND_IN_TRACE", dir.path("traces")));
            let agents = cluster.coord("agents --json").json();
            let agent = agents.as_array().unwrap().iter().find(|agent| agent["name"] == name).unwrap();
            assert_eq!(agent["devices"][0]["capability"]["copies_overlap"], lacks.is_empty());
            Trace::take_all(dir);
            let train = format!("steps = 2\nprecision = 'fp32'\n[cluster]\nagents = ['{name}']");
            cluster.fetch_when_done(&cluster.detach(name, &train));
            // The check itself copies 64 MiB in the second stream.
            let overlapped: f64 =
                Trace::take_all(dir).iter().map(|trace| trace.total("bytes-overlapped")).sum();
            assert_eq!(overlapped > f64::from(64 << 20), lacks.is_empty(), "{name}");
            dir.lora(name)
        });
    assert!(weights[1] == weights[0] && weights[2] == weights[0]);
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_driver_that_would_spill_to_host_memory_is_limited_to_the_plan() {
    let (_card, cluster, proxy) = (stand_in(), Cluster::start(), TrainerProxy::default());
    // The user's own allocator settings must not override the limit.
    let variables = [
        ("STAND_IN_LACKS", "hard-limit"),
        ("STAND_IN_MEMORY_MIB", "800"),
        ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64"),
    ];
    let mut command = proxy.agent_command(&cluster, "rig", "--device nvidia:0");
    // The agent gets its own simulated machine, so that no other test takes the card's memory.
    let _agent = Daemon::agent(command.envs(variables).env("STAND_IN_MACHINE", cluster.dir.path("")));
    proxy.set_hook(|_, event| {
        if let ProxyEvent::Command(command::Body::Open(open)) = event {
            open.memory_plans.insert(0, MemoryPlan { micro_batch: 24, ..Default::default() });
        }
    });
    let job = cluster.detach("job", "steps = 1\nbatch = 24\nresolution = 256\nprecision = 'fp32'");
    cluster.fetch_when_done(&job);
    assert!(cluster.logs(&job).contains("memory ran out; going on with"));
    assert!(cluster.dir.report("job")["workers"][0]["peak_bytes"].as_u64().unwrap() <= 800 << 20);
}

#[test]
#[ignore = "needs the stand-in card"]
fn a_trainer_whose_card_stays_blocked_after_an_abort_is_replaced() {
    let (_card, cluster) = (stand_in(), Cluster::start());
    let dir = &cluster.dir;
    dir.write("nccl/hang-abort", "");
    let agents = [("a", 0), ("b", 1)].map(|(name, index)| {
        let mut command = cluster.agent_command(name, &format!("--device nvidia:{index} --duty 15%"));
        Daemon::agent(command.env("STAND_IN_NCCL", dir.path("nccl")))
    });
    let job = cluster.detach("job", &format!("{ENDLESS}precision = 'fp32'\n[cluster]\nworkers = 2"));
    cluster.wait_for_step(&job, 2);
    dir.write("nccl/hang", "");
    wait_for("both ranks to be in a call that hangs", || {
        let calls = std::fs::read_to_string(dir.path("nccl/calls")).unwrap().matches("reduce").count();
        (calls as u64 >= 2 * (cluster.step(&job) + 1)).then_some(())
    });
    signal(agents[1].id(), "KILL");
    cluster.wait_for_log(&job, "NCCL could not abort a reduction");
}

/// The real NVRTC needs no card. libtorch opens it by its full path, and it then opens its builtins by name.
#[test]
#[ignore = "needs the stand-in card"]
fn nvrtc_compiles_a_kernel_in_the_trainers_environment() {
    let (_card, dir) = (stand_in(), TestDir::new());
    let libtorch = dir.coord("setup --build cu130").succeeded().stdout;
    let source = r#"
        #include <dlfcn.h>
        #include <stdio.h>
        int main(int count, char **arguments) {
            void *nvrtc = dlopen(arguments[1], RTLD_NOW), *program;
            int (*create)(void **, char *, char *, int, void *, void *) = dlsym(nvrtc, "nvrtcCreateProgram");
            int (*compile)(void *, int, void *) = dlsym(nvrtc, "nvrtcCompileProgram");
            create(&program, "__global__ void one(float *x) { *x = 1; }", "one.cu", 0, 0, 0);
            fprintf(stderr, "NVRTC returned %d.", compile(program, 0, 0));
        }"#;
    dir.write("probe.c", source);
    assert!(
        Command::new("cc")
            .args(["probe.c", "-o", "probe"])
            .current_dir(dir.path(""))
            .status()
            .unwrap()
            .success()
    );

    let trainer = dir
        .wrapped_trainer(&format!("./probe {}/../nvidia/cu13/lib/libnvrtc.so.13; exit 1", libtorch.trim()));
    let mut doctor = dir.command("doctor --device nvidia:0");
    let shown = Daemon::start(doctor.env("COORD_TRAINER", trainer).env_remove("COORD_LIBTORCH_NVIDIA"))
        .finish()
        .stdout;
    assert!(shown.contains("NVRTC returned 0."), "{shown}");
}
