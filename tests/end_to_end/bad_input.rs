//! Bad jobs, models and tokens get a clear error.

use std::fs;
use std::io::{Cursor, Write};

use coord_proto::Token;
use coord_test_servers::cached;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

use crate::support::{Cluster, Daemon, TestDir, repository};

#[test]
fn a_bad_job_is_refused_before_anything_is_contacted() {
    let dir = TestDir::new();
    let refuse = |words: &[&str]| {
        ["submit job.toml", "run job.toml --device cpu"].map(|line| dir.coord(line).failed(2, words))
    };
    refuse(&["job.toml: cannot read it"]);
    dir.job("job", "learning_rte = 1e-4");
    refuse(&["job.toml:11:", "did you mean `learning_rate`?"]);
    dir.job("job", "steps = = 3");
    refuse(&["job.toml:11:"]);
    dir.job("job", "");
    dir.edit("job.toml", "demo/images", "demo/no-images");
    refuse(&["cannot read the image folder", "no-images"]);
    assert!(!dir.path("out").exists());
}

#[test]
fn a_bad_model_is_named() {
    let dir = TestDir::new();
    let model = repository("tests/fixtures/shapes-sd");
    dir.job("job", "");
    dir.edit("job.toml", &format!("{model:?}"), "\"model\"");
    let refuse = |words: &[&str]| dir.coord("run job.toml --device cpu").failed(2, words);
    refuse(&["the model model does not exist"]);

    for (name, path) in coord_model::ModelFiles::in_folder(&model).unwrap().0 {
        dir.write(&format!("model/{name}"), fs::read(path).unwrap());
    }
    dir.write(
        "model/vae/diffusion_pytorch_model.safetensors",
        "version https://git-lfs.github.com/spec/v1\n",
    );
    refuse(&["vae/diffusion_pytorch_model.safetensors", "git lfs pull"]);
    dir.edit("model/scheduler/scheduler_config.json", "scaled_linear", "squaredcos_cap_v2");
    refuse(&["beta_schedule", "Choose SD 1.x, SD 2.x, SDXL, Z-Image"]);
}

#[test]
fn an_unusable_base_or_start_file_is_refused_before_any_agent_starts() {
    let dir = TestDir::new();
    dir.train_alone("lora", "steps = 1");
    let lora = fs::read(dir.path("out/lora/lora.safetensors")).unwrap();
    let refuse = |model: &str, words: &[&str]| {
        dir.job("job", "");
        dir.edit("job.toml", &format!("base = {:?}", repository("tests/fixtures/shapes-sd")), model);
        dir.coord("run job.toml --device cpu").failed(2, words);
        assert!(!dir.path("out/job").exists());
    };
    let tensor = TensorView::new(Dtype::F32, vec![1], &[0; 4]).unwrap();
    let sd3 = safetensors::serialize([("joint_blocks.0.x_block.attn.qkv.weight", tensor)], None).unwrap();
    let mut pickle = zip::ZipWriter::new(Cursor::new(Vec::new()));
    pickle
        .start_file(
            "archive/data.pkl",
            SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored),
        )
        .unwrap();
    pickle.write_all(b"\x80\x02cposix\nmkdir\nX\x03\0\0\0ran\x85R.").unwrap();
    let files = [
        (&lora[..lora.len() / 2], &["cut short"][..]),
        (b"version https://git-lfs.github.com/spec/v1\n", &["git lfs pull"]),
        (&lora, &["`base` is a LoRA", "`start`"]),
        (&sd3, &["SD 3", "Choose SD 1.x"]),
        (&pickle.finish().unwrap().into_inner(), &["posix.mkdir"]),
    ];
    for (bytes, words) in files {
        dir.write("model.ckpt", bytes);
        refuse("base = 'model.ckpt'", words);
    }
    assert!(!dir.path("ran").exists());
    let start = "start = 'out/lora/lora.safetensors'";
    refuse(
        &format!("base = {:?}\n{start}", cached("references/sdxl")),
        &["not a LoRA, LoKr or LoHa for this SDXL model"],
    );
}

#[test]
fn every_kind_of_wrong_token_gets_its_own_message() {
    let (cluster, other) = (Cluster::start(), Cluster::start());
    let dir = &cluster.dir;
    dir.job("job", "");
    let submit = |options: &str| dir.coord(&format!("submit job.toml {options}"));
    let text = fs::read_to_string(dir.path("server/admin.token")).unwrap();

    submit("").failed(2, &["no token", "--token-file", "COORD_TOKEN"]);
    submit("--token-file nowhere").failed(2, &["cannot read the token file nowhere"]);
    dir.write("cut", &text[..60]);
    submit("--token-file cut").failed(2, &["cut short"]);
    dir.write("forged", Token { secret: "guess".into(), ..text.parse().unwrap() }.reveal());
    submit("--token-file forged").failed(1, &["does not know this token"]);
    dir.coord("agent --device cpu --token-file forged").failed(1, &["does not know this token"]);
    submit("--token-file server/agent.token").failed(1, &["role is agent", "use admin.token"]);
    submit(&format!("--token-file server/admin.token --server {}", other.coordinators[0].address))
        .failed(1, &["another cluster's"]);

    let jobs = Daemon::start(dir.command("jobs --json").env("COORD_TOKEN", &text)).finish().json();
    assert_eq!(jobs, serde_json::json!([]));
    cluster.coord("status nobody").failed(2, &["no job `nobody`"]);

    dir.write("orphan", fs::read(other.dir.path("server/admin.token")).unwrap());
    let address = other.coordinators[0].address.clone();
    drop(other);
    submit("--token-file orphan").failed(1, &["cannot reach a coordinator", &address]);
}
