//! Safetensors metadata, with the keys of kohya's trainer and of Stability's model specification.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use coord_job::settings::{DoraReader, Method, Settings, TimestepSampling};
use coord_job::{ImageRecord, Manifest, RECIPE_METADATA};
use coord_model::{DORA_METADATA, ModelSpec, Shift};
use serde_json::json;

use crate::tensor_file::FileMetadata;

/// Values are formatted as Python prints them, since that is what other tools parse.
pub(super) fn describe(
    manifest: &Manifest,
    spec: &dyn ModelSpec,
    step: u32,
    started: SystemTime,
) -> FileMetadata {
    let (settings, names) = (&manifest.settings, spec.export_names());
    let (train, loss) = (&settings.train, &settings.loss);
    let kind = match settings.method {
        Method::Lora => "/lora",
        Method::Embedding => "/textual-inversion",
        Method::Full | Method::Hypernetwork => "",
    };
    let size = manifest.resolution();
    let now = SystemTime::now();
    let seconds =
        |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64().to_string();
    let epoch = (u64::from(step) * u64::from(train.batch.get())).div_ceil(manifest.epoch_slots());
    let entries = [
        ("ss_output_name", manifest.name.to_string()),
        ("ss_base_model_version", names.kohya_version.into()),
        ("ss_sd_model_name", manifest.model.name.clone()),
        ("ss_clip_skip", none_if_default(train.clip_skip.get().into(), 1.0)),
        ("ss_max_token_length", none_if_default((75 * train.max_tokens.chunks()).into(), 75.0)),
        ("ss_min_snr_gamma", none_if_default(loss.min_snr_gamma.get(), 0.0)),
        ("ss_noise_offset", none_if_default(loss.noise_offset.get(), 0.0)),
        ("ss_loss_type", toml_name(loss.kind)),
        ("ss_lr_warmup_steps", train.warmup.steps(manifest.steps()).to_string()),
        ("ss_learning_rate", settings.rate().to_string()),
        ("ss_unet_lr", settings.rate().to_string()),
        ("ss_text_encoder_lr", train.text_rate().map_or("None".into(), ToString::to_string)),
        ("ss_optimizer", format!("{}(weight_decay={})", train.optimizer.class(), settings.weight_decay())),
        ("ss_lr_scheduler", toml_name(train.schedule)),
        ("ss_max_grad_norm", float(train.max_grad_norm.get())),
        ("ss_prior_loss_weight", float(manifest.prior_weight.get())),
        ("ss_steps", step.to_string()),
        ("ss_max_train_steps", manifest.steps().to_string()),
        ("ss_epoch", epoch.to_string()),
        ("ss_seed", train.seed.to_string()),
        ("ss_total_batch_size", train.batch.get().to_string()),
        ("ss_resolution", format!("({}, {})", size.width, size.height)),
        ("ss_num_train_images", manifest.epoch_slots().to_string()),
        ("ss_num_reg_images", manifest.class_images.len().to_string()),
        ("ss_dataset_dirs", dataset_folders(&manifest.images)),
        ("ss_reg_dataset_dirs", dataset_folders(&manifest.class_images)),
        ("ss_tag_frequency", tag_frequency(&manifest.images)),
        ("ss_bucket_info", bucket_info(manifest)),
        ("ss_training_started_at", seconds(started)),
        ("ss_training_finished_at", seconds(now)),
        ("ss_training_comment", concat!("Trained with coord ", env!("CARGO_PKG_VERSION")).into()),
        (RECIPE_METADATA, manifest.recipe().to_string()),
        ("modelspec.sai_model_spec", "1.0.1".into()),
        ("modelspec.architecture", format!("{}{kind}", names.architecture)),
        (
            "modelspec.implementation",
            names.implementations[usize::from(settings.method != Method::Lora)].into(),
        ),
        ("modelspec.title", manifest.name.to_string()),
        ("modelspec.resolution", size.to_string()),
        ("modelspec.date", humantime::format_rfc3339_seconds(now).to_string()),
    ];
    let flow_entries = loss.shift.into_iter().flat_map(|shift| {
        let (sampling, shift) = match (loss.timestep_sampling, shift.0) {
            (Some(TimestepSampling::Uniform), shift) => ("sigma", shift),
            (_, Shift::ByResolution) => ("flux_shift", Shift::ByResolution),
            (_, fixed) => ("shift", fixed),
        };
        let shift = if let Shift::Fixed(shift) = shift { float(shift) } else { "None".into() };
        [("ss_timestep_sampling", sampling.into()), ("ss_discrete_flow_shift", shift)]
    });
    let lora_entries = (settings.method == Method::Lora).then(|| adapter_entries(settings));
    let entries = entries.into_iter().chain(lora_entries.into_iter().flatten());
    entries
        .chain(flow_entries)
        .chain(names.more)
        .chain(manifest.model.revision.clone().map(|commit| ("ss_sd_model_revision", commit)))
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

/// A whole number keeps its `.0`.
fn float(number: f64) -> String {
    json!(number).to_string()
}

fn none_if_default(number: f64, default: f64) -> String {
    if number == default { "None".into() } else { number.to_string() }
}

fn adapter_entries(Settings { lora, output, .. }: &Settings) -> Vec<(&'static str, String)> {
    let mut arguments = json!({
        "rank_dropout": lora.rank_dropout,
        "module_dropout": lora.module_dropout,
        "loraplus_lr_ratio": lora.plus_ratio,
    });
    let [(rank, alpha), (conv_rank, conv_alpha)] =
        [false, true].map(|is_3x3| lora.defaults().rank_and_alpha(is_3x3));
    if lora.conv_rank.is_some() {
        (arguments["conv_dim"], arguments["conv_alpha"]) = (conv_rank.into(), conv_alpha.into());
    }
    let is_plain = lora.structure().is_plain_lora();
    let of_lycoris = [
        ("algo", json!(lora.kind)),
        ("factor", json!(lora.factor.map_or(-1, |factor| i64::from(factor.get())))),
        ("full_matrix", lora.full_matrix.into()),
        ("decompose_both", lora.decompose_both.into()),
        ("use_tucker", lora.tucker.into()),
        ("dora_wd", lora.dora.into()),
        ("train_norm", lora.norms.into()),
    ];
    of_lycoris.into_iter().filter(|_| !is_plain).for_each(|(name, value)| arguments[name] = value);
    let mut entries = vec![
        ("ss_network_module", if is_plain { "networks.lora" } else { "lycoris.kohya" }.into()),
        ("ss_network_dim", rank.to_string()),
        ("ss_network_alpha", float(alpha)),
        ("ss_network_dropout", none_if_default(lora.dropout.get(), 0.0)),
        ("ss_network_args", arguments.to_string()),
        ("ss_scale_weight_norms", none_if_default(lora.max_norm().unwrap_or(0.0), 0.0)),
    ];
    if lora.dora && output.dora_for == DoraReader::Comfyui {
        entries.push((DORA_METADATA.0, DORA_METADATA.1.into()));
    }
    entries
}

/// An enum value as job.toml spells it.
pub(super) fn toml_name(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap_or_default().into()
}

fn bucket_info(manifest: &Manifest) -> String {
    let buckets = manifest.buckets();
    if buckets.keys().eq([&manifest.resolution()]) {
        return "null".into();
    }
    let numbered =
        buckets.into_iter().map(|(size, count)| json!({"resolution": size, "count": count})).enumerate();
    json!({"buckets": BTreeMap::from_iter(numbered)}).to_string()
}

fn by_folder(images: &[ImageRecord]) -> BTreeMap<&str, Vec<&ImageRecord>> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for image in images {
        folders.entry(image.name.rsplit('/').nth(1).unwrap_or_default()).or_default().push(image);
    }
    folders
}

fn dataset_folders(images: &[ImageRecord]) -> String {
    let summary = |(folder, images): (_, Vec<&ImageRecord>)| {
        (folder, json!({"n_repeats": images[0].repeats, "img_count": images.len()}))
    };
    json!(by_folder(images).into_iter().map(summary).collect::<BTreeMap<_, _>>()).to_string()
}

fn tag_frequency(images: &[ImageRecord]) -> String {
    let count = |(folder, images): (_, Vec<&ImageRecord>)| {
        let mut counts = BTreeMap::<_, u32>::new();
        let tags = images.iter().flat_map(|image| image.caption.split(',')).map(str::trim);
        tags.filter(|tag| !tag.is_empty())
            .for_each(|tag| *counts.entry(tag.to_lowercase()).or_default() += 1);
        (folder, counts)
    };
    json!(by_folder(images).into_iter().map(count).collect::<BTreeMap<_, _>>()).to_string()
}
