//! Whole jobs on the flow-matching families.

mod hub;
mod quantized;

use std::fs;
use std::path::PathBuf;

use coord_test_servers::cached;

use crate::support::{AGREEMENT, Cluster, FLOW_FAMILIES, TestDir, disagreement, repository};

const ON_CPU: &str = "--device cpu --threads 1";

fn model(family: &str) -> PathBuf {
    cached("references").join(family)
}

/// Writes a job on `base`, with three masked images of two shapes and captions of different lengths.
fn write_job(dir: &TestDir, name: &str, base: PathBuf, settings: &str) {
    for (number, (width, height)) in [(64, 64), (96, 48), (64, 64)].into_iter().enumerate() {
        let photo = image::open(repository(&format!("docs/examples/demo/images/0{number}.png"))).unwrap();
        dir.write(
            &format!("images/{number}.txt"),
            format!("sks, circle{}", ", red, on black".repeat(4 * number)),
        );
        let mut photo = photo.resize_exact(width, height, image::imageops::Triangle).into_rgba8();
        photo.enumerate_pixels_mut().filter(|(x, ..)| *x < 16).for_each(|(.., pixel)| pixel[3] = 0);
        photo.save(dir.path(&format!("images/{number}.png"))).unwrap();
    }
    let data = "{images = 'images', shuffle_tags = true, caption_variants = 2, caption_dropout = 0.2, mask = 'alpha'}";
    let common = "train.resolution = 64\nbuckets.step = 16\noutput.precision = 'fp32'";
    dir.write(
        &format!("{name}.toml"),
        format!("model.base = {base:?}\ndata = [{data}]\n{common}\n{settings}\n"),
    );
}

#[test]
fn one_worker_and_two_unequal_ones_agree_in_every_family() {
    let cluster = Cluster::start();
    let _agents = [("fast", "100%"), ("slow", "50%")]
        .map(|(name, duty)| cluster.agent(name, &format!("--duty {duty}")));
    let dir = &cluster.dir;
    for family in FLOW_FAMILIES {
        let train = |name: &str, settings: &str| {
            let prior = "prior = {prompt = 'a circle', count = 1, steps = 2}\ntrain.batch = 3";
            write_job(dir, name, model(family), &format!("{prior}\n{settings}"));
            let output = cluster.coord(&format!("submit {name}.toml")).succeeded().stderr;
            assert!(!output.contains("warning"), "{output}");
            dir.lora(name)
        };
        let start = train("start", "train.steps = 1\ntrain.learning_rate = 1e-30\ncluster.workers = 1");
        let [one, two] = [("one", 1), ("two", 2)].map(|(name, workers)| {
            train(name, &format!("train.steps = 5\ntrain.learning_rate = 1e-3\ncluster.workers = {workers}"))
        });
        assert!(disagreement(&start, &one, &two) < AGREEMENT, "{family}");
        assert!(dir.samples("two").iter().filter(|&&count| count > 0).count() == 2, "{family}");
    }
}

#[test]
fn a_job_survives_a_lost_agent_in_every_sync_mode() {
    let cluster = Cluster::start();
    let _kept = cluster.agent("kept", "--duty 50%");
    for sync in ["exact", "compressed", "local"] {
        let lost = cluster.agent("lost", "--duty 50%");
        let every = if sync == "local" { "cluster.sync_every = 2" } else { "" };
        let settings = format!(
            "train.steps = 1000000\ntrain.batch = 2\ncluster.workers = 2\ncluster.sync = '{sync}'\n{every}"
        );
        write_job(
            &cluster.dir,
            sync,
            model("z-image"),
            &format!(
                "{settings}\ntrain.learning_rate = 3e-3\nvalidation.images = 'images'\noutput.every = 2"
            ),
        );
        cluster.coord(&format!("submit {sync}.toml --detach")).succeeded();
        cluster.wait_for_step(sync, 10);
        drop(lost);
        cluster.wait_for_workers(sync, &["kept"]);
        cluster.wait_for_progress(sync);
        cluster.finish_endless_job(sync);
        let report = cluster.dir.report(sync);
        let losses = Vec::from_iter(
            report["validation"].as_array().unwrap().iter().map(|one| one["loss"].as_f64().unwrap()),
        );
        assert!(losses.last() < losses.first(), "{sync}: {losses:?}");
    }
}

