//! No result is overwritten or lost.

use std::collections::BTreeMap;
use std::fs;

use coord_blobs::Digest;

use crate::support::{Cluster, TestDir, repository};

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
        dir.coord(&format!("sample job.toml --device cpu --threads 1 {options}")).succeeded();
    }
    let images = files(&dir, "out/job/drawn/samples");
    assert!(
        images.keys().eq(["2-00", "3-00", "3-01"].map(|end| format!("job-step0000000{end}.png")).iter()),
        "{images:?}"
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
