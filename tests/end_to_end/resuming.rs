//! A job that is stopped and resumed gives bit-identical weights.

use std::fs;

use crate::on_both_stores;
use crate::support::{Cluster, ENDLESS, Finished, Lora, TestDir, signal};

const TRAIN: &str = "steps = 60\nbatch = 6\nlearning_rate = 1e-3\n";

on_both_stores!(pausing_twice_and_adding_steps_give_identical_tensors);

fn pausing_twice_and_adding_steps_give_identical_tensors(cluster: Cluster) {
    let (dir, agent) = (&cluster.dir, cluster.agent("rig", "--duty 25%"));
    let train = "optimizer = \"adamw8bit\"\ntext_encoder_learning_rate = 5e-5\n";
    let job = cluster.detach("job", &format!("{ENDLESS}{train}"));
    cluster.coord("resume job").failed(2, &["paused or has ended"]);
    for _ in 0..2 {
        cluster.wait_for_progress(&job);
        cluster.coord("pause job").succeeded();
        let paused = cluster.status(&job);
        assert_eq!((&paused["state"], agent.children()), (&"paused".into(), vec![]));
        let model = format!("job-step{:08}.safetensors", paused["step"].as_u64().unwrap());
        assert!(paused["files"].as_array().unwrap().contains(&model.into()));
        cluster.coord("resume job --steps 1").failed(2, &["a new total from"]);
        cluster.coord("resume job").succeeded();
        cluster.wait_for_log(&job, &format!("resuming from the checkpoint of step {}\n", paused["step"]));
    }
    let steps = cluster.finish_endless_job(&job);
    let baseline = |name, steps| dir.train_alone(name, &format!("steps = {steps}\nbatch = 4\n{train}"));
    let first_result = dir.lora("job");
    assert_eq!(first_result, baseline("baseline", steps));

    cluster.coord("pause job").failed(2, &["succeeded already"]);
    cluster.coord("resume job").failed(2, &["--steps"]);
    cluster.coord(&format!("resume job --steps {}", steps + 5)).succeeded();
    cluster.fetch_when_done(&job);
    assert_eq!(dir.lora("job"), baseline("longer", steps + 5));
    assert_eq!(dir.report("job")["loss"], dir.report("longer")["loss"]);
    assert_eq!(Lora::read(&dir.path(&format!("out/job/job-step{steps:08}.safetensors"))), first_result);
}

#[test]
fn run_resumes_after_ctrl_c_a_crash_a_corrupt_checkpoint_and_added_steps() {
    let dir = TestDir::new();
    dir.job("job", &format!("{TRAIN}[checkpoint]\nevery = 5"));
    let start = || dir.start("run job.toml --device cpu --threads 1 --duty 10%");
    let mut run = start();
    run.wait_for_stderr("checkpoint at step 10");
    signal(run.id(), "STOP");
    let trainer = run.children()[0];
    signal(trainer, "STOP");
    dir.coord("run job.toml --device cpu").failed(2, &["another `coord run`"]);
    [(trainer, "CONT"), (run.id(), "CONT"), (run.id(), "INT")]
        .into_iter()
        .for_each(|(id, name)| signal(id, name));
    let step = run.wait_for_stderr("stands at step ").replace(" of 60", "");
    let Finished { code, stderr, .. } = run.finish();
    assert!(code == Some(1) && !stderr.contains("warning") && !stderr.contains("error"), "{stderr}");
    let so_far = Lora::read(&dir.path(&format!("out/job/job-step{step:0>8}.safetensors")));
    assert_eq!(so_far, dir.train_alone("shorter", &TRAIN.replace("60", &step)));

    let mut run = start();
    assert_eq!(run.wait_for_stderr("resuming from the checkpoint of step "), step);
    run.wait_for_stderr("saved a checkpoint");
    drop(run);

    // Corrupts two checkpoints, since the newest may not have been recorded before the crash.
    let checkpoints = dir.checkpoints("out/job/.coord/state/blobs");
    checkpoints.iter().rev().take(2).for_each(|(_, path)| fs::write(path, "damaged").unwrap());

    let again =
        |options| dir.coord(&format!("run job.toml --device cpu --threads 1 {options}")).succeeded().stderr;
    let output = again("");
    assert!(
        output.contains("is damaged or gone") && output.contains("resuming from the checkpoint"),
        "{output}"
    );
    assert_eq!(dir.lora("job"), dir.train_alone("baseline", TRAIN));
    assert!(again("").contains("trained already"));

    dir.edit("job.toml", "steps = 60", "steps = 62");
    assert!(again("").contains("resuming from the checkpoint of step 60"));
    let trained_on = dir.lora("job");
    assert!(again("--fresh").contains("encoding 12 images"));
    assert_eq!(dir.lora("job"), trained_on);
}