#[test]
fn a_result_is_continued_and_sampled_as_a_lora_and_as_a_single_file() {
    let (dir, samples) =
        (TestDir::new(), "samples = {prompts = ['a sks circle --d 7'], steps = 2, at_start = false}");
    let image = |path: &str| image::open(dir.path(path)).unwrap().into_bytes();
    for (family, method) in [("qwen-image", "lora"), ("anima", "full")] {
        write_job(
            &dir,
            method,
            model(family),
            &format!("method = '{method}'\ntrain.steps = 2\ntrain.learning_rate = 1e-3\n{samples}"),
        );
        dir.coord(&format!("run {method}.toml {ON_CPU}")).succeeded();
        let (result, trained) = (
            format!("out/{method}/{method}.safetensors"),
            image(&format!("out/{method}/samples/{method}-step00000002-00.png")),
        );
        dir.coord(&format!("sample {method}.toml --from {result} --out again-{method} {ON_CPU}")).succeeded();
        let again = fs::read_dir(dir.path(&format!("again-{method}/samples")))
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        assert!(
            trained.iter().zip(image::open(again).unwrap().as_bytes()).all(|(a, b)| a.abs_diff(*b) <= 1),
            "{method}"
        );
    }
    write_job(
        &dir,
        "more",
        model("qwen-image"),
        "model.start = 'out/lora/lora.safetensors'\ntrain.steps = 1\ntrain.learning_rate = 1e-30",
    );
    dir.coord(&format!("run more.toml {ON_CPU}")).succeeded();
    assert_eq!(dir.lora("more"), dir.lora("lora"));

    write_job(&dir, "single", dir.path("out/full/full.safetensors"), "");
    let plan = |words: &[&str]| drop(dir.coord("plan single.toml --device cpu").failed(2, words));
    let add = |key: &str, path: PathBuf| {
        dir.edit("single.toml", "data =", &format!("model.{key} = {path:?}\ndata ="))
    };
    plan(&["Anima", "`text_encoder`", "qwen_3_06b_base.safetensors"]);
    add("text_encoder", "own.safetensors".into());
    plan(&["own.safetensors, which the job names as `text_encoder`, does not exist"]);
    let copy = |part: &str| fs::copy(model(part), dir.path("own.safetensors")).unwrap();
    copy("anima/vae/diffusion_pytorch_model.safetensors");
    plan(&["own.safetensors", "is another kind of model", "qwen_3_06b_base.safetensors"]);
    copy("anima/text_encoder/model.safetensors");
    plan(&["`vae`", "qwen_image_vae.safetensors"]);
    add("tokenizer", model("anima"));
    add("vae", model("z-image/vae"));
    plan(&["the `vae` does not fit this Anima model", "qwen_image_vae.safetensors"]);
    dir.edit("single.toml", "z-image/vae", "anima/vae");
    dir.coord("plan single.toml --device cpu").succeeded();
    // An integer type of bf16's size keeps the header valid.
    let mut weights = fs::read(dir.path("own.safetensors")).unwrap();
    while let Some(at) = weights.windows(6).position(|bytes| bytes == b"\"BF16\"") {
        weights[at..at + 6].copy_from_slice(b"\"I16\" ");
    }
    dir.write("own.safetensors", weights);
    plan(&["own.safetensors cannot be used", "stored as I16"]);
}

#[test]
fn the_jobs_of_a_sweep_share_their_encoded_captions_whatever_their_seeds() {
    let dir = TestDir::new();
    write_job(
        &dir,
        "try",
        model("klein"),
        "train.steps = 2\nsweep = {train.seed = [1, 2], loss.shift = [1, 5]}",
    );
    let output = dir.coord(&format!("run try.toml {ON_CPU} --out out")).succeeded().stderr;
    // Two variants of each caption, and the empty one.
    assert_eq!(output.matches("encoding 7 prompts").count(), 1, "{output}");
    assert_eq!(output.matches("encoding").count(), 2, "{output}");
    assert_ne!(dir.lora("try-shift-1-seed-1"), dir.lora("try-shift-5-seed-1"));
}

