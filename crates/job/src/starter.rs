//! The job.toml that `coord init` writes for a folder of images.

use coord_model::families::flow::{Kind, Z_IMAGE_TURBO_ASSISTANT};
use coord_model::{FlowIdentity, Shift};
use toml::Value;

use crate::dataset::ScannedImage;
use crate::settings::JobName;

/// How often Stable Diffusion should train on each image, at batch 4. The number of steps follows from this.
const TARGET_EPOCHS: usize = 150;

pub struct StarterJob<'a> {
    pub name: &'a str,
    pub base: &'a str,
    pub folder: &'a str,
    /// `None` if every image has a caption without it.
    pub prompt: Option<&'a str>,
    pub images: &'a [ScannedImage],
    /// `None` for Stable Diffusion.
    pub flow: Option<&'a FlowIdentity>,
    /// `None` leaves them to the number of images.
    pub steps: Option<usize>,
}

pub fn job_toml(&StarterJob { name, base, folder, prompt, images, flow, steps }: &StarterJob) -> String {
    let name = JobName::try_from(name.to_owned()).map_or("lora".into(), |name| name.to_string());
    // A flow-matching transformer fills a card with one image, and its steps take seconds.
    let (batch, least_steps) = if flow.is_some() { (2, 750) } else { (4, 400) };
    let steps =
        steps.unwrap_or((images.len() * TARGET_EPOCHS / 4).clamp(least_steps, 4000).next_multiple_of(100));
    let (every, first) =
        (steps.div_ceil(4), images.first().map_or("", |image| &image.caption).replace(" --", " "));
    let [name, base, folder, first] = [&name, base, folder, &first].map(Value::from);
    let prompt = prompt
        .map(|prompt| format!("prompt = {} # for images without a caption file\n", Value::from(prompt)))
        .unwrap_or_default();
    let has_non_square = images
        .iter()
        .any(|ScannedImage { dimensions: (width, height), .. }| width.abs_diff(*height) > width / 10);
    let buckets = if has_non_square { "\n[buckets] # each image keeps about its own shape\n" } else { "" };
    let rank = flow.map_or(16, |flow| flow.defaults.rank);
    let [model, loss, samples] = flow.map_or(["", "min_snr_gamma = 5\n", ""].map(String::from), flow_lines);
    format!(
        "# Every key is described in coord's docs/job-toml.md.
name = {name}

[model]
base = {base}
{model}
[[data]]
images = {folder}
{prompt}{buckets}
[lora]
rank = {rank}

[train]
steps = {steps}
batch = {batch}
learning_rate = 1e-4
schedule = \"cosine\"
warmup = 0.05

[loss]
{loss}
[samples]
prompts = [{first}]
{samples}every = {every}

[output]
every = {every}
"
    )
}

/// The family's lines for `[model]`, `[loss]` and `[samples]`.
fn flow_lines(&FlowIdentity { kind, defaults, is_single_file }: &FlowIdentity) -> [String; 3] {
    let (mut model, parts) = (String::new(), kind.parts());
    if is_single_file {
        model += &format!(
            "# text_encoder = \"\" # fill in {}\n# vae = \"\" # fill in {}\n",
            parts.text_encoder, parts.vae
        );
    }
    if kind == Kind::ZImage && defaults.is_distilled {
        model += &format!("assistant = \"{Z_IMAGE_TURBO_ASSISTANT}\" # keeps Turbo's distillation\n");
    }
    let shift = match defaults.shift {
        Shift::Fixed(shift) => Value::from(shift),
        Shift::ByResolution => "resolution".into(),
    };
    let guidance = if defaults.has_guidance_input { "guidance = 1\n" } else { "" };
    let loss = format!("timestep_sampling = \"logit_normal\"\nshift = {shift}\n{guidance}");
    [
        model,
        loss,
        format!("sampler = \"euler\"\nsteps = {}\nguidance = {}\n", defaults.sample_steps, defaults.guidance),
    ]
}
