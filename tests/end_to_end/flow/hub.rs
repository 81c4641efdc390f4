//! Flow-matching models and their parts, from a mock hub on loopback.

use std::collections::HashMap;
use std::fs;

use coord_blobs::Digest;
use coord_model::ModelFiles;
use serde_json::json;

use super::{ON_CPU, model, write_job};
use crate::support::{Daemon, Finished, MockHttpServer, TestDir};

const TOKENIZER_REPOSITORY: &str = "Qwen/Qwen2.5-VL-7B-Instruct";
const SINGLE_FILE: &str = "acme/comfy/split_files/qwen_image.safetensors";
const PARTS: &str =
    "model.text_encoder = 'acme/comfy/split_files/qwen.safetensors'\nmodel.vae = 'acme/pipeline'";

/// Serves the small Qwen-Image as `acme/pipeline`, as the separate files of `acme/comfy`, and behind a gate.
fn hub(tokenizer_repository: &str) -> MockHttpServer {
    let pipeline = ModelFiles::in_folder(&model("qwen-image")).unwrap().0;
    let file = |name: &str, source: &str| (name.to_owned(), model("qwen-image").join(source));
    let comfy = [
        file("split_files/qwen_image.safetensors", "transformer/diffusion_pytorch_model.safetensors"),
        file("split_files/qwen.safetensors", "text_encoder/model.safetensors"),
    ];
    let repositories = [
        ("acme/pipeline", pipeline.clone()),
        ("acme/gated", pipeline),
        ("acme/comfy", comfy.into()),
        (tokenizer_repository, [file("tokenizer.json", "tokenizer/tokenizer.json")].into()),
    ];
    let mut served = HashMap::new();
    for (id, files) in repositories {
        let mut siblings = Vec::new();
        for (name, path) in files {
            let bytes = fs::read(path).unwrap();
            let lfs = json!({"sha256": Digest::of(&bytes), "size": bytes.len()});
            siblings.push(json!({"rfilename": name, "lfs": name.ends_with(".safetensors").then_some(lfs)}));
            served.extend((id != "acme/gated").then(|| (format!("/{id}/resolve/c0ffee/{name}"), bytes)));
        }
        let listing = json!({"sha": "c0ffee", "siblings": siblings});
        served.insert(format!("/api/models/{id}/revision/main"), listing.to_string().into());
    }
    MockHttpServer::start(served)
}

fn coord(dir: &TestDir, hub: &MockHttpServer, line: &str) -> Finished {
    Daemon::start(dir.command(line).env("HF_ENDPOINT", &hub.url).env("NO_PROXY", "*")).finish()
}

#[test]
fn a_pipeline_on_the_hub_and_its_separate_files_train_like_its_folder() {
    let (dir, hub) = (TestDir::new(), hub(TOKENIZER_REPOSITORY));
    let jobs = [
        ("folder", model("qwen-image"), ""),
        ("pipeline", "acme/pipeline".into(), ""),
        ("files", SINGLE_FILE.into(), PARTS),
    ];
    for (name, base, parts) in jobs {
        write_job(&dir, name, base, &format!("{parts}\ntrain.steps = 2"));
        coord(&dir, &hub, &format!("run {name}.toml {ON_CPU}")).succeeded();
        assert_eq!(dir.lora(name), dir.lora("folder"), "{name}");
    }
}

#[test]
fn init_and_plan_download_no_weights() {
    let (dir, hub) = (TestDir::new(), hub(TOKENIZER_REPOSITORY));
    write_job(&dir, "files", SINGLE_FILE.into(), PARTS);
    coord(&dir, &hub, "init images --base acme/pipeline --out pipeline.toml").succeeded();
    assert!(fs::read_to_string(dir.path("pipeline.toml")).unwrap().contains("shift = \"resolution\""));
    for name in ["pipeline", "files"] {
        assert_eq!(coord(&dir, &hub, &format!("plan {name}.toml --json")).json()["pictures"], 3);
    }
    let mut weights = hub.take_requests();
    weights.retain(|head| head.contains(".safetensors"));
    assert!(
        !weights.is_empty() && weights.iter().all(|head| head.contains("range: bytes=0-")),
        "{weights:#?}"
    );
}

#[test]
fn a_gated_part_or_a_tokenizer_that_cannot_be_fetched_is_named() {
    let (dir, hub) = (TestDir::new(), hub("acme/elsewhere"));
    let plan = |parts: &str| {
        write_job(&dir, "job", SINGLE_FILE.into(), parts);
        coord(&dir, &hub, "plan job.toml")
    };
    plan(&PARTS.replace("acme/pipeline", "acme/gated"))
        .failed(2, &["`acme/gated`", "accept its terms", "HF_TOKEN"]);
    plan(PARTS).failed(2, &[TOKENIZER_REPOSITORY, "`tokenizer`"]);
    plan(&format!("{PARTS}\nmodel.tokenizer = 'acme/elsewhere'")).succeeded();
}

#[test]
fn init_says_when_it_cannot_tell_the_family() {
    let dir = TestDir::new();
    write_job(&dir, "unused", model("z-image"), "");
    dir.write("model.gguf", "GGUF and its quantised weights");
    for (number, (base, cause)) in
        [("acme/pipeline", "HF_HUB_OFFLINE"), ("model.gguf", "GGUF")].into_iter().enumerate()
    {
        let mut init = dir.command(&format!("init images --base {base} --out {number}.toml"));
        let output = Daemon::start(init.env("HF_HUB_OFFLINE", "1")).finish().succeeded().stderr;
        assert!(output.contains("the settings of Stable Diffusion") && output.contains(cause), "{output}");
    }
}
