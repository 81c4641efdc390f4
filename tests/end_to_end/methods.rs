//! Every method and family, from job.toml to its results.

use std::fs;

use coord_test_servers::cached;
use serde_json::Value;

use crate::support::{AGREEMENT, Lora, TestDir, disagreement, repository};

const ALONE: &str = "--device cpu --threads 1";

/// Nine of the demo's images to train on, and three to hold out.
fn dir() -> TestDir {
    let dir = TestDir::new();
    for number in 0..12 {
        let image = fs::read(repository(&format!("docs/examples/demo/images/{number:02}.png"))).unwrap();
        dir.write(&format!("{}/{number}.png", if number < 9 { "seen" } else { "unseen" }), image);
    }
    dir
}

fn write_job(dir: &TestDir, name: &str, family: &str, method: &str, rest: &str) {
    let base = if family == "shapes" {
        repository("tests/fixtures/shapes-sd")
    } else {
        cached("references").join(family)
    };
    let head = format!(
        "method = {method:?}\noutput.precision = 'fp32'\nmodel.base = {base:?}\nvalidation.images = 'unseen'\n\
         data = [{{images = 'seen', prompt = 'a photo of a sks circle'}}]\ntrain.resolution = 64\n"
    );
    dir.write(&format!("{name}.toml"), head + rest);
}

fn held_out_losses(report: &Value) -> Vec<f64> {
    report["validation"].as_array().unwrap().iter().map(|entry| entry["loss"].as_f64().unwrap()).collect()
}

fn learns_alike_on_one_worker_and_two(method: &str, rate: f64, rest: &str) {
    let dir = dir();
    let train = |name: &str, steps: u32, rate: f64, workers: usize| {
        let rest = format!(
            "train.steps = {steps}\ntrain.learning_rate = {rate:e}\ncluster.workers = {workers}\n{rest}"
        );
        write_job(&dir, name, "shapes", method, &rest);
        dir.coord(&format!("run {name}.toml --threads 1 {}", "--device cpu ".repeat(workers))).succeeded();
        Lora::read(&dir.path(&format!("out/{name}/{}", dir.report(name)["best"].as_str().unwrap())))
    };
    let (start, one, two) =
        (train("start", 1, 1e-30, 1), train("one", 40, rate, 1), train("two", 40, rate, 2));
    assert!(disagreement(&start, &one, &two) < AGREEMENT);
    assert!(dir.samples("two").iter().all(|&samples| samples > 0));
    let losses = held_out_losses(&dir.report("one"));
    println!("{method}: {losses:?}");
    assert!(losses[1] < 0.95 * losses[0], "{losses:?}");
}

#[test]
fn a_locon_with_dropouts_learns() {
    let lora = "[lora]\nrank = 8\nconv_rank = 4\ndropout = 0.1\nrank_dropout = 0.1\nmodule_dropout = 0.1\nplus_ratio = 2";
    learns_alike_on_one_worker_and_two("lora", 1e-3, lora);
}

#[test]
fn a_lora_learns_with_prodigy() {
    learns_alike_on_one_worker_and_two("lora", 3.0, "train.optimizer = 'prodigy'");
}

#[test]
fn a_full_fine_tune_learns() {
    learns_alike_on_one_worker_and_two("dreambooth", 1e-4, "train.text_encoder_learning_rate = 1e-5");
}

#[test]
fn an_embedding_learns() {
    learns_alike_on_one_worker_and_two(
        "embedding",
        2e-2,
        "[embedding]\ntoken = 'sks'\nvectors = 2\ninit = 'red'",
    );
}

#[test]
fn a_hypernetwork_learns() {
    learns_alike_on_one_worker_and_two("hypernetwork", 1e-3, "");
}

#[test]
fn every_family_trains_and_coord_sample_reproduces_the_jobs_samples() {
    let dir = dir();
    let jobs = [
        ("sd21", "hypernetwork", ""),
        ("sdxl", "embedding", "embedding.token = 'sks'"),
        ("sdxl-v", "lora", "train.max_tokens = 150"),
        ("inpainting", "full", ""),
        ("sdxl", "full", "output.format = 'diffusers'\ntrain.optimizer = 'adafactor'"),
    ];
    for (number, (family, method, rest)) in jobs.into_iter().enumerate() {
        let name = &format!("job{number}");
        let samples = "[samples]\nprompts = ['a sks circle --n blurry --w 80 --ss euler_a']\nsteps = 3";
        write_job(
            &dir,
            name,
            family,
            method,
            &format!("train.steps = 2\ntrain.learning_rate = 1e-2\n{rest}\n{samples}"),
        );
        let output = dir.coord(&format!("run {name}.toml {ALONE}")).succeeded().stderr;
        assert!(!output.contains("warning"), "{output}");
        dir.coord(&format!("sample {name}.toml {ALONE}")).succeeded();
        let image = |folder, step| {
            image::open(dir.path(&format!("out/{name}/{folder}samples/{name}-step0000000{step}-00.png")))
                .unwrap()
        };
        assert_eq!((image("", 2).width(), image("", 2).height()), (80, 64));
        assert!(image("drawn/", 2) == image("", 2) && image("", 0) != image("", 2), "{family} {method}");
    }
}

