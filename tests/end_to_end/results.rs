//! No result is overwritten or lost.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Mutex, OnceLock, mpsc};

use coord_blobs::Digest;
use coord_proto::worker::{Empty, report};

use crate::support::{
    AGREEMENT, Cluster, ENDLESS, Lora, ProxyEvent, TestDir, TrainerProxy, disagreement, repository, signal,
};

const RUN: &str = "run job.toml --device cpu --threads 1";
const SAMPLES: &str = "[samples]\nprompts = ['a sks circle']\nsteps = 2\n";

/// The hash of each file in a results folder, without the hidden and the earlier ones.
fn files(dir: &TestDir, folder: &str) -> BTreeMap<String, Digest> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(dir.path(folder)).unwrap().map(Result::unwrap) {
        match entry.file_name().into_string().unwrap() {
            name if [".coord", "earlier", "drawn"].contains(&name.as_str()) => {}
            name if entry.path().is_dir() => {
                let within = files(dir, &format!("{folder}/{name}"));
                found.extend(within.into_iter().map(|(path, hash)| (format!("{name}/{path}"), hash)));
            }
            name => drop(found.insert(name, Digest::of(fs::read(entry.path()).unwrap()))),
        }
    }
    found
}

#[test]
fn running_again_moves_the_earlier_runs_files_together() {
    let dir = TestDir::new();
    dir.job("job", &format!("steps = 4\nseed = 1\n{SAMPLES}"));
    dir.edit("job.toml", "[output]", "[output]\nevery = 3");
    assert!(!dir.coord(RUN).succeeded().stderr.contains("earlier"));
    let mut before = files(&dir, "out/job");
    dir.write("out/job/job-favourite.safetensors", "the user's own");

    dir.edit("job.toml", "every = 3", "every = 2");
    let start = "[model]\nstart = 'out/job/job.safetensors'";
    for (number, edit, flag) in
        [(1, ["seed = 1", "seed = 2"], ""), (2, [""; 2], "--fresh"), (3, ["[model]", start], "")]
    {
        dir.edit("job.toml", edit[0], edit[1]);
        let said = dir.coord(&format!("{RUN} {flag}")).succeeded().stderr;
        assert_eq!(said.matches(&format!("files to out/job/earlier/{number}\n")).count(), 1, "{said}");
        assert_eq!(files(&dir, &format!("out/job/earlier/{number}")), before);
        before = files(&dir, "out/job");
        assert!(
            before.remove("job-favourite.safetensors").is_some() && before.contains_key("job.safetensors")
        );
        assert!(!before.contains_key("job-step00000003.safetensors"));
    }
}

#[test]
fn fetching_another_job_of_the_same_name_keeps_the_first_ones_files() {
    let cluster = Cluster::start();
    let (dir, _agent) = (&cluster.dir, cluster.agent("rig", ""));
    let train = |rate| cluster.detach("job", &format!("steps = 2\nlearning_rate = {rate}\n{SAMPLES}"));
    cluster.fetch_when_done(&train(1e-3));
    let (first, second) = (files(dir, "out/job"), train(1e-4));
    cluster.fetch_when_done(&second);
    cluster.fetch_when_done(&second);
    assert_eq!(files(dir, "out/job/earlier/1"), first);
    assert!(files(dir, "out/job").keys().eq(first.keys()) && !dir.path("out/job/earlier/2").exists());
}

#[test]
fn sample_names_its_images_after_the_models_step_and_keeps_them_all() {
    let dir = TestDir::new();
    dir.job("job", &format!("steps = 3\n{SAMPLES}"));
    dir.edit("job.toml", "[output]", "[output]\nevery = 2");
    dir.coord(RUN).succeeded();
    for options in ["", "--prompt square", "--from out/job/job-step00000002.safetensors"] {
        let output = dir.coord(&format!("sample job.toml --device cpu --threads 1 {options}")).succeeded();
        assert!(!output.stderr.contains("step 0"), "{}", output.stderr);
    }
    let images = files(&dir, "out/job/drawn/samples");
    assert!(
        images.keys().eq(["2-00", "3-00", "3-01"].map(|end| format!("job-step0000000{end}.png")).iter()),
        "{images:?}"
    );
    fs::remove_file(dir.path("out/job/job.safetensors")).unwrap();
    dir.edit("job.toml", "rank = 8", "rank = 4");
    dir.coord("sample job.toml --device cpu --threads 1").succeeded();
    assert_eq!(
        files(&dir, "out/job/drawn/samples")["job-step00000002-01.png"],
        images["job-step00000002-00.png"]
    );
    assert_eq!(images["job-step00000003-00.png"], files(&dir, "out/job/samples")["job-step00000003-00.png"]);
}

