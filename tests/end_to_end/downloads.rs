//! Downloads of models and libtorch, from a mock hub and a mock package index on loopback.

use std::collections::HashMap;
use std::fs;
use std::io::{Cursor, Write};

use coord_blobs::Digest;
use serde_json::json;
use zip::write::SimpleFileOptions;

use crate::support::{Cluster, Daemon, MockHttpServer, TestDir, repository};

/// Serves `shapes-sd` as `acme/shapes`. It lists two variants of the UNet, but only fp16 can be downloaded.
fn hub(published_hash: impl Fn(&[u8]) -> Digest) -> MockHttpServer {
    let mut files = HashMap::new();
    let mut siblings = vec![json!({"rfilename": "unet/diffusion_pytorch_model.safetensors"})];
    for (name, path) in coord_model::ModelFiles::in_folder(&repository("tests/fixtures/shapes-sd")).unwrap().0
    {
        let name = name.replace("unet/diffusion_pytorch_model", "unet/diffusion_pytorch_model.fp16");
        let bytes = fs::read(path).unwrap();
        let lfs = name.ends_with(".safetensors").then(|| json!({"sha256": published_hash(&bytes)}));
        siblings.push(json!({"rfilename": name, "lfs": lfs}));
        files.insert(format!("/acme/shapes/resolve/c0ffee/{name}"), bytes);
    }
    let listing = json!({"sha": "c0ffee", "siblings": siblings});
    for model in ["shapes/revision/main", "shapes/revision/v2", "gated/revision/main"] {
        files.insert(format!("/api/models/acme/{model}"), listing.to_string().into());
    }
    MockHttpServer::start(files)
}

fn run_from(
    dir: &TestDir,
    hub: &MockHttpServer,
    id: &str,
    variables: &[(&str, &str)],
) -> crate::support::Finished {
    dir.job("job", "steps = 2");
    dir.edit("job.toml", &format!("{:?}", repository("tests/fixtures/shapes-sd")), &format!("{id:?}"));
    let mut command = dir.command("run job.toml --device cpu --threads 1 --fresh");
    Daemon::start(command.env("HF_ENDPOINT", &hub.url).env("NO_PROXY", "*").envs(variables.iter().copied()))
        .finish()
}