#[test]
fn a_setting_that_means_nothing_for_the_family_is_refused_by_name() {
    let dir = TestDir::new();
    let cases = [
        ("train.clip_skip = 2", "`clip_skip` means nothing for Z-Image"),
        ("loss.min_snr_gamma = 5", "`min_snr_gamma` means nothing"),
        (
            "train.max_tokens = 225\nloss.noise_offset = 0.1",
            "`max_tokens` means nothing for Z-Image; remove it, and `noise_offset`",
        ),
        (
            "loss = {timestep_sampling = 'uniform', logit_std = 2}",
            "`logit_std` mean nothing for uniform timesteps",
        ),
        ("loss.guidance = 3.5", "`guidance` under [loss] means nothing"),
        ("lora.conv_rank = 4", "`conv_rank` means nothing"),
        ("model.prediction = 'v'", "`prediction` under [model] means nothing"),
        ("method = 'embedding'", "cannot train an embedding for Z-Image"),
        ("train.text_encoder_learning_rate = 1e-5", "remove `text_encoder_learning_rate`"),
    ];
    for (setting, words) in cases {
        write_job(&dir, "job", model("z-image"), setting);
        dir.coord("plan job.toml --device cpu").failed(2, &[words]);
    }
    write_job(&dir, "job", repository("tests/fixtures/shapes-sd"), "loss.shift = 3");
    dir.coord("plan job.toml --device cpu").failed(2, &["`shift` means nothing for"]);
}

#[test]
fn a_distilled_model_gets_a_warning_unless_it_has_an_assistant() {
    let dir = TestDir::new();
    let assistant = format!("model.assistant = {:?}", model("z-image-lora.safetensors"));
    for (settings, warns) in [("", true), (&assistant[..], false)] {
        write_job(&dir, "job", model("z-image"), &format!("model.distilled = true\n{settings}"));
        let output = dir.coord("plan job.toml --device cpu").succeeded().stderr;
        assert_eq!(output.contains("this Z-Image model is distilled"), warns, "{output}");
    }
    write_job(&dir, "job", model("z-image"), &assistant);
    let output = dir.coord("plan job.toml --device cpu").succeeded().stderr;
    assert!(output.contains("`assistant` is for a distilled model"), "{output}");
}

#[test]
fn a_sample_prompts_shift_replaces_the_schedulers() {
    let dir = TestDir::new();
    let prompts = "['a --d 1', 'a --d 1 --fs 6', 'a --d 1 --fs 1']";
    write_job(
        &dir,
        "job",
        model("z-image"),
        &format!("train.steps = 1\nsamples = {{prompts = {prompts}, steps = 3, at_start = false}}"),
    );
    dir.coord(&format!("run job.toml {ON_CPU}")).succeeded();
    let [usual, same, other] = [0, 1, 2].map(|number| {
        image::open(dir.path(&format!("out/job/samples/job-step00000001-0{number}.png")))
            .unwrap()
            .into_bytes()
    });
    assert!(usual == same && usual != other);
}

#[test]
fn init_writes_the_familys_defaults_and_its_job_can_be_planned() {
    let dir = TestDir::new();
    write_job(&dir, "unused", PathBuf::new(), "");
    for (family, line) in [("flux1", "shift = \"resolution\""), ("krea2", "rank = 32")] {
        dir.coord(&format!("init images --base {} --out {family}.toml", model(family).display())).succeeded();
        dir.edit(&format!("{family}.toml"), line, line);
        dir.coord(&format!("plan {family}.toml --device cpu")).succeeded();
    }
}

#[test]
fn every_example_can_be_planned_on_a_small_model_of_its_family() {
    let dir = TestDir::new();
    write_job(&dir, "unused", PathBuf::new(), "");
    fs::rename(dir.path("images"), dir.path("photos")).unwrap();
    for name in FLOW_FAMILIES.into_iter().chain(["z-image-turbo"]) {
        let example = fs::read_to_string(repository(&format!("docs/examples/flow/{name}.toml"))).unwrap();
        let small = |line: &str| match line.split_once(" = ") {
            Some((key @ ("base" | "text_encoder" | "vae"), _)) => {
                format!("{key} = {:?}\n", model(name.trim_end_matches("-turbo")))
            }
            Some(("assistant", _)) => format!("assistant = {:?}\n", model("z-image-lora.safetensors")),
            _ => format!("{line}\n"),
        };
        dir.write("example.toml", String::from_iter(example.lines().map(small)));
        assert_eq!(dir.coord("plan example.toml --json").json()["pictures"], 3, "{name}");
    }
}