#[test]
fn a_sweep_goes_into_the_folder_of_its_name_and_names_the_best_of_all_its_jobs() {
    let (dir, images) = (TestDir::new(), repository("docs/examples/demo/images"));
    let tables = format!("[validation]\nimages = {images:?}\n[sweep]\ntrain.learning_rate = [3e-3, 1e-9]");
    dir.job("job", &format!("steps = 10\n{tables}"));
    dir.edit("job.toml", "[model]", "name = 'dog'\n[model]");
    let said = dir.coord(RUN).succeeded().stderr;
    assert_eq!(said.matches("the lowest held-out loss").count(), 1, "{said}");
    assert!(
        said.ends_with("out/dog/dog-learning_rate-0.003/dog-learning_rate-0.003.safetensors\n"),
        "{said}"
    );
}

/// Kills the first trainer that reports a file with `words` in its name, and withholds its reports from then on.
fn killing_at_report(words: &'static str) -> TrainerProxy {
    let (proxy, victim) = (TrainerProxy::default(), OnceLock::new());
    proxy.set_hook(move |trainer, event| {
        let ProxyEvent::Report(body) = event else { return };
        if matches!(&*body, report::Body::File(file) if file.path.contains(words))
            && victim.set(trainer).is_ok()
        {
            signal(trainer, "KILL");
        }
        if victim.get() == Some(&trainer) {
            *body = report::Body::Heartbeat(Empty {});
        }
    });
    proxy
}

#[test]
fn what_a_lost_worker_had_not_delivered_is_made_again() {
    // Without a stored copy of step 2, only the survivor has its weights.
    for (lost, output) in [("step00000002.safetensors", "every = 2"), ("step00000002-01", "")] {
        let (cluster, proxy) = (Cluster::start(), killing_at_report(lost));
        let (dir, _agent) = (&cluster.dir, proxy.agent(&cluster, "rig", "--device cpu --device cpu"));
        let samples = "[samples]\nprompts = ['a circle', 'a square']\nsteps = 2\nevery = 2";
        for (name, workers) in [("job", 2), ("calm", 1)] {
            dir.job(name, &format!("steps = 5\nbatch = 2\n{samples}\n[cluster]\nworkers = {workers}"));
            dir.edit(&format!("{name}.toml"), "[output]", &format!("[output]\n{output}"));
            cluster.coord(&format!("submit {name}.toml")).succeeded();
        }
        let logs = cluster.logs("job");
        assert!(logs.contains("lost rig/cpu") && !logs.contains("never delivered"), "{logs}");
        assert_eq!(files(dir, "out/job").len(), files(dir, "out/calm").len());
        if !output.is_empty() {
            let [ours, calm] =
                ["job", "calm"].map(|name| Lora::read(&dir.path(&format!("out/{name}/{name}-{lost}"))));
            assert!(disagreement(&dir.untrained(false), &calm, &ours) < AGREEMENT);
        }
    }
}