#[test]
fn a_hub_model_is_downloaded_once_through_a_broken_connection_and_trains_like_its_folder() {
    let (dir, hub) = (TestDir::new(), hub(|bytes| Digest::of(bytes)));
    run_from(&dir, &hub, "acme/shapes", &[("HF_TOKEN", "hf_key")]).succeeded();
    assert_eq!(dir.lora("job"), dir.train_alone("local", "steps = 2"));
    assert!(dir.path("hub/hub/models--acme--shapes/snapshots/c0ffee/unet/config.json").exists());
    let requests = hub.take_requests();
    assert!(requests.iter().all(|head| head.contains("authorization: bearer hf_key")));
    assert!(requests.iter().any(|head| head.contains("range: bytes=")));

    run_from(&dir, &hub, "acme/shapes", &[]).succeeded();
    assert_eq!(hub.take_requests().len(), 1, "only the listing");
    run_from(&dir, &hub, "acme/shapes", &[("HF_HUB_OFFLINE", "1")]).succeeded();
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn an_agent_fetches_a_hub_model_itself_and_never_with_the_users_token() {
    let (cluster, [users, agents]) = (Cluster::start(), [(); 2].map(|()| hub(|bytes| Digest::of(bytes))));
    let (dir, empty) = (&cluster.dir, MockHttpServer::start(HashMap::new()));
    for (name, hub, expected) in
        [("near", &agents, " from the hub"), ("far", &empty, "the model comes from the coordinator")]
    {
        let _agent =
            Daemon::agent(cluster.agent_command(name, "").env("HF_ENDPOINT", &hub.url).env("NO_PROXY", "*"));
        dir.job(name, &format!("steps = 1\n[cluster]\nagents = ['{name}']"));
        dir.edit(
            &format!("{name}.toml"),
            &format!("{:?}", repository("tests/fixtures/shapes-sd")),
            "'acme/shapes'",
        );
        let mut submit = dir.command(&format!("submit {name}.toml --token-file server/admin.token"));
        let variables = [("HF_ENDPOINT", users.url.as_str()), ("NO_PROXY", "*"), ("HF_TOKEN", "hf_key")];
        let output = Daemon::start(submit.envs(variables)).finish().succeeded().stderr;
        assert!(output.contains(expected), "{output}");
        assert!(
            hub.take_requests()
                .iter()
                .all(|head| head.contains("/acme/shapes/resolve/c0ffee/") && !head.contains("hf_key"))
        );
    }
    assert_eq!(dir.lora("near"), dir.lora("far"));
}

#[test]
fn a_missing_gated_or_corrupt_hub_model_is_named() {
    let (dir, hub) = (TestDir::new(), hub(|_| Digest::of("something else")));
    run_from(&dir, &hub, "acme/nothing", &[]).failed(2, &["`acme/nothing`", "HTTP 404", "HF_TOKEN"]);
    run_from(&dir, &hub, "acme/gated", &[]).failed(2, &["HTTP 403", "accept its terms", "HF_TOKEN"]);
    run_from(&dir, &hub, "acme/shapes", &[]).failed(1, &["does not match its published SHA-256"]);
}

#[test]
fn a_revision_is_pinned_to_its_commit() {
    let (dir, hub) = (TestDir::new(), hub(|bytes| Digest::of(bytes)));
    let plan = |revision: &str| {
        dir.job("job", "");
        let model = format!("'acme/shapes'\nrevision = {revision:?}");
        dir.edit("job.toml", &format!("{:?}", repository("tests/fixtures/shapes-sd")), &model);
        Daemon::start(dir.command("plan job.toml --json").env("HF_ENDPOINT", &hub.url).env("NO_PROXY", "*"))
            .finish()
    };
    assert_eq!(plan("v2").json()["revision"], "c0ffee");
    plan("v3").failed(2, &["HTTP 404", "`revision`"]);
}

fn publish(files: &mut HashMap<String, Vec<u8>>, project: &str, version: &str, members: &[(&str, &str)]) {
    let mut wheel = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in members {
        wheel
            .start_file(
                *name,
                SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
            )
            .unwrap();
        wheel.write_all(content.as_bytes()).unwrap();
    }
    let bytes = wheel.finish().unwrap().into_inner();
    let path = format!("/files/{}-{version}-py3-none-any.whl", project.replace('-', "_"));
    files.insert(
        format!("/simple/{project}/"),
        format!("<a href=\"{path}#sha256={}\">", Digest::of(&bytes)).into(),
    );
    files.insert(path, bytes);
}

#[test]
fn setup_installs_the_pinned_wheels_libraries_and_resumes_after_a_failure() {
    let (dir, version, library) = (TestDir::new(), coord_libtorch::LIBTORCH_VERSION, "x".repeat(200_000));
    let setup = |server: &MockHttpServer| {
        let mut command = dir.command(&format!("setup --build cu126 --index {}/simple", server.url));
        Daemon::start(command.env("COORD_RUNTIMES", dir.path("runtimes")).env("NO_PROXY", "*")).finish()
    };
    let mut files = HashMap::new();
    publish(&mut files, "torch", version, &[]);
    setup(&MockHttpServer::start(files.clone()))
        .failed(1, &["no torch 2.11.0 of the cu126 build", "whl/cu126"]);

    // An install of PyPI's wheel that is mislabelled as the cu126 build must be replaced.
    dir.write(&format!("runtimes/{version}-cu126/wheels/torch.metadata"), format!("Version: {version}\n"));
    dir.write(&format!("runtimes/{version}-cu126/cu126.ready"), "");
    let metadata = "Version: 2.11.0+cu126\nRequires-Dist: sympy\n\
        Requires-Dist: nvidia-cublas-cu12==12.6.4.1; platform_system == \"Linux\"\n";
    let members = [
        ("torch/lib/libtorch_cpu.so", &*library),
        ("torch/nn.py", ""),
        ("torch.dist-info/METADATA", metadata),
    ];
    publish(&mut files, "torch", &format!("{version}+cu126"), &members);
    setup(&MockHttpServer::start(files.clone())).failed(1, &["nvidia-cublas-cu12", "404"]);

    publish(&mut files, "nvidia-cublas-cu12", "12.6.4.1", &[("nvidia/cublas/lib/libcublas.so.12", "blas")]);
    let index = MockHttpServer::start(files);
    let root = dir.path(&format!("runtimes/{version}-cu126/torch"));
    assert_eq!(setup(&index).succeeded().stdout.trim(), root.to_str().unwrap());
    assert!(index.take_requests().iter().all(|head| head.contains("cublas")), "torch was there already");
    assert_eq!(fs::read_to_string(root.join("lib/libtorch_cpu.so")).unwrap(), library);
    assert!(root.join("../nvidia/cublas/lib/libcublas.so.12").exists() && !root.join("nn.py").exists());
}
