//! A LoRA in the file format of kohya's trainer, which ComfyUI, A1111 and diffusers all load.

use std::collections::{BTreeMap, HashMap};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use coord_blobs::Digest;
use coord_job::settings::OutputPrecision;
use coord_job::{Manifest, Picture};
use serde_json::json;
use tch::{Device, Kind, Tensor};

use crate::lora::Adapters;
use crate::tensor_file::serialize;

pub fn export(adapters: &Adapters, manifest: &Manifest, step: u32, started: SystemTime) -> Result<Vec<u8>> {
    let kind = match manifest.settings.output.precision {
        OutputPrecision::Fp16 => Kind::Half,
        OutputPrecision::Bf16 => Kind::BFloat16,
        OutputPrecision::Fp32 => Kind::Float,
    };
    let flat = adapters.parameters.to_device(Device::Cpu).to_kind(kind);
    ensure!(
        flat.isfinite().all().int64_value(&[]) == 1,
        "the weights have grown beyond the output's precision; lower `learning_rate`"
    );
    let mut tensors = adapters.named(&flat);
    let alpha = |name| (format!("{name}.alpha"), Tensor::from(adapters.alpha as f32));
    tensors.extend(adapters.layers.iter().map(|layer| alpha(layer.kohya_name())));

    let hash = hash_after_header(&serialize(&tensors, HashMap::new())?);
    let mut metadata = describe(manifest, step, started);
    metadata.insert("modelspec.hash_sha256".into(), format!("0x{hash}"));
    metadata.insert("sshs_model_hash".into(), hash.to_string());
    serialize(&tensors, metadata)
}

/// A1111 and Civitai know a LoRA by this, whatever is later done to its metadata.
fn hash_after_header(file: &[u8]) -> Digest {
    let header = file.first_chunk().map_or(0, |length| u64::from_le_bytes(*length) as usize);
    Digest::of(&file[8 + header..])
}

/// Values are spelt as Python prints them, since that is what the readers parse.
fn describe(manifest: &Manifest, step: u32, started: SystemTime) -> HashMap<String, String> {
    let (lora, train) = (&manifest.settings.lora, &manifest.settings.train);
    let size = manifest.resolution();
    let now = SystemTime::now();
    let seconds =
        |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64().to_string();
    let epoch = (u64::from(step) * u64::from(train.batch.get())).div_ceil(manifest.epoch_slots());
    let entries = [
        ("ss_output_name", manifest.name.to_string()),
        ("ss_base_model_version", "sd_v1".into()),
        ("ss_v2", "False".into()),
        ("ss_sd_model_name", manifest.model.name.clone()),
        ("ss_clip_skip", "None".into()),
        ("ss_network_module", "networks.lora".into()),
        ("ss_network_dim", lora.rank.get().to_string()),
        ("ss_network_alpha", format!("{:?}", lora.alpha())),
        ("ss_learning_rate", train.learning_rate.to_string()),
        ("ss_unet_lr", train.learning_rate.to_string()),
        ("ss_text_encoder_lr", train.text_rate().map_or("None".into(), ToString::to_string)),
        ("ss_optimizer", format!("{:?}(weight_decay={})", train.optimizer, train.weight_decay.get())),
        ("ss_lr_scheduler", format!("{:?}", train.schedule).to_lowercase()),
        ("ss_max_grad_norm", format!("{:?}", train.max_grad_norm.get())),
        ("ss_prior_loss_weight", format!("{:?}", manifest.prior_weight.get())),
        ("ss_steps", step.to_string()),
        ("ss_max_train_steps", manifest.steps().to_string()),
        ("ss_epoch", epoch.to_string()),
        ("ss_seed", train.seed.to_string()),
        ("ss_total_batch_size", train.batch.get().to_string()),
        ("ss_resolution", format!("({}, {})", size.width, size.height)),
        ("ss_num_train_images", manifest.epoch_slots().to_string()),
        ("ss_num_reg_images", manifest.class_pictures.len().to_string()),
        ("ss_dataset_dirs", dataset_folders(&manifest.pictures)),
        ("ss_reg_dataset_dirs", dataset_folders(&manifest.class_pictures)),
        ("ss_tag_frequency", tag_frequency(&manifest.pictures)),
        ("ss_bucket_info", "null".into()),
        ("ss_training_started_at", seconds(started)),
        ("ss_training_finished_at", seconds(now)),
        ("ss_training_comment", concat!("Trained with coord ", env!("CARGO_PKG_VERSION")).into()),
        ("modelspec.sai_model_spec", "1.0.1".into()),
        ("modelspec.architecture", "stable-diffusion-v1/lora".into()),
        ("modelspec.implementation", "diffusers".into()),
        ("modelspec.title", manifest.name.to_string()),
        ("modelspec.resolution", size.to_string()),
        ("modelspec.prediction_type", "epsilon".into()),
        ("modelspec.date", humantime::format_rfc3339_seconds(now).to_string()),
    ];
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

fn by_folder(pictures: &[Picture]) -> BTreeMap<&str, Vec<&Picture>> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for picture in pictures {
        folders.entry(picture.name.split('/').next().unwrap_or_default()).or_default().push(picture);
    }
    folders
}

fn dataset_folders(pictures: &[Picture]) -> String {
    let summary = |(folder, pictures): (_, Vec<&Picture>)| {
        (folder, json!({"n_repeats": pictures[0].repeats, "img_count": pictures.len()}))
    };
    json!(by_folder(pictures).into_iter().map(summary).collect::<BTreeMap<_, _>>()).to_string()
}

fn tag_frequency(pictures: &[Picture]) -> String {
    let count = |(folder, pictures): (_, Vec<&Picture>)| {
        let mut counts = BTreeMap::<_, u32>::new();
        let tags = pictures.iter().flat_map(|picture| picture.caption.split(',')).map(str::trim);
        tags.filter(|tag| !tag.is_empty())
            .for_each(|tag| *counts.entry(tag.to_lowercase()).or_default() += 1);
        (folder, counts)
    };
    json!(by_folder(pictures).into_iter().map(count).collect::<BTreeMap<_, _>>()).to_string()
}
