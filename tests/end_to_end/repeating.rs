//! `--set`, `job-settings.toml`, `coord rerun` and `coord login`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::on_both_stores;
use crate::support::{Cluster, TestDir, repository};

const ALONE: &str = "--device cpu --threads 1";

#[test]
fn the_settings_in_a_results_folder_train_the_same_again() {
    let dir = TestDir::new();
    let expected = dir.train_alone("edited", "steps = 3\nlearning_rate = 2e-3\n[buckets]\nmin = 32");
    dir.job("set", "epochs = 9");
    dir.coord(&format!(
        "run set.toml --set train.steps=3 --set train.learning_rate=2e-3 --set buckets.min=32 {ALONE}"
    ))
    .succeeded();
    assert_eq!(dir.lora("set"), expected);

    let settings: toml::Table = dir.read("out/set/job-settings.toml").parse().unwrap();
    assert_eq!(settings["train"]["optimizer"].as_str(), Some("adamw"), "defaults are filled in");
    dir.coord(&format!("run out/set/job-settings.toml --set name=again {ALONE}")).succeeded();
    assert_eq!(dir.lora("again"), expected);

    dir.edit("out/set/job-settings.toml", "steps = 3", "steps = 4");
    let edited = dir.read("out/set/job-settings.toml");
    dir.coord(&format!("run out/set/job-settings.toml {ALONE}")).succeeded();
    assert_eq!(dir.read("out/set/earlier/1/job-settings.toml"), edited);
    dir.coord("run set.toml --set train.stepz=3").failed(2, &["did you mean `steps`"]);
}

fn a_rerun_needs_no_files_and_trains_what_a_changed_job_would(mut cluster: Cluster) {
    let (dir, images) = (&cluster.dir, repository("docs/examples/demo/images"));
    let expected = {
        dir.job("expected", "steps = 3\nresolution = 32\nseed = 5");
        dir.edit("expected.toml", "[lora]", "flip = true\n[lora]");
        dir.coord(&format!("run expected.toml {ALONE}")).succeeded();
        dir.lora("expected")
    };
    for entry in fs::read_dir(&images).unwrap().map(Result::unwrap) {
        dir.write(&format!("images/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
    }
    let _agent = cluster.agent("rig", "");
    dir.job("first", "steps = 2");
    cluster.coord("submit first.toml --set data.images=images --set train.steps=3").succeeded();
    fs::remove_dir_all(dir.path("images")).unwrap();
    cluster.restart(0);

    let dir = &cluster.dir;
    cluster.coord("rerun first --out same").succeeded();
    assert_eq!(crate::support::Lora::read(&dir.path("same/first.safetensors")), dir.lora("first"));
    cluster.coord("rerun first --set name=changed --set train.resolution=32 --set train.seed=5 --set data.flip=true").succeeded();
    assert_eq!(dir.lora("changed"), expected);
    assert!(dir.read("out/changed/job-settings.toml").contains("flip = true"));

    cluster
        .coord("rerun first --set data.prompt=other")
        .failed(2, &["keeps the stored", "job-settings.toml"]);
    let ids = cluster.coord("rerun first --set sweep.lora.rank=2,4 --detach").succeeded().stdout;
    assert_eq!(
        Vec::from_iter(ids.lines().map(|id| cluster.status(id)["name"].clone())),
        ["first-rank-2", "first-rank-4"]
    );
}

on_both_stores!(a_rerun_needs_no_files_and_trains_what_a_changed_job_would);

#[test]
fn a_login_is_remembered_privately_until_the_logout_and_never_serves_an_agent() {
    let cluster = Cluster::start();
    let dir = &cluster.dir;
    dir.coord("jobs").failed(2, &["no token was given", "coord login"]);
    dir.coord("login --token-file server/agent.token").failed(1, &["agent"]);
    // This is how Windows PowerShell's `>` saves a token.
    let token =
        format!("\u{feff}{}", cluster.coord("token create ann").succeeded().stdout.replace('\n', "\r\n"));
    dir.write("ann.token", Vec::from_iter(token.encode_utf16().flat_map(u16::to_le_bytes)));
    assert!(dir.coord("login --token-file ann.token").succeeded().stderr.contains("ann (user)"));
    assert_eq!(fs::metadata(dir.path("data/coord/login.token")).unwrap().permissions().mode() & 0o777, 0o600);

    dir.job("job", "steps = 1");
    dir.coord("submit job.toml --detach").succeeded();
    assert_eq!(dir.coord("status job --json").json()["owner"], "ann");
    // A token on the command line comes first.
    cluster.coord("token list").succeeded();
    dir.coord("agent --device cpu").failed(2, &["agent.token"]);
    dir.coord("logout").succeeded();
    dir.coord("jobs").failed(2, &["no token was given"]);
}
