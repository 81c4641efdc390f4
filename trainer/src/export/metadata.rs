//! Safetensors metadata, with the keys of kohya's trainer and of Stability's model specification.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use coord_job::settings::{Method, Optimizer, TimestepSampling};
use coord_job::{ImageRecord, Manifest};
use coord_model::{ModelSpec, Shift};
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
    let (lora, train, loss) = (&settings.lora, &settings.train, &settings.loss);
    let kind = match settings.method {
        Method::Lora => "/lora",
        Method::Embedding => "/textual-inversion",
        Method::Full | Method::Hypernetwork => "",
    };
    let optimizer = match train.optimizer {
        Optimizer::Adamw => "Adamw",
        Optimizer::Adamw8bit => "Adamw8bit",
        Optimizer::Adafactor => "Adafactor",
        Optimizer::Prodigy => "Prodigy",
        Optimizer::Lion => "Lion",
    };
    // A whole number keeps its `.0`.
    let float = |number: f64| json!(number).to_string();
    let none_if_default =
        |number: f64, default: f64| if number == default { "None".into() } else { number.to_string() };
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
        ("ss_optimizer", format!("{optimizer}(weight_decay={})", settings.weight_decay())),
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
    let mut arguments = json!({
        "rank_dropout": lora.rank_dropout,
        "module_dropout": lora.module_dropout,
        "loraplus_lr_ratio": lora.plus_ratio,
    });
    if let Some((rank, alpha)) = lora.convolutions() {
        (arguments["conv_dim"], arguments["conv_alpha"]) = (rank.into(), alpha.into());
    }
    let lora_entries = [
        ("ss_network_module", "networks.lora".into()),
        ("ss_network_dim", lora.rank.get().to_string()),
        ("ss_network_alpha", float(lora.alpha())),
        ("ss_network_dropout", none_if_default(lora.dropout.get(), 0.0)),
        ("ss_network_args", arguments.to_string()),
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
    let entries =
        entries.into_iter().chain(lora_entries.into_iter().filter(|_| settings.method == Method::Lora));
    entries
        .chain(flow_entries)
        .chain(names.more)
        .chain(manifest.model.revision.clone().map(|commit| ("ss_sd_model_revision", commit)))
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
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
