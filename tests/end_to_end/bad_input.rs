use std::fs;

use coord_proto::Token;

use crate::support::{Cluster, Daemon, Desk, repository};

#[test]
fn a_bad_job_is_refused_before_anything_is_contacted() {
    let desk = Desk::new();
    let refuse = |words: &[&str]| {
        ["submit job.toml", "run job.toml --device cpu"].map(|line| desk.coord(line).failed(2, words))
    };
    refuse(&["job.toml: cannot read it"]);
    desk.job("job", "learning_rte = 1e-4");
    refuse(&["job.toml:11:", "did you mean `learning_rate`?"]);
    desk.job("job", "steps = = 3");
    refuse(&["job.toml:11:"]);
    desk.job("job", "");
    desk.edit("job.toml", "demo/pictures", "demo/no-pictures");
    refuse(&["cannot read the picture folder", "no-pictures"]);
    assert!(!desk.path("out").exists());
}

#[test]
fn a_bad_model_is_named() {
    let desk = Desk::new();
    let model = repository("models/shapes-sd");
    desk.job("job", "");
    desk.edit("job.toml", &format!("{model:?}"), "\"model\"");
    let refuse = |words: &[&str]| desk.coord("run job.toml --device cpu").failed(2, words);
    refuse(&["the model folder model does not exist"]);

    for (name, path) in coord_model::ModelFiles::in_folder(&model).unwrap().0 {
        desk.write(&format!("model/{name}"), fs::read(path).unwrap());
    }
    desk.write(
        "model/vae/diffusion_pytorch_model.safetensors",
        "version https://git-lfs.github.com/spec/v1\n",
    );
    refuse(&["vae/diffusion_pytorch_model.safetensors", "git lfs pull"]);
    desk.edit("model/scheduler/scheduler_config.json", "epsilon", "v_prediction");
    refuse(&["prediction_type", "Stable Diffusion 1.x"]);
}

#[test]
fn every_kind_of_wrong_token_gets_its_own_message() {
    let (cluster, other) = (Cluster::start(), Cluster::start());
    let desk = &cluster.desk;
    desk.job("job", "");
    let submit = |options: &str| desk.coord(&format!("submit job.toml {options}"));
    let text = fs::read_to_string(desk.path("server/admin.token")).unwrap();

    submit("").failed(2, &["no token", "--token-file", "COORD_TOKEN"]);
    submit("--token-file nowhere").failed(2, &["cannot read the token file nowhere"]);
    desk.write("cut", &text[..60]);
    submit("--token-file cut").failed(2, &["cut short"]);
    desk.write("forged", Token { secret: "guess".into(), ..text.parse().unwrap() }.reveal());
    submit("--token-file forged").failed(1, &["does not know this token"]);
    desk.coord("agent --device cpu --token-file forged").failed(1, &["does not know this token"]);
    submit("--token-file server/agent.token").failed(1, &["role is agent", "use admin.token"]);
    submit(&format!("--token-file server/admin.token --server {}", other.coordinators[0].address))
        .failed(1, &["another cluster's"]);

    let jobs = Daemon::start(desk.command("jobs --json").env("COORD_TOKEN", &text)).finish().json();
    assert_eq!(jobs, serde_json::json!([]));
    cluster.coord("status nobody").failed(2, &["no job `nobody`"]);

    desk.write("orphan", fs::read(other.desk.path("server/admin.token")).unwrap());
    let address = other.coordinators[0].address.clone();
    drop(other);
    submit("--token-file orphan").failed(1, &["cannot reach a coordinator", &address]);
}
