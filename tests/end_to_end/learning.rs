//! A job's results: whether it learns, and which files it writes.

use std::path::Path;

use coord_blobs::Digest;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::support::{TestDir, repository};

/// Whether an image has the demo's subject: much blue, around some yellow.
pub fn shows_the_subject(path: &Path) -> bool {
    let image = image::open(path).unwrap().into_rgb8();
    let count = |is_colour: fn([i32; 3]) -> bool| {
        image.pixels().filter(|pixel| is_colour(pixel.0.map(i32::from))).count()
    };
    let blue = count(|[red, green, blue]| blue - red.max(green) > 60);
    let yellow = count(|[red, green, blue]| red.min(green) - blue > 80);
    blue > 300 && yellow > 80
}

/// Trains the demo's job with these extra keys under `[train]`, and checks that it learnt.
/// Returns the mean loss of its last hundred steps.
pub fn learn_the_demo(dir: &TestDir, train: &str, devices: &str) -> f64 {
    write_the_demo(dir, train);
    run_the_demo(dir, devices)
}

fn write_the_demo(dir: &TestDir, train: &str) {
    let demo = repository("docs/examples/demo");
    dir.write("demo.toml", std::fs::read(demo.join("job.toml")).unwrap());
    dir.edit("demo.toml", "\"../../", &format!("\"{}/../../", demo.display()));
    dir.edit("demo.toml", "\"images\"", &format!("{:?}", demo.join("images")));
    dir.edit("demo.toml", "workers = 2", "");
    dir.edit("demo.toml", "[train]", &format!("[train]\n{train}"));
}

fn run_the_demo(dir: &TestDir, devices: &str) -> f64 {
    dir.coord(&format!("run demo.toml {devices}")).succeeded();

    let report = dir.report("sks-circle");
    let shown_at = |step: u64| {
        let path =
            |prompt| dir.path(&format!("out/sks-circle/samples/sks-circle-step{step:08}-{prompt:02}.png"));
        (0..4).filter(|&prompt| shows_the_subject(&path(prompt))).count()
    };
    let (before, after) = (shown_at(0), shown_at(report["steps"].as_u64().unwrap()));
    assert!(before == 0 && after >= 3, "the subject shows in {before} images before and {after} after");
    report["loss"].as_array().unwrap().iter().rev().take(100).map(|loss| loss.as_f64().unwrap()).sum::<f64>()
        / 100.0
}

#[test]
fn the_demo_learns_its_subject_and_as_well_with_eight_bit_adamw() {
    let learn = |optimizer| {
        learn_the_demo(&TestDir::new(), &format!("optimizer = \"{optimizer}\""), "--device cpu --threads 1")
    };
    let [full, eight_bit] = ["adamw", "adamw8bit"].map(learn);
    println!("loss: {full:.5} with adamw, {eight_bit:.5} with adamw8bit");
    assert!((eight_bit / full - 1.0).abs() < 0.03);
}

/// Trains the demo with these keys under `[lora]` and `[train]`, on one worker and on two.
fn learn_with_adapter(lora: &str, train: &str) {
    let [one, two] = [1, 2].map(|workers| {
        let dir = TestDir::new();
        write_the_demo(&dir, train);
        dir.edit("demo.toml", "rank = 8", lora);
        dir.edit("demo.toml", "[cluster]", &format!("[cluster]\nworkers = {workers}"));
        let loss = run_the_demo(&dir, &format!("{}--threads 1", "--device cpu ".repeat(workers)));
        assert_eq!(dir.samples("sks-circle").iter().filter(|&&samples| samples > 0).count(), workers);
        loss
    });
    println!("loss: {one:.5} on one worker, {two:.5} on two");
    assert!((two / one - 1.0).abs() < 0.03);
}

#[test]
fn a_lokr_learns_the_subject_on_one_worker_and_two() {
    learn_with_adapter("kind = 'lokr'\nfactor = 4\nfull_matrix = true\nconv_rank = 8", "");
}

#[test]
fn a_loha_learns_the_subject_on_one_worker_and_two() {
    // A LoHa's training amplifies rounding errors, so at a constant rate two runs end far apart.
    learn_with_adapter("kind = 'loha'\nrank = 16\nconv_rank = 8", "schedule = 'cosine'");
}

#[test]
fn a_dora_learns_the_subject_on_one_worker_and_two() {
    learn_with_adapter("dora = true\nrank = 8", "");
}

#[test]
fn results_are_laid_out_and_labelled_as_other_tools_expect() {
    let dir = TestDir::new();
    dir.job("rex", "steps = 5\ntext_encoder_learning_rate = 5e-5\n[samples]\nprompts = [\"a\", \"b\"]\nevery = 3\nsteps = 2");
    dir.edit("rex.toml", "precision = \"fp32\"", "every = 2");
    dir.edit("rex.toml", "rank = 8", "rank = 8\nalpha = 2");
    let output = dir.coord("run rex.toml --device cpu --threads 1").succeeded().stderr;
    assert!(!output.contains("warning"), "{output}");

    let mut files: Vec<String> = serde_json::from_value(dir.report("rex")["files"].clone()).unwrap();
    files.sort();
    let samples = [0, 3, 5]
        .into_iter()
        .flat_map(|step| [0, 1].map(|prompt| format!("samples/rex-step0000000{step}-0{prompt}.png")));
    let models = ["rex-step00000002", "rex-step00000004", "rex"].map(|name| format!("{name}.safetensors"));
    assert_eq!(files, models.into_iter().chain(samples).collect::<Vec<_>>());
    assert!(files.iter().all(|file| dir.path("out/rex").join(file).is_file()));

    let bytes = std::fs::read(dir.path("out/rex/rex.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let shape = |name| tensors.tensor(name).map(|view| (view.dtype(), view.shape().to_vec())).unwrap();
    assert_eq!(
        shape("lora_unet_mid_block_attentions_0_proj_in.lora_down.weight"),
        (Dtype::F16, vec![8, 64, 1, 1])
    );
    assert_eq!(
        shape("lora_te_text_model_encoder_layers_1_mlp_fc1.lora_up.weight"),
        (Dtype::F16, vec![64, 8])
    );
    let alpha =
        tensors.tensor("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_out_0.alpha").unwrap();
    assert_eq!((alpha.shape(), alpha.data()), (&[][..], &2f32.to_le_bytes()[..]));

    let (header_bytes, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let metadata = header.metadata().as_ref().unwrap();
    assert!(bytes[8..].starts_with(b"{\""), "A1111 reads no other header");
    assert_eq!(metadata["sshs_model_hash"], Digest::of(&bytes[8 + header_bytes..]).to_string());
    let read =
        ["ss_base_model_version", "ss_v2", "ss_output_name", "ss_steps", "ss_resolution", "ss_network_alpha"];
    assert_eq!(read.map(|key| &metadata[key]), ["sd_v1", "False", "rex", "5", "(64, 64)", "2.0"]);
    let tags: Value = serde_json::from_str(&metadata["ss_tag_frequency"]).unwrap();
    assert_eq!(tags["images"]["a photo of a sks circle"], 12);
}

#[test]
fn a_job_that_diverges_fails_and_saves_no_weights() {
    let dir = TestDir::new();
    dir.job("wild", "steps = 50\nlearning_rate = 1e12");
    dir.coord("run wild.toml --device cpu --threads 1")
        .failed(1, &["wild failed at step", "lower `learning_rate`"]);
    assert_eq!(dir.report("wild")["state"], "failed");
    assert!(!dir.path("out/wild/wild.safetensors").exists());
}
