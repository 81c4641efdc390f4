//! Exports a fully fine-tuned model, including its frozen components, as a single file or a diffusers folder.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coord_job::FOLDER_INDEX;
use coord_model::config::Prediction;
use coord_model::families::CONFIGS_METADATA_KEY;
use coord_model::families::sd::single_file::KeyMap;
use coord_model::families::sd::{Architecture, ClipTokenizer, Version};
use coord_model::files::{SCHEDULER, is_config_file};
use coord_model::layer::Layer;
use coord_model::{Component, Model, ModelSpec};
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use super::architecture;
use crate::parameters::Parameters;
use crate::tensor_file::{Content, Entry, FileMetadata};
use crate::weight_files::{dims, read_weight};

/// A component's tensors under diffusers' names. An fp32 VAE stays fp32, because SDXL's degrades in 16 bits.
fn entries<'a>(
    model: &'a Model,
    parameters: &'a Parameters,
    component: Component,
    kind: Kind,
) -> Vec<Entry<'a>> {
    let weights = model.weights(component);
    let kind = if component == Component::Vae && weights.element_bytes() == 4 { Kind::Float } else { kind };
    let entry = |(name, shape): (String, Vec<u32>)| {
        let path = name.clone();
        let make = move || {
            parameters
                .leaf(component, path.clone())
                .map_or_else(|| read_weight(weights, &path), |(_, leaf)| Ok(leaf.detach()))
        };
        Entry { name, shape: dims(&shape), kind, make: Box::new(make) }
    };
    model.spec.layers(component).iter().flat_map(Layer::tensors).map(entry).collect()
}

fn text_files(model: &Model) -> Result<BTreeMap<String, String>> {
    model
        .files
        .0
        .keys()
        .filter(|name| is_config_file(name))
        .map(|name| Ok((name.clone(), model.files.text(name)?)))
        .collect()
}

pub(super) fn single_file<'a>(
    model: &'a Model,
    parameters: &'a Parameters,
    kind: Kind,
    mut labels: FileMetadata,
) -> Result<Content<'a>> {
    let architecture = architecture(model)?;
    let mut all = marker_tensors(architecture, kind);
    for component in architecture.components() {
        let mut items = entries(model, parameters, component, kind);
        if architecture.version == Version::Sd2 && component.is_text_encoder() {
            // Other tools expect one more layer than SD 2 uses, and never run it, so the last layer is duplicated.
            let layers = architecture.texts[0].num_hidden_layers;
            let duplicate = |entry: Entry<'a>| {
                let rest = entry.name.strip_prefix(&format!("encoder.layers.{}.", layers - 1))?;
                Some(Entry { name: format!("encoder.layers.{layers}.{rest}"), ..entry })
            };
            items.extend(entries(model, parameters, component, kind).into_iter().filter_map(duplicate));
        }
        all.extend(to_original_keys(items, &KeyMap::new(architecture, component), component));
    }
    let mut files = text_files(model)?;
    files.retain(|name, _| {
        !name.starts_with("tokenizer/") || architecture.texts[0].vocab_size != ClipTokenizer::CLIP_TOKENS
    });
    labels.insert(CONFIGS_METADATA_KEY.into(), serde_json::to_string(&files)?);
    Ok(Content::tensors(all, labels))
}

fn to_original_keys<'a>(entries: Vec<Entry<'a>>, key_map: &KeyMap, component: Component) -> Vec<Entry<'a>> {
    let mut stacks = BTreeMap::<_, Vec<_>>::new();
    for entry in entries {
        let key = key_map.original_key(&entry.name);
        stacks.entry((key.name, key.transposed)).or_default().push((key.qkv_index, entry));
    }
    let entry = |((name, transposed), mut parts): (_, Vec<(Option<u32>, Entry<'a>)>)| {
        parts.sort_by_key(|(qkv_index, _)| *qkv_index);
        let (mut shape, kind) = (parts[0].1.shape.clone(), parts[0].1.kind);
        shape[0] *= parts.len() as i64;
        if transposed {
            shape.reverse();
        } else if component == Component::Vae && shape.len() == 2 {
            shape.extend([1, 1]);
        }
        let make = move || match &parts.iter().map(|(_, part)| (part.make)()).collect::<Result<Vec<_>>>()?[..]
        {
            [only] => Ok(if transposed { only.tr() } else { only.shallow_clone() }),
            qkv => Ok(Tensor::cat(qkv, 0)),
        };
        Entry { name, shape, kind, make: Box::new(make) }
    };
    stacks.into_iter().map(entry).collect()
}

