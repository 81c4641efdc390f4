//! The job.toml that `coord init` writes for a folder of images.

use toml::Value;

use crate::dataset::ScannedImage;
use crate::settings::JobName;

/// How often each image should be trained on. The number of steps follows from this, at batch 4.
const TARGET_EPOCHS: usize = 150;

pub struct StarterJob<'a> {
    pub name: &'a str,
    pub base: &'a str,
    pub folder: &'a str,
    /// `None` if every image has a caption without it.
    pub prompt: Option<&'a str>,
    pub images: &'a [ScannedImage],
}

pub fn job_toml(&StarterJob { name, base, folder, prompt, images }: &StarterJob) -> String {
    let name = JobName::try_from(name.to_owned()).map_or("lora".into(), |name| name.to_string());
    let steps = (images.len() * TARGET_EPOCHS / 4).clamp(400, 4000).next_multiple_of(100);
    let (every, first) = (steps / 4, images.first().map_or("", |image| &image.caption).replace(" --", " "));
    let [name, base, folder, first] = [&name, base, folder, &first].map(Value::from);
    let prompt = prompt
        .map(|prompt| format!("prompt = {} # for images without a caption file\n", Value::from(prompt)))
        .unwrap_or_default();
    let has_non_square = images
        .iter()
        .any(|ScannedImage { dimensions: (width, height), .. }| width.abs_diff(*height) > width / 10);
    let buckets = if has_non_square { "\n[buckets] # each image keeps about its own shape\n" } else { "" };
    format!(
        "# Every key is described in coord's docs/job-toml.md.
name = {name}

[model]
base = {base}

[[data]]
images = {folder}
{prompt}{buckets}
[lora]
rank = 16

[train]
steps = {steps}
batch = 4
learning_rate = 1e-4
schedule = \"cosine\"
warmup = 0.05

[loss]
min_snr_gamma = 5

[samples]
prompts = [{first}]
every = {every}

[output]
every = {every}
"
    )
}