#[test]
fn class_images_are_generated_once_and_alike_by_any_fleet() {
    let dir = dir();
    let train = |name: &str, rest: &str, options: &str| {
        write_job(&dir, name, "shapes", "lora", &format!("train.steps = 6\n{rest}"));
        let output =
            dir.coord(&format!("run {name}.toml --out out/{name} {ALONE} {options}")).succeeded().stderr;
        (dir.lora(name), output)
    };
    let prior = "[prior]\nprompt = 'a photo of a circle'\ncount = 8\nsteps = 4";
    let (start, _) = train("start", "train.learning_rate = 1e-30", "");
    let (one, output) = train("one", prior, "");
    assert!(output.contains("class images"), "{output}");
    assert!(
        disagreement(&start, &one, &train("two", &format!("cluster.workers = 2\n{prior}"), "--device cpu").0)
            < AGREEMENT
    );
    assert!(disagreement(&start, &one, &train("none", "", "").0) > 0.1);
    let (_, output) = train("one", &format!("train.seed = 2\n{prior}"), "");
    assert!(!output.contains("class images"), "{output}");
}

#[test]
fn a_separate_vae_takes_the_place_of_the_models_own() {
    let dir = dir();
    let own = repository("tests/fixtures/shapes-sd/vae/diffusion_pytorch_model.safetensors");
    let mut changed = fs::read(&own).unwrap();
    let header = 8 + u64::from_le_bytes(*changed.first_chunk().unwrap()) as usize;
    changed[header..].iter_mut().step_by(4).for_each(|low_byte| *low_byte = 0);
    dir.write("other.safetensors", changed);
    let train = |name: &str, vae: String| {
        write_job(&dir, name, "shapes", "lora", &format!("train.steps = 1\n{vae}"));
        dir.coord(&format!("run {name}.toml {ALONE}")).succeeded();
        dir.report(name)["loss"].clone()
    };
    let plain = train("plain", String::new());
    assert_eq!(train("folder", format!("model.vae = {:?}", own.parent().unwrap())), plain);
    assert_ne!(train("other", "model.vae = 'other.safetensors'".into()), plain);
}

#[test]
fn the_report_names_the_model_with_the_lowest_held_out_loss() {
    let dir = dir();
    write_job(
        &dir,
        "rex",
        "shapes",
        "lora",
        "train.steps = 30\ntrain.learning_rate = '1e-3:20, 0.1'\noutput.every = 10",
    );
    dir.coord(&format!("run rex.toml {ALONE}")).succeeded();
    let report = dir.report("rex");
    assert_eq!(
        (held_out_losses(&report).len(), &report["best"]),
        (4, &"rex-step00000020.safetensors".into())
    );
}

#[test]
fn a_mask_keeps_what_it_hides_out_of_the_loss() {
    let dir = dir();
    let train = |name: &str, shade: Option<u8>| {
        write_job(&dir, name, "shapes", "lora", "train.steps = 2");
        if let Some(shade) = shade {
            dir.edit(
                &format!("{name}.toml"),
                "images = 'seen'",
                &format!("images = 'seen', mask = '{name}'"),
            );
            fs::create_dir(dir.path(name)).unwrap();
            dir.coord(&format!("run {name}.toml {ALONE}")).failed(2, &["0.png: it has no mask"]);
            for number in 0..9 {
                image::GrayImage::from_pixel(8, 8, [shade].into())
                    .save(dir.path(&format!("{name}/{number}.png")))
                    .unwrap();
            }
        }
        dir.coord(&format!("run {name}.toml {ALONE}")).succeeded();
        dir.report(name)["loss"][0].as_f64().unwrap()
    };
    assert!((train("dim", Some(51)) / train("plain", None) - 0.2).abs() < 1e-4);
}

#[test]
fn every_example_and_a_job_from_init_can_be_planned() {
    let dir = dir();
    fs::rename(dir.path("seen"), dir.path("photos")).unwrap();
    let shapes = repository("tests/fixtures/shapes-sd");
    let examples = fs::read_dir(repository("docs/examples")).unwrap().map(|entry| entry.unwrap().path());
    let examples: Vec<_> =
        examples.filter(|path| path.is_file()).map(|path| fs::read_to_string(path).unwrap()).collect();
    assert!(examples.len() >= 6);
    for example in examples {
        let base = example.lines().find(|line| line.starts_with("base")).unwrap();
        dir.write("example.toml", example.replace(base, &format!("base = {shapes:?}")));
        assert_eq!(dir.coord("plan example.toml --json").json()["pictures"], 9);
    }
    dir.coord(&format!("init photos --base {}", shapes.display())).succeeded();
    dir.coord("init photos").failed(2, &["cannot write job.toml", "exists"]);
    let plan = dir.coord("plan job.toml --json").json();
    assert_eq!((&plan["name"], &plan["steps"]), (&"photos".into(), &400.into()));
}
