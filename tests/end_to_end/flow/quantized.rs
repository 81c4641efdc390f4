//! Whole jobs on quantised files and streamed weights, and plans for a card that is not here.

use std::collections::HashMap;
use std::fs;
use std::sync::{Arc, Mutex};

use coord_blobs::Digest;
use coord_proto::worker::{MemoryPlan, command, report};
use serde_json::json;

use super::{ON_CPU, model, write_job};
use crate::support::{Cluster, Daemon, MockHttpServer, ProxyEvent, TestDir, TrainerProxy, wait_for};

/// FLUX.1's other parts, with this T5 file.
fn parts(t5: &str) -> String {
    let (pipeline, clip) = (model("flux1"), model("flux1/text_encoder/model.safetensors"));
    format!(
        "model.text_encoder = [{clip:?}, {t5:?}]\nmodel.vae = {pipeline:?}\nmodel.tokenizer = {pipeline:?}\ntrain.steps = 2"
    )
}

fn quantized(name: &str) -> String {
    model("quantized").join(name).display().to_string()
}

#[test]
fn gguf_files_on_disk_and_on_the_hub_train_as_their_decoded_values_do() {
    let (dir, mut served, mut siblings) = (TestDir::new(), HashMap::new(), Vec::new());
    for name in ["flux1.gguf", "t5.gguf"] {
        let bytes = fs::read(quantized(name)).unwrap();
        siblings.push(json!({"rfilename": name, "lfs": {"sha256": Digest::of(&bytes), "size": bytes.len()}}));
        served.insert(format!("/acme/gguf/resolve/c0ffee/{name}"), bytes);
    }
    served.insert(
        "/api/models/acme/gguf/revision/main".into(),
        json!({"sha": "c0ffee", "siblings": siblings}).to_string().into(),
    );
    let hub = MockHttpServer::start(served);
    let coord = |line: &str| {
        Daemon::start(dir.command(line).env("HF_ENDPOINT", &hub.url).env("NO_PROXY", "*")).finish()
    };

    write_job(&dir, "hub", "acme/gguf/flux1.gguf".into(), &parts("acme/gguf/t5.gguf"));
    coord("plan hub.toml --card 4GiB").succeeded();
    assert!(
        hub.take_requests().iter().all(|head| !head.contains(".gguf") || head.contains("range: bytes=0-"))
    );
    for (name, suffix) in [("decoded", ".decoded"), ("local", "")] {
        write_job(
            &dir,
            name,
            quantized(&format!("flux1.gguf{suffix}")).into(),
            &parts(&quantized(&format!("t5.gguf{suffix}"))),
        );
    }
    for name in ["decoded", "local", "hub"] {
        coord(&format!("run {name}.toml {ON_CPU}")).succeeded();
        assert_eq!(dir.lora(name), dir.lora("decoded"), "{name}");
    }
}

#[test]
fn a_gguf_type_that_coord_cannot_decode_is_refused_by_name() {
    let (dir, mut bytes) = (TestDir::new(), fs::read(quantized("flux1.gguf")).unwrap());
    // A tensor's type follows its name, its number of dimensions and its two dimensions. Type 11 is Q3_K.
    let name = b"transformer_blocks.1.attn.to_add_out.weight";
    let at = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 20;
    bytes[at] = 11;
    dir.write("small.gguf", bytes);
    write_job(&dir, "job", "small.gguf".into(), &parts(&quantized("t5.gguf")));
    dir.coord("plan job.toml --card 8GiB")
        .failed(2, &["small.gguf", "to_add_out.weight is stored as Q3_K", "Q4_K"]);
}

#[test]
fn workers_on_one_machine_stream_one_quantised_copy_which_is_deleted_afterwards() {
    let (cluster, proxy) = (Cluster::start(), TrainerProxy::default());
    let (dir, scratch) = (&cluster.dir, cluster.dir.path("rig/blobs/scratch"));
    let folders = move || {
        Vec::from_iter(
            fs::read_dir(&scratch).into_iter().flatten().flatten().filter(|one| one.path().is_dir()),
        )
    };
    let (counts, listed) = (Arc::new(Mutex::new(Vec::new())), folders.clone());
    let seen = counts.clone();
    proxy.set_hook(move |_, event| match event {
        // The second job begins after both of the first one's workers have loaded.
        ProxyEvent::Command(command::Body::Open(open)) if seen.lock().unwrap().len() >= 2 => {
            open.memory_plans = vec![MemoryPlan { streamed_percent: 100, ..open.memory_plans[0] }];
        }
        ProxyEvent::Report(report::Body::Loaded(_)) => seen.lock().unwrap().push(listed().len()),
        _ => {}
    });
    let _agent = proxy.agent(&cluster, "rig", "--device cpu --device cpu");
    for name in ["resident", "streamed"] {
        let settings = "train.steps = 3\ntrain.batch = 2\ntrain.frozen_weights = 'nf4'\ncluster.workers = 2";
        write_job(dir, name, model("klein"), settings);
        cluster.coord(&format!("submit {name}.toml")).succeeded();
    }
    assert_eq!(*counts.lock().unwrap(), [0, 0, 1, 1]);
    assert_eq!(dir.lora("streamed"), dir.lora("resident"));
    wait_for("the quantised copy to be deleted", || folders().is_empty().then_some(()));
}

#[test]
fn plan_says_whether_a_job_would_fit_on_a_card_that_is_not_here() {
    let dir = TestDir::new();
    write_job(&dir, "job", model("z-image"), "cluster.workers = 3\ncluster.vendors = ['amd']");
    let plan = |options: &str| dir.coord(&format!("plan job.toml {options}"));
    let fitting = plan("--card 8GiB --ram 32GiB --json").json();
    assert!(fitting["obstacle"].is_null(), "{fitting:#}");
    assert_eq!(
        [&fitting["devices"][0]["usable_bytes"], &fitting["devices"][0]["usable_host_bytes"]],
        [8u64 << 30, 32 << 30]
    );
    assert!(plan("--card 8GiB").succeeded().stdout.contains("It would fit"));
    assert!(plan("--card 500MiB").succeeded().stdout.contains("and has 500.0 MiB"));
    assert!(plan("--card 8GiB --ram 1GiB").succeeded().stdout.contains("of host memory and has 1.0 GiB"));
    plan("--card 8").failed(2, &["unit"]);
    plan("--card 8GiB --device cpu").failed(2, &["cannot be used with"]);
}

#[test]
fn memory_settings_that_would_do_nothing_get_their_remedy() {
    let dir = TestDir::new();
    for (line, remedy) in [
        ("train.fp8_base = true", "set frozen_weights = \"fp8\""),
        ("train.blocks_to_swap = 8", "coord plans each device's memory"),
        ("train.trained_weights = 'bf16'", "needs method = \"full\""),
    ] {
        write_job(&dir, "job", model("z-image"), line);
        dir.coord("plan job.toml --card 8GiB").failed(2, &[remedy]);
    }
    write_job(&dir, "job", model("z-image"), "method = 'full'\ntrain.frozen_weights = 'nf4'");
    assert!(
        dir.coord("plan job.toml --card 8GiB").succeeded().stderr.contains("`frozen_weights` saves nothing")
    );
}