#[test]
fn a_sample_that_went_missing_is_made_from_a_checkpoint_or_a_saved_model() {
    let (cluster, proxy) = (Cluster::start(), TrainerProxy::default());
    let (dir, _agent) = (&cluster.dir, proxy.agent(&cluster, "rig", ""));
    let cases = [
        ("lora", "", "every = 2"),
        ("lora", "every = 2", ""),
        ("full", "every = 2", ""),
        ("full", "every = 2\nformat = 'diffusers'", ""),
    ];
    for (number, (method, output, checkpoint)) in cases.into_iter().enumerate() {
        let (sender, withheld) = mpsc::channel();
        let sender = Mutex::new(Some(sender));
        proxy.set_hook(move |_, event| {
            if let ProxyEvent::Report(body) = event
                && let report::Body::File(file) = &*body
                && file.path.ends_with("step00000002-00.png")
                && let Some(sender) = sender.lock().unwrap().take()
            {
                sender.send(file.blob.clone().unwrap().sha256).unwrap();
                *body = report::Body::Heartbeat(Empty {});
            }
        });
        let name = format!("job{number}");
        dir.job(
            &name,
            &format!("steps = 4\nlearning_rate = 1e-3\n{SAMPLES}every = 2\n[checkpoint]\n{checkpoint}"),
        );
        dir.edit(&format!("{name}.toml"), "[lora]\nrank = 8\n[output]", &format!("[output]\n{output}"));
        dir.edit(&format!("{name}.toml"), "[model]", &format!("method = '{method}'\n[model]"));
        cluster.coord(&format!("submit {name}.toml")).succeeded();
        let made = files(dir, &format!("out/{name}/samples"))[&format!("{name}-step00000002-00.png")];
        assert_eq!(made.to_string(), withheld.recv().unwrap(), "{method} {output}");
    }
}

#[test]
fn only_a_change_that_affects_the_weights_starts_again_and_it_is_named() {
    let dir = TestDir::new();
    dir.job("job", &format!("steps = 4\nseed = 1\n{SAMPLES}"));
    dir.coord(RUN).succeeded();
    let (first, sample) = (files(&dir, "out/job"), "samples/job-step00000004-00.png");
    let run_with = |from, to| {
        dir.edit("job.toml", from, to);
        dir.coord(RUN).succeeded().stderr
    };
    assert!(
        run_with("['a sks circle']", "['a square', 'a star']")
            .contains("resuming from the checkpoint of step 4")
    );
    let second = files(&dir, "out/job");
    assert_eq!(second["job.safetensors"], first["job.safetensors"]);
    assert!(second[sample] != first[sample] && second.contains_key("samples/job-step00000004-01.png"));
    assert_eq!(files(&dir, "out/job/earlier/1")[sample], first[sample]);

    assert!(run_with("[train]", "[checkpoint]\nkeep = 1\n[train]").contains("trained already"));
    let said = run_with("\"fp32\"", "\"fp16\"");
    assert!(
        said.contains("made job.safetensors") && !said.contains("step 0,") && !said.contains("warning"),
        "{said}"
    );
    assert!(run_with("seed = 1", "seed = 2").contains("step 4, because of a change in `train.seed`\n"));
    assert!(run_with("seed = 2", "seed = 1").contains("trained already"));
    assert!(run_with("steps = 4", "steps = 3").contains("because the job now has only 3 steps"));
}

#[test]
fn a_cancelled_job_shows_the_step_from_which_it_would_go_on() {
    let mut cluster = Cluster::start();
    let _agent = cluster.agent("rig", "--duty 25%");
    let job = cluster.detach("job", ENDLESS);
    cluster.wait_for_progress(&job);
    cluster.coord("pause job").succeeded();
    let saved = cluster.step(&job);
    cluster.coord("resume job").succeeded();
    cluster.wait_for_step(&job, saved + 2);
    cluster.coord("cancel job").succeeded();
    cluster.restart(0);
    cluster.coord("fetch job").succeeded();
    let report = cluster.dir.report("job");
    assert_eq!(report["step"], saved);
    let losses = report["loss"].as_array().unwrap();
    assert!(losses.len() as u64 >= saved + 2 && report["reached_step"] == losses.len());
    assert!(losses.iter().all(|loss| loss.is_f64()));

    cluster.coord("resume job").succeeded();
    cluster.wait_for_step(&job, saved + 1);
    cluster.assert_agrees("job");
}

#[test]
fn a_job_that_starts_from_its_own_result_resumes_after_that_has_been_moved() {
    let dir = TestDir::new();
    dir.train_alone("job", "steps = 2");
    dir.edit("job.toml", "[model]", "[model]\nstart = 'out/job/job.safetensors'");
    dir.edit("job.toml", "steps = 2", "steps = 1000000\n[checkpoint]\nevery = 2");
    for words in ["saved a checkpoint", "resuming from the checkpoint"] {
        let mut run = dir.start(&format!("{RUN} --duty 20%"));
        run.wait_for_stderr(words);
        signal(run.id(), "INT");
        assert!(
            run.finish().stderr.contains("its model so far") && !dir.path("out/job/job.safetensors").exists()
        );
    }
}
