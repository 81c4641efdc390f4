//! Queueing, priorities, cost caps, sweeps, planning and cancelling.

use serde_json::json;

use crate::on_both_stores;
use crate::support::{Cluster, Daemon, TestDir, signal, wait_for};

const ENDLESS: &str = "steps = 1000000\nbatch = 1\n";

on_both_stores!(a_job_waits_with_its_reason_runs_is_fetched_on_the_way_and_is_cancelled);

fn a_job_waits_with_its_reason_runs_is_fetched_on_the_way_and_is_cancelled(cluster: Cluster) {
    let dir = &cluster.dir;
    dir.job("long", ENDLESS);
    dir.edit("long.toml", "[output]", "[output]\nevery = 20");
    let mut submit = cluster.start_coord("submit long.toml --out followed");
    let id = submit.wait_for_stderr(" as job ");
    submit.wait_for_stderr("no agent is connected");
    signal(submit.id(), "INT");
    assert!(submit.finish().succeeded().stderr.contains("detached"));

    let listed = cluster.coord("jobs --json").json();
    let keys = ["id", "name", "state", "step", "steps"].map(|key| listed[0][key].clone());
    assert_eq!(keys, [json!(id), json!("long"), json!("queued"), json!(0), json!(1_000_000)]);

    let agent = cluster.agent("rig", "--memory 2GiB");
    cluster.wait_until("long", |status| status["files"][0] == "long-step00000020.safetensors");
    let agents = cluster.coord("agents --json").json();
    let device = &agents[0]["devices"][0];
    assert_eq!(
        (&agents[0]["name"], &device["job"], &device["usable_bytes"]),
        (&json!("rig"), &json!(id), &json!(2u64 << 30))
    );
    let table = cluster.coord("jobs").succeeded().stdout;
    assert!(["running", "loss 0.", " left"].iter().all(|word| table.contains(word)), "{table}");
    cluster.coord("fetch long").succeeded();
    assert!(dir.path("out/long/long-step00000020.safetensors").exists());
    assert_eq!(dir.report("long")["state"], "running");

    let logs = cluster.start_coord("logs long --follow");
    cluster.coord("cancel long").succeeded();
    assert_eq!(cluster.status(&id)["state"], "cancelled");
    assert!(logs.finish().succeeded().stdout.ends_with(" cancelled\n"));
    wait_for("the trainer to be killed", || agent.children().is_empty().then_some(()));

    let short = cluster.detach("short", "steps = 2");
    cluster.fetch_when_done(&short);
    assert!(
        !cluster.logs(&short).contains("encoding"),
        "its latents and text embeddings were cached by the first job"
    );
    cluster.coord("cancel short").failed(2, &["succeeded already"]);
}

#[test]
fn a_higher_priority_goes_first_and_equals_run_side_by_side() {
    let cluster = Cluster::start();
    let low = cluster.detach("low", ENDLESS);
    let high = ["x", "y"].map(|name| cluster.detach(name, &format!("{ENDLESS}[cluster]\npriority = 1")));
    let _agent = cluster.agent("rig", "--device cpu --device cpu");
    for job in &high {
        assert_eq!(cluster.wait_for_state(job, "running")["workers"].as_array().unwrap().len(), 1);
    }
    assert_eq!(cluster.status(&low)["reason"], "waiting for a device to come free");
    cluster.coord("cancel x").succeeded();
    cluster.wait_for_state(&low, "running");
}

#[test]
fn a_cost_cap_holds_a_job_back_and_a_priced_job_is_billed() {
    let cluster = Cluster::start();
    let _agent = cluster.agent("rented", "--price 3600");
    let expensive = cluster.detach("expensive", &format!("{ENDLESS}[cluster]\nmax_cost = 1"));
    cluster.wait_until(&expensive, |status| {
        status["reason"].as_str().is_some_and(|reason| reason.contains("raise `max_cost`"))
    });
    let cheap = cluster.detach("cheap", "steps = 2");
    assert!(cluster.wait_for_state(&cheap, "succeeded")["cost"].as_f64().unwrap() > 0.0);

    cluster.coord("resume expensive --max-cost 1e8").succeeded();
    cluster.wait_for_step(&expensive, 1);
    cluster.coord("resume expensive --max-cost 0").failed(2, &["already"]);
    assert_eq!(cluster.status(&expensive)["state"], "running");
}

