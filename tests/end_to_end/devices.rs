//! A job fits its device or fails before it starts, and nothing falls back silently.

use std::process::Command;

use crate::support::{AGREEMENT, Daemon, Finished, TestDir, disagreement, program};

/// Runs a command with all GPUs hidden.
fn without_gpus(command: &mut Command) -> Finished {
    Daemon::start(command.env("CUDA_VISIBLE_DEVICES", "").env("ROCR_VISIBLE_DEVICES", "")).finish()
}

#[test]
fn the_cpu_is_never_used_unasked() {
    let dir = TestDir::new();
    dir.job("job", "steps = 1");
    without_gpus(&mut dir.command("run job.toml")).failed(2, &["no GPU can be used", "--device cpu"]);
    without_gpus(&mut dir.command("run job.toml --device nvidia:0")).failed(2, &["nvidia:0 cannot be used"]);
    without_gpus(&mut dir.command("run job.toml --device amd:0 --device cpu"))
        .failed(2, &["amd:0 cannot be used"]);
    assert!(!dir.path("out").exists());
}

#[test]
fn the_trainer_loads_the_gpu_back_end_itself_and_fails_without_a_card() {
    let trainer = program("coord-trainer");
    let self_test = |vendor| {
        without_gpus(
            Command::new(&trainer).args(["--vendor", vendor, "self-test"]).env_remove("LD_LIBRARY_PATH"),
        )
    };
    let (nvidia, amd) = (self_test("nvidia"), self_test("amd"));
    assert_eq!((nvidia.code, amd.code), (Some(1), Some(1)));
    assert!(
        nvidia.stderr.contains("libtorch_cuda.so loaded, but it finds no nvidia card"),
        "{}",
        nvidia.stderr
    );
    assert!(amd.stderr.contains("no working back end for amd"), "{}", amd.stderr);
}

#[test]
fn doctor_shows_what_works_and_the_remedy_for_what_does_not() {
    let dir = TestDir::new();
    let cpu = &dir.coord("doctor --device cpu --json").json()["devices"][0];
    let fp32 = &cpu["capability"]["precisions"][0];
    assert!(
        fp32["failure"].is_null() && fp32["fused_attention"] == true && fp32["flops"].as_f64() > Some(0.0),
        "{cpu:#}"
    );

    let broken =
        |variable, value| Daemon::start(dir.command("doctor --device cpu").env(variable, value)).finish();
    let shown = broken("COORD_RUNTIMES", dir.path("nowhere")).failed(1, &["1 of 1 devices"]).stdout;
    assert!(shown.contains("is not installed; run `coord setup`"), "{shown}");
    let shown = broken("COORD_TRAINER", dir.path("nowhere")).failed(1, &[]).stdout;
    assert!(shown.contains("does not start"), "{shown}");
}

#[test]
fn a_job_that_fits_nowhere_says_at_once_what_would_fit() {
    let dir = TestDir::new();
    dir.job("big", "steps = 1\nbatch = 1\nresolution = 1024");
    let run = || dir.coord("run big.toml --device cpu --threads 1 --memory 600MiB");
    run().failed(1, &["failed at step 0", "and has 600.0 MiB", "It would fit with tiled_vae = true"]);

    dir.edit("big.toml", "resolution = 1024", "resolution = 1024\ntiled_vae = true");
    run().succeeded();
    let worker = &dir.report("big")["workers"][0];
    let [peak, predicted] = ["peak_bytes", "predicted_bytes"].map(|key| worker[key].as_u64().unwrap());
    assert!(peak <= predicted && predicted <= 600 << 20, "{worker}");
}

#[test]
fn running_out_of_memory_switches_to_a_smaller_plan_and_loses_nothing() {
    let dir = TestDir::new();
    let train = "steps = 3\nbatch = 4\nresolution = 256\nlearning_rate = 1e-3\n";
    let ample = dir.train_alone("ample", train);
    let peak = dir.report("ample")["workers"][0]["peak_bytes"].as_u64().unwrap();

    // The planner assumes 4 GiB, but the trainer gets much less.
    let limit = peak - (30 << 20);
    let trainer = dir.wrapped_trainer(&format!("set -- \"${{@/#--memory=*/--memory={limit}}}\""));
    dir.job("tight", train);
    let mut run = dir.command("run tight.toml --device cpu --threads 1 --memory 4GiB");
    let output = Daemon::start(run.env("COORD_TRAINER", trainer)).finish().succeeded().stderr;
    assert!(output.contains("memory ran out; going on with"), "{output}");
    assert_eq!(dir.samples("tight"), [12]);
    assert!(disagreement(&dir.untrained(false), &ample, &dir.lora("tight")) < AGREEMENT);
}

#[test]
fn a_device_that_turns_out_too_slow_is_released() {
    let dir = TestDir::new();
    let train = "steps = 16\nbatch = 32\nlearning_rate = 1e-3\n";
    // The planner assumes equal devices, but one trainer runs at 2% duty.
    let slow_the_first = format!(
        "[[ $* == *serve* ]] && mkdir {:?} 2> /dev/null && set -- \"${{@/#--duty=*/--duty=0.02}}\"",
        dir.path("first")
    );
    dir.job("pair", train);
    let mut run = dir.command("run pair.toml --device cpu --device cpu --threads 1");
    run.env("COORD_TRAINER", dir.wrapped_trainer(&slow_the_first));
    let output = Daemon::start(&mut run).finish().succeeded().stderr;
    assert!(output.contains("letting "), "{output}");
    let samples = dir.samples("pair");
    assert!(samples.iter().all(|&count| count > 0) && samples.iter().sum::<u64>() == 512, "{samples:?}");
    let (start, alone) = (dir.untrained(false), dir.train_alone("alone", train));
    assert!(disagreement(&start, &alone, &dir.lora("pair")) < AGREEMENT);
}

#[test]
fn a_self_test_is_remembered_until_its_conditions_change_or_the_doctor_is_called() {
    let dir = TestDir::new();
    dir.job("job", "steps = 1");
    let trainer = dir.wrapped_trainer(&format!("[[ $* == *self-test* ]] && echo >> {:?}", dir.path("tests")));
    let tests_after = |line: &str, threads: &str| {
        let mut command = dir.command(&format!("{line} --device cpu"));
        Daemon::start(command.env("COORD_TRAINER", &trainer).env("MKL_NUM_THREADS", threads))
            .finish()
            .succeeded();
        std::fs::read(dir.path("tests")).unwrap().len()
    };
    assert_eq!([tests_after("plan job.toml", "1"), tests_after("run job.toml", "1")], [1, 1]);
    assert_eq!([tests_after("plan job.toml", "2"), tests_after("plan job.toml", "2")], [2, 2]);
    assert_eq!([tests_after("doctor", "2"), tests_after("plan job.toml", "2")], [3, 4]);
    dir.write("data/coord/self-tests/cpu", "damaged");
    assert_eq!(tests_after("plan job.toml", "2"), 5);
}
