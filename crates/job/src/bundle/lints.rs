//! Warns where a job would do less than its job.toml seems to say.

use std::collections::BTreeSet;

use coord_model::families::flow::{FlowModel, Kind, Z_IMAGE_TURBO_ASSISTANT};
use coord_model::files::ASSISTANT;
use coord_model::trainable::Nonlinearity;
use coord_model::{Model, NEW_TOKEN};

use crate::settings::{Count, FrozenWeights, Method, OutputFormat, SamplePrompt, Settings};
use crate::{ImageRecord, JobFile, Manifest};

/// Whether the job trains an embedding whose token is in no caption, so that it would never change.
pub fn is_token_unused(manifest: &Manifest, model: &Model) -> bool {
    let trainable = manifest.trainable();
    let has_token = |caption: &str| {
        let tokens = model.tokenizer.encode(caption, manifest.tokenize_options(&trainable));
        tokens.is_ok_and(|tokens| tokens.ids.contains(&NEW_TOKEN))
    };
    manifest.settings.method == Method::Embedding
        && !manifest.only_samples
        && !manifest.images.iter().any(|image| {
            manifest.augmentation(image).unedited_prompts(&image.caption).any(|prompt| has_token(&prompt))
        })
}

pub fn list(job: &JobFile, manifest: &Manifest, model: &Model) -> Vec<String> {
    let (mut lints, train, trainable) = (Vec::new(), &manifest.settings.train, manifest.trainable());
    let flow = model.spec.flow_matching();
    let reading = manifest.tokenize_options(&trainable);
    let is_truncated =
        |prompt: &String| model.tokenizer.encode(prompt, reading).is_ok_and(|tokens| tokens.truncated > 0);
    let longest = |image: &ImageRecord| {
        manifest.augmentation(image).unedited_prompts(&image.caption).max_by_key(String::len)
    };
    let captions = manifest
        .all_images()
        .filter(|image| longest(image).iter().any(is_truncated))
        .map(|image| format!("that of {}", image.name));
    let samples = manifest
        .samples()
        .flat_map(|generation| [generation.prompt, generation.negative_prompt])
        .filter(is_truncated);
    let cut: Vec<_> = captions.chain(samples.map(|prompt| format!("\"{prompt:.40}...\""))).collect();
    if let Some(first) = cut.first() {
        let limit = reading.chunks * model.tokenizer.chunk_capacity();
        let remedy = if reading.chunks < 3 && flow.is_none() { "raise `max_tokens`" } else { "shorten them" };
        lints.push(format!(
            "{} of the captions and prompts are cut at {limit} tokens, such as {first}; {remedy}",
            cut.len()
        ));
    }
    let substitutions =
        BTreeSet::from_iter(manifest.settings.samples.prompts.iter().flat_map(SamplePrompt::substitutions));
    if !substitutions.is_empty() {
        lints.push(format!(
            "a sample's sides are multiples of 8, and coord has four samplers, so {}",
            Vec::from_iter(substitutions).join(", ")
        ));
    }
    let classes = manifest.class_images.len() as u32;
    if let Some(count) =
        job.prior.as_ref().and_then(|prior| prior.count).filter(|count| count.get() > classes)
    {
        lints.push(format!(
            "[prior] asks for {} images, and its folder has {classes}; those are used",
            count.get()
        ));
    }
    let steps = manifest.steps();
    if manifest.settings.rate().last_step() == Some(steps) && train.steps.map(Count::get) != Some(steps) {
        lints.push(format!("the list of learning rates ends at step {steps}, and so does the job"));
    }
    if !model.spec.uses_clip_skip() && train.clip_skip.get() > 1 {
        lints.push(format!(
            "`clip_skip` does nothing for {}, which always reads the same layers",
            model.spec.name()
        ));
    }
    let has_assistant = manifest.model.files.contains_key(ASSISTANT);
    if flow.is_some_and(|flow| flow.is_distilled) && !has_assistant && !manifest.only_samples {
        let is_z_image = model.spec_as::<FlowModel>().is_some_and(|model| model.kind == Kind::ZImage);
        let assistant = format!(", or set assistant = \"{Z_IMAGE_TURBO_ASSISTANT}\" under [model]");
        lints.push(format!(
            "this {} model is distilled, and training soon undoes that; train on the undistilled one, whose LoRAs work \
             with both{}",
            model.spec.name(),
            if is_z_image { assistant.as_str() } else { "" }
        ));
    }
    if flow.is_some_and(|flow| !flow.is_distilled) && has_assistant {
        lints.push(
            "`assistant` is for a distilled model, and this one is not known to be; remove it, or set distilled = true \
             under [model]".into(),
        );
    }
    let Settings { method, output, hypernetwork, .. } = &manifest.settings;
    if *method == Method::Full && output.format == OutputFormat::File && !manifest.only_samples {
        lints.extend(model.spec.export_caveat().map(String::from));
    }
    if *method == Method::Full && flow.is_some() && train.frozen_weights != FrozenWeights::Saved {
        lints.push(
            "`frozen_weights` saves nothing when the whole transformer is trained; use `trained_weights`"
                .into(),
        );
    }
    let adapters = trainable.lora().map(|lora| lora.adapters(&*model.spec)).unwrap_or_default();
    if manifest.settings.rate().is_zero() && adapters.iter().any(|own| own.component == model.spec.denoiser())
    {
        lints.push("with learning_rate = 0 the UNet's adapters still take memory and time; write exclude = [\"unet\"] under [lora]".into());
    }
    if *method == Method::Lora
        && train.trains_text()
        && !adapters.iter().any(|own| own.component.is_text_encoder())
    {
        lints.push("`text_encoder_learning_rate` does nothing, since the patterns under [lora] leave out the text encoder".into());
    }
    if !manifest.only_samples {
        lints.extend(super::rate_lints::list(&manifest.settings, steps));
        if let Some(pattern) = trainable.lora().and_then(|lora| lora.idle_pattern(&*model.spec)) {
            lints.push(format!(
                "the pattern {:?} matches only layers that are not adapted; check `targets`, `exclude` and \
                 `text_encoder_learning_rate`",
                pattern.as_str()
            ));
        }
    }
    if hypernetwork.layer_norm && hypernetwork.activation != Nonlinearity::Linear {
        lints.push("with `layer_norm` and an `activation`, ComfyUI computes a hypernetwork otherwise than A1111 and coord do".into());
    }
    lints
}