#[test]
fn a_job_pauses_at_its_cost_cap_and_goes_on_under_a_higher_one() {
    let cluster = Cluster::start();
    // The trainer is far slower than its agent reports, so the forecast is far too low.
    let slowed = cluster.dir.wrapped_trainer(r#"set -- "${@/--duty=1/--duty=0.05}""#);
    let agent = Daemon::agent(cluster.agent_command("rented", "--price 3600").env("COORD_TRAINER", slowed));
    let forecast = |train: &str| {
        cluster.dir.job("job", train);
        cluster.coord("plan job.toml --json").json()["cost"].as_f64().unwrap()
    };
    let (train, samples) = ("steps = 200\nbatch = 1\n", "[samples]\nprompts = ['a']\nsteps = 50\nevery = 10");
    assert!(forecast(&format!("{train}{samples}")) > 3.0 * forecast(train));

    let job = cluster.detach("job", &format!("{train}[cluster]\nmax_cost = {}", forecast(train) + 10.0));
    let paused = cluster.wait_for_state(&job, "paused");
    assert!(paused["reason"].as_str().unwrap().contains(&format!("coord resume {job} --max-cost")));
    cluster.coord("resume job").failed(2, &["already", "--max-cost"]);
    drop(agent);
    cluster.wait_for_no_agents();
    let _agent = cluster.agent("rented", "--price 3600");
    cluster.coord("resume job --max-cost 1000").succeeded();
    cluster.fetch_when_done(&job);
    assert!(!cluster.logs(&job).contains("from step 0"));
    assert_eq!(cluster.dir.lora("job"), cluster.dir.train_alone("calm", train));
}

#[test]
fn a_prompt_is_encoded_once_for_all_jobs_and_gives_the_result_of_a_fresh_cache() {
    let cluster = Cluster::start();
    let _agent = cluster.agent("rig", "");
    let encoded_prompts = |name: &str, train: &str| {
        cluster.fetch_when_done(&cluster.detach(name, &format!("steps = 2\n{train}")));
        let logs = cluster.logs(name);
        let counts = logs.lines().filter_map(|line| line.split_once("encoding ")).map(|(_, count)| count);
        counts.filter(|count| count.contains("prompt")).collect::<String>()
    };
    assert_eq!(encoded_prompts("first", ""), "1 prompt");
    assert_eq!(encoded_prompts("again", ""), "");
    // Only the sample prompt and the empty negative prompt are new.
    assert_eq!(encoded_prompts("sampled", "[samples]\nprompts = ['a square']\nsteps = 1"), "2 prompts");
    assert_eq!(encoded_prompts("trained", "text_encoder_learning_rate = 1e-4\nclip_skip = 2"), "");
    assert_eq!(encoded_prompts("skipped", "clip_skip = 2"), "1 prompt");

    let dir = &cluster.dir;
    assert_eq!(dir.lora("again"), dir.train_alone("fresh", "steps = 2"));
    assert_eq!(dir.lora("skipped"), dir.train_alone("fresh-skipped", "steps = 2\nclip_skip = 2"));
    assert_ne!(dir.lora("skipped"), dir.lora("again"));
}

#[test]
fn a_sweep_trains_each_value_and_encodes_once() {
    let dir = TestDir::new();
    dir.job("try", "steps = 3\n[sweep]\ntrain.learning_rate = [1e-4, 1e-3]");
    let output = dir.coord("run try.toml --device cpu --threads 1 --out out").succeeded().stderr;
    assert_eq!(output.matches("encoding 12 images").count(), 1, "{output}");
    assert_eq!(
        dir.lora("try-learning_rate-0.001"),
        dir.train_alone("plain", "steps = 3\nlearning_rate = 1e-3")
    );
    assert_ne!(dir.lora("try-learning_rate-0.0001"), dir.lora("plain"));
}

#[test]
fn plan_shows_the_cluster_without_uploading_images_or_weights() {
    let cluster = Cluster::start();
    let _agents =
        [("ample", ""), ("tiny", "--memory 64MiB")].map(|(name, options)| cluster.agent(name, options));
    cluster.dir.job("job", "epochs = 2\nbatch = 4");
    let plan = cluster.coord("plan job.toml --json").json();
    assert_eq!([&plan["pictures"], &plan["steps"], &plan["devices"][0]["share"]], [12, 6, 4]);
    assert!(plan["total_seconds"].as_f64().unwrap() > 0.0);
    assert!(plan["devices"][1]["left_out"].as_str().unwrap().ends_with("and has 64.0 MiB"), "{plan:#}");
    assert!(cluster.coord("plan job.toml").succeeded().stdout.contains("left out: it needs"));

    let stored = std::fs::read_dir(cluster.dir.path("server/blobs")).unwrap().count();
    assert_eq!(stored, 7, "the manifest, four configs and the tokenizer's two files");
    assert_eq!(cluster.coord("jobs --json").json(), json!([]));
}
