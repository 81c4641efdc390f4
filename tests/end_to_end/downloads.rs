//! Downloads of models and libtorch, from a mock hub and a mock package index on loopback.

use std::collections::HashMap;
use std::fs;
use std::io::{Cursor, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use coord_blobs::Digest;
use coord_test_servers::cached;
use safetensors::SafeTensors;
use serde_json::json;
use zip::write::SimpleFileOptions;

use crate::support::{Cluster, Daemon, Finished, MockHttpServer, TestDir, repository};

/// Serves `shapes-sd` as `acme/shapes`. It lists two variants of the UNet, but only fp16 can be downloaded.
fn hub(published_hash: impl Fn(&[u8]) -> Digest) -> MockHttpServer {
    hub_at("c0ffee", published_hash)
}

fn hub_at(commit: &str, published_hash: impl Fn(&[u8]) -> Digest) -> MockHttpServer {
    let mut files = HashMap::new();
    let mut siblings = vec![json!({"rfilename": "unet/diffusion_pytorch_model.safetensors"})];
    for (name, path) in coord_model::ModelFiles::in_folder(&repository("tests/fixtures/shapes-sd")).unwrap().0
    {
        let name = name.replace("unet/diffusion_pytorch_model", "unet/diffusion_pytorch_model.fp16");
        let bytes = fs::read(path).unwrap();
        let lfs = name
            .ends_with(".safetensors")
            .then(|| json!({"sha256": published_hash(&bytes), "size": bytes.len()}));
        siblings.push(json!({"rfilename": name, "lfs": lfs}));
        files.extend(
            ["shapes", "private"]
                .map(|model| (format!("/acme/{model}/resolve/{commit}/{name}"), bytes.clone())),
        );
    }
    let listing = json!({"sha": commit, "siblings": siblings});
    for model in
        ["shapes/revision/main", "shapes/revision/v2", "gated/revision/main", "private/revision/main"]
    {
        files.insert(format!("/api/models/acme/{model}"), listing.to_string().into());
    }
    MockHttpServer::start(files)
}

/// Whether a request since the last call asked for more of a weight file than its start.
fn has_sent_weights(hub: &MockHttpServer) -> bool {
    hub.take_requests().iter().any(|head| head.contains(".safetensors") && !head.contains("range: bytes=0-"))
}

/// Runs `line` on job.toml, whose model is `id`.
fn with_hub_model(
    dir: &TestDir,
    hub: &MockHttpServer,
    id: &str,
    line: &str,
    variables: &[(&str, &str)],
) -> Finished {
    dir.job("job", "steps = 2");
    dir.edit("job.toml", &format!("{:?}", repository("tests/fixtures/shapes-sd")), &format!("{id:?}"));
    Daemon::start(
        dir.command(line).env("HF_ENDPOINT", &hub.url).env("NO_PROXY", "*").envs(variables.iter().copied()),
    )
    .finish()
}

fn run_from(dir: &TestDir, hub: &MockHttpServer, id: &str, variables: &[(&str, &str)]) -> Finished {
    with_hub_model(dir, hub, id, "run job.toml --device cpu --threads 1 --fresh", variables)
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
fn init_on_a_newer_commit_leaves_the_last_download_in_use() {
    let (dir, [older, newer]) =
        (TestDir::new(), ["c0ffee", "decade"].map(|commit| hub_at(commit, |bytes| Digest::of(bytes))));
    run_from(&dir, &older, "acme/shapes", &[]).succeeded();
    let init = format!(
        "init {} --base acme/shapes --out new.toml",
        repository("docs/examples/demo/images").display()
    );
    with_hub_model(&dir, &newer, "acme/shapes", &init, &[]).succeeded();
    run_from(&dir, &newer, "acme/shapes", &[("HF_HUB_OFFLINE", "1")]).succeeded();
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

#[test]
fn plan_downloads_no_weights_and_says_what_it_would_with_them() {
    let (dir, hub) = (TestDir::new(), hub(|bytes| Digest::of(bytes)));
    let plan = || {
        let plan = with_hub_model(
            &dir,
            &hub,
            "https://huggingface.co/acme/shapes",
            "plan job.toml --json --device cpu",
            &[],
        )
        .json();
        [&plan["revision"], &plan["steps"], &plan["devices"][0]["micro_batch"]].map(Clone::clone)
    };
    let from_headers = plan();
    assert!(!has_sent_weights(&hub));
    run_from(&dir, &hub, "acme/shapes", &[]).succeeded();
    assert!(has_sent_weights(&hub) && plan() == from_headers && from_headers[2].is_u64());
}

#[test]
fn the_coordinator_fetches_a_public_model_and_is_sent_a_private_one() {
    for (id, is_public) in [("acme/shapes", true), ("acme/private", false)] {
        let (mut cluster, [users, coordinators]) =
            (Cluster::start(), [(); 2].map(|()| hub(|bytes| Digest::of(bytes))));
        cluster.hub = Some(coordinators.url.clone());
        cluster.restart(0);
        let _agent = Daemon::agent(cluster.agent_command("rig", "").env("HF_HUB_OFFLINE", "1"));
        let (dir, submit) = (&cluster.dir, "submit job.toml --token-file server/admin.token");
        let said = with_hub_model(dir, &users, id, submit, &[("HF_TOKEN", "hf_key")]).succeeded().stderr;
        assert_eq!(
            [has_sent_weights(&users), said.contains("goes through this machine")],
            [!is_public; 2],
            "{said}"
        );
        assert!(coordinators.take_requests().iter().all(|head| !head.contains("bearer")));
        assert_eq!(dir.lora("job"), dir.train_alone("local", "steps = 2"));
    }
}

#[test]
fn the_cache_outlasts_a_new_commit_and_the_models_removal_and_is_checked_for_damage() {
    let (dir, [first, second, third]) = (
        TestDir::new(),
        ["c0ffee", "decade", "facade"].map(|commit| hub_at(commit, |bytes| Digest::of(bytes))),
    );
    let unet = |commit| {
        dir.path(&format!(
            "hub/hub/models--acme--shapes/snapshots/{commit}/unet/diffusion_pytorch_model.fp16.safetensors"
        ))
    };
    run_from(&dir, &first, "acme/shapes", &[]).succeeded();
    run_from(&dir, &second, "acme/shapes", &[]).succeeded();
    let blob = fs::canonicalize(unet("decade")).unwrap();
    assert!(!has_sent_weights(&second) && blob == fs::canonicalize(unet("c0ffee")).unwrap());
    let said = run_from(&dir, &MockHttpServer::start(HashMap::new()), "acme/shapes", &[]).succeeded().stderr;
    assert!(said.contains("HTTP 404, so the last download is used"), "{said}");

    // This is how release 15ebad3 stored the file.
    fs::rename(&blob, unet("c0ffee")).unwrap();
    run_from(&dir, &third, "acme/shapes", &[]).succeeded();
    assert!(!has_sent_weights(&third));
    let mut bytes = fs::read(unet("facade")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(unet("facade"), bytes).unwrap();
    run_from(&dir, &third, "acme/shapes", &[])
        .failed(2, &["fp16.safetensors is no longer the file", "delete it"]);
}

#[test]
fn a_single_file_comes_with_its_yaml_and_may_have_an_odd_name_and_a_controlnets_leftovers() {
    let dir = TestDir::new();
    let model = format!(
        "method = 'full'\nmodel.base = {:?}\ntrain = {{steps = 1, resolution = 64}}",
        cached("references/sd15")
    );
    let data = format!("data = [{{images = {:?}, prompt = 'a'}}]", repository("docs/examples/demo/images"));
    dir.write("whole.toml", format!("{model}\n{data}"));
    dir.coord("run whole.toml --device cpu --threads 1").succeeded();
    let exported = fs::read(dir.path("out/whole/whole.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&exported).unwrap().tensors();
    tensors.push(("control_model.input_hint_block.0.weight".into(), tensors[0].1.clone()));
    let merged = safetensors::serialize(tensors, None).unwrap();

    // Like some mirrors, this hub lists only the names.
    let siblings = json!([{"rfilename": "mix (v2+).safetensors"}, {"rfilename": "mix (v2+).yaml"}]);
    let file = |extension| format!("/acme/mix/resolve/c0ffee/mix%20%28v2%2B%29.{extension}");
    let hub = MockHttpServer::start(HashMap::from([
        (
            "/api/models/acme/mix/revision/main".into(),
            json!({"sha": "c0ffee", "siblings": siblings}).to_string().into(),
        ),
        (file("safetensors"), merged),
        (file("yaml"), "model:\n  params:\n    parameterization: \"v\" # velocity\n".into()),
    ]));
    run_from(&dir, &hub, "acme/mix", &[]).failed(2, &["only single files", "acme/mix/mix (v2+).safetensors"]);
    dir.write("job.toml", format!("method = 'full'\nmodel.base = 'acme/mix/mix (v2+).safetensors'\n{data}"));
    let planned =
        Daemon::start(dir.command("plan job.toml").env("HF_ENDPOINT", &hub.url).env("NO_PROXY", "*"))
            .finish();
    assert!(planned.succeeded().stderr.contains("predicts velocity") && !has_sent_weights(&hub));
}

#[test]
fn a_socks_proxy_is_used() {
    let (dir, hub, proxy) =
        (TestDir::new(), hub(|bytes| Digest::of(bytes)), TcpListener::bind("127.0.0.1:0").unwrap());
    let variables = [
        ("ALL_PROXY", &*format!("socks5://{}", proxy.local_addr().unwrap())),
        ("NO_PROXY", "elsewhere"),
        ("no_proxy", "elsewhere"),
    ];
    let (sender, greetings) = mpsc::channel();
    std::thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            let mut version = [0];
            let _ = client.read_exact(&mut version).map(|()| sender.send(version[0]));
        }
    });
    run_from(&dir, &hub, "acme/shapes", &variables).failed(1, &["cannot download"]);
    assert_eq!((greetings.try_recv(), hub.take_requests().len()), (Ok(5), 0));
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