/// Placeholder and flag tensors that other tools look for. Only their presence matters.
fn marker_tensors(architecture: &Architecture, kind: Kind) -> Vec<Entry<'static>> {
    let options = (kind, tch::Device::Cpu);
    let (noise, width) = (&architecture.noise, architecture.texts[0].hidden_size.into());
    let mut marker_tensors = match architecture.version {
        Version::Sd1 => Vec::new(),
        Version::Sd2 => vec![
            ("cond_stage_model.model.logit_scale", Tensor::ones([], options)),
            ("cond_stage_model.model.text_projection", Tensor::eye(width, options)),
        ],
        Version::Sdxl => vec![("conditioner.embedders.1.model.logit_scale", Tensor::ones([], options))],
    };
    let flags = [("v_pred", noise.prediction_type == Prediction::V), ("ztsnr", noise.rescale_betas_zero_snr)];
    marker_tensors.extend(
        flags
            .into_iter()
            .filter(|(_, enabled)| *enabled)
            .map(|(name, _)| (name, Tensor::zeros([0], options))),
    );
    marker_tensors.iter().map(|(name, tensor)| Entry::of(*name, tensor)).collect()
}

pub(super) fn folder<'a>(
    model: &'a Model,
    parameters: &'a Parameters,
    kind: Kind,
) -> Result<Vec<(String, Content<'a>)>> {
    let (architecture, mut texts) = (architecture(model)?, text_files(model)?);
    let scheduler: Value = serde_json::from_str(
        texts.get(SCHEDULER).context("the model has no scheduler")?.trim_start_matches('\u{feff}'),
    )?;
    let (version, is_xl) = (architecture.version, architecture.version == Version::Sdxl);
    let task = if architecture.is_inpainting() { "Inpaint" } else { "" };
    let mut index = json!({
        "_class_name": format!("StableDiffusion{}{task}Pipeline", if is_xl { "XL" } else { "" }),
        // diffusers reads the version to tell legacy inpainting pipelines from later ones.
        "_diffusers_version": "0.43.0",
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", scheduler["_class_name"].as_str().unwrap_or("DDIMScheduler")],
        "feature_extractor": [null, null],
    });
    if !is_xl {
        (index["safety_checker"], index["requires_safety_checker"]) = (json!([null, null]), false.into());
    }
    let vocabulary: Vec<_> = texts
        .iter()
        .filter_map(|(name, text)| Some((name.strip_prefix("tokenizer/")?.to_owned(), text.clone())))
        .collect();
    for (&component, suffix) in version.text_encoders().iter().zip(["", "_2"]) {
        let is_second = component == Component::TextEncoder2;
        index[format!("text_encoder{suffix}")] =
            json!(["transformers", if is_second { "CLIPTextModelWithProjection" } else { "CLIPTextModel" }]);
        index[format!("tokenizer{suffix}")] = json!(["transformers", "CLIPTokenizer"]);
        let config = json!({
            "tokenizer_class": "CLIPTokenizer",
            "model_max_length": architecture.text(component).max_position_embeddings,
            "pad_token": if is_second || version == Version::Sd2 { "!" } else { "<|endoftext|>" },
        });
        let items =
            vocabulary.iter().cloned().chain([("tokenizer_config.json".into(), format!("{config:#}\n"))]);
        texts.extend(items.map(|(name, text)| (format!("tokenizer{suffix}/{name}"), text)));
    }
    let weights = architecture.components().into_iter().map(|component| {
        let mut items = entries(model, parameters, component, kind);
        // Without the prefix, older versions of transformers use random weights and only print a warning.
        let prefixed = items
            .iter_mut()
            .filter(|entry| component.is_text_encoder() && entry.name != "text_projection.weight");
        prefixed.for_each(|entry| entry.name.insert_str(0, "text_model."));
        (component.weights().to_owned(), Content::tensors(items, [("format".into(), "pt".into())].into()))
    });
    let texts = texts.into_iter().chain([(FOLDER_INDEX.into(), format!("{index:#}\n"))]);
    Ok(weights.chain(texts.map(|(name, text)| (name, Content::Bytes(text.into())))).collect())
}
