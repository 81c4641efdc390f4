//! Infers a single-file checkpoint's configs from the names and shapes of its weights.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::names::{UNET, VAE, normalize_key, text_prefix};
use crate::families::sd::config::Version;
use crate::families::{CONFIGS_METADATA_KEY, InferredConfigs};
use crate::files::{SCHEDULER, is_config_file};
use crate::stored::Index;
use crate::{Component, ModelError};

/// The attention head dimension of every CLIP and OpenCLIP text encoder, and of the UNets after SD 1.
const HEAD_DIM: u32 = 64;

pub(crate) fn is_stable_diffusion(index: &Index) -> bool {
    index.has_any(&format!("{UNET}.input_blocks."))
}

fn refuse_other_kinds(index: &Index) -> Result<(), ModelError> {
    let adapters = [
        (
            &["lora_down", "lora_A", "lora.down", "lora_linear_layer", "_lora.down", "hada_w1", "lokr_w1"][..],
            "a LoRA",
        ),
        (&["emb_params", "string_to_param", "clip_g"], "an embedding"),
        (&[".0.linear.0.weight"], "a hypernetwork"),
    ];
    let others = [
        ("distilled_guidance_layer.", "Chroma"),
        ("joint_blocks.", "SD 3"),
        ("input_hint_block", "a ControlNet"),
        ("depth_model.", "a depth model"),
        ("embedder.model.visual", "an unCLIP model"),
        ("edm_", "an EDM model, such as Playground 2.5"),
    ];
    // Merged checkpoints often keep a ControlNet's weights, which nothing reads.
    let is_whole = is_stable_diffusion(index);
    let is_leftover = |name: &str| is_whole && name.starts_with("control_model.");
    let has_own = |marker: &str| index.tensors.keys().any(|name| name.contains(marker) && !is_leftover(name));
    if let Some((_, kind)) = others.iter().find(|(marker, _)| has_own(marker)) {
        return Err(ModelError::Unsupported(format!("it is {kind}")));
    }
    match adapters
        .iter()
        .find(|(markers, _)| !index.has_any(UNET) && markers.iter().any(|marker| index.has_any(marker)))
    {
        Some((_, kind)) => Err(ModelError::AdapterAsBase(kind)),
        None => Ok(()),
    }
}

struct Shapes<'a>(BTreeMap<String, &'a [u32]>);

impl Shapes<'_> {
    fn has(&self, prefix: &str) -> bool {
        let prefix = normalize_key(&format!("{prefix}."));
        self.0.range(prefix.clone()..).next().is_some_and(|(name, _)| name.starts_with(&prefix))
    }

    fn count(&self, prefix: &str) -> u32 {
        (0..1000).take_while(|number| self.has(&format!("{prefix}.{number}"))).count() as u32
    }

    fn dim(&self, name: &str, dimension: usize) -> Result<u32, ModelError> {
        let dim = self.0.get(&normalize_key(name)).and_then(|shape| shape.get(dimension).copied());
        dim.ok_or_else(|| {
            ModelError::Unsupported(format!(
                "it is not a whole model of a family that coord knows, and may be a text encoder or a VAE (Stable \
                 Diffusion would have the tensor {name})"
            ))
        })
    }
}

pub(crate) fn configs(
    index: &Index,
    path: &Path,
    has_separate_vae: bool,
) -> Result<InferredConfigs, ModelError> {
    refuse_other_kinds(index)?;
    if let Some(mut embedded) = index
        .metadata
        .get(CONFIGS_METADATA_KEY)
        .and_then(|json| serde_json::from_str::<BTreeMap<String, String>>(json).ok())
    {
        embedded.retain(|name, _| is_config_file(name));
        return Ok(InferredConfigs { texts: embedded, warning: None });
    }
    let shapes =
        Shapes(index.tensors.iter().map(|(name, tensor)| (normalize_key(name), &tensor.shape[..])).collect());
    shapes.dim(&format!("{UNET}.input_blocks.0.0.weight"), 0)?;
    let version = if shapes.has(text_prefix(Version::Sdxl, Component::TextEncoder2)) {
        Version::Sdxl
    } else if shapes.has(&format!("{UNET}.label_emb")) {
        return Err(ModelError::Unsupported("it is SDXL's refiner, or lacks its text encoders".into()));
    } else if shapes.has(text_prefix(Version::Sd2, Component::TextEncoder)) {
        Version::Sd2
    } else {
        Version::Sd1
    };
    let (predicts_velocity, warning) = predicts_velocity(index, version, path);
    let scheduler = json!({
        "_class_name": "DDIMScheduler", "num_train_timesteps": 1000, "beta_start": 0.00085, "beta_end": 0.012,
        "beta_schedule": "scaled_linear", "clip_sample": false, "set_alpha_to_one": false, "steps_offset": 1,
        "prediction_type": if predicts_velocity { "v_prediction" } else { "epsilon" },
        "rescale_betas_zero_snr": index.tensors.contains_key("ztsnr"),
    });
    let sample_size = match version {
        Version::Sdxl => 128,
        Version::Sd2 if predicts_velocity => 96,
        _ => 64,
    };
    let mut configs = vec![
        (SCHEDULER, scheduler),
        (Component::Unet.config(), unet(&shapes, version, sample_size)?),
        (Component::Vae.config(), vae(&shapes, version, has_separate_vae)?),
    ];
    for &component in version.text_encoders() {
        configs.push((component.config(), text(&shapes, version, component)?));
    }
    let texts = configs.into_iter().map(|(name, config)| (name.into(), format!("{config:#}\n"))).collect();
    Ok(InferredConfigs { texts, warning })
}

fn predicts_velocity(index: &Index, version: Version, path: &Path) -> (bool, Option<String>) {
    let declared = index.metadata.get("modelspec.prediction_type").map(|kind| kind.starts_with('v'));
    let yaml_config = std::fs::read_to_string(path.with_extension("yaml")).ok();
    let says_v = |line: &str| {
        line.split('#')
            .next()
            .unwrap_or_default()
            .trim()
            .strip_prefix("parameterization:")
            .is_some_and(|kind| kind.trim_matches([' ', '"', '\'']) == "v")
    };
    let marked = index.tensors.contains_key("v_pred").then_some(true);
    if let Some(known) = marked
        .or(yaml_config.map(|yaml| yaml.lines().any(says_v)))
        .or(declared.filter(|&is_v| is_v || version == Version::Sd2))
    {
        return (known, None);
    }
    if version != Version::Sd2 {
        return (false, None);
    }
    // SD 2 files do not record the prediction type. As in ComfyUI, the standard deviation of one bias tells models
    // derived from the v-prediction release apart from those derived from the epsilon one.
    let bias = index.tensors.get(&format!("{UNET}.output_blocks.11.1.transformer_blocks.0.norm1.bias"));
    let values = bias.and_then(|bias| bias.values()).unwrap_or_default();
    let mean = |power| values.iter().map(|value| value.powi(power)).sum::<f32>() / values.len() as f32;
    let is_inpainting = index
        .tensors
        .get(&format!("{UNET}.input_blocks.0.0.weight"))
        .is_some_and(|first| first.shape.get(1) == Some(&9));
    let is_v = !is_inpainting && (mean(2) - mean(1).powi(2)).sqrt() > 0.09;
    let (inferred, other) = if is_v { ("v", "epsilon") } else { ("epsilon", "v") };
    (
        is_v,
        Some(format!(
            "this SD 2 file seems to predict {inferred}; if its samples are noise, \
             set prediction = \"{other}\" under [model]"
        )),
    )
}

fn unet(shapes: &Shapes, version: Version, sample_size: u32) -> Result<Value, ModelError> {
    let group = |number: u32| format!("{UNET}.input_blocks.{number}");
    let groups = shapes.count(&format!("{UNET}.input_blocks"));
    let stride = (1..groups).find(|&number| shapes.has(&format!("{}.0.op", group(number)))).unwrap_or(groups);
    let middle = format!("{UNET}.middle_block.1");
    let (mut widths, mut depths) = (Vec::new(), Vec::new());
    for first in (1..groups).step_by(stride as usize).map(group) {
        widths.push(shapes.dim(&format!("{first}.0.out_layers.3.weight"), 0)?);
        depths.push(shapes.count(&format!("{first}.1.transformer_blocks")));
    }
    let kinds = |plain: &str| {
        Vec::from_iter(
            depths.iter().map(|&depth| format!("{}{plain}", if depth > 0 { "CrossAttn" } else { "" })),
        )
    };
    let heads = |&width: &u32| if version == Version::Sd1 { 8 } else { (width / HEAD_DIM).max(1) };
    let mut config = json!({
        "_class_name": "UNet2DConditionModel", "sample_size": sample_size, "norm_num_groups": 32, "norm_eps": 1e-5,
        "in_channels": shapes.dim(&format!("{}.0.weight", group(0)), 1)?,
        "out_channels": shapes.dim(&format!("{UNET}.out.2.weight"), 0)?,
        "cross_attention_dim": shapes.dim(&format!("{middle}.transformer_blocks.0.attn2.to_k.weight"), 1)?,
        "layers_per_block": stride - 1, "block_out_channels": widths, "use_linear_projection": version != Version::Sd1,
        "down_block_types": kinds("DownBlock2D"),
        "up_block_types": Vec::from_iter(kinds("UpBlock2D").into_iter().rev()),
        "attention_head_dim": Vec::from_iter(widths.iter().map(heads)),
        "transformer_layers_per_block": Vec::from_iter(depths.iter().map(|&depth| depth.max(1))),
    });
    if version == Version::Sdxl {
        let inputs = shapes.dim(&format!("{UNET}.label_emb.0.0.weight"), 1)?;
        let pooled =
            shapes.dim(&format!("{}.ln_final.weight", text_prefix(version, Component::TextEncoder2)), 0)?;
        config["addition_embed_type"] = "text_time".into();
        config["projection_class_embeddings_input_dim"] = inputs.into();
        config["addition_time_embed_dim"] = (inputs.saturating_sub(pooled) / 6).into();
    }
    Ok(config)
}

fn vae(shapes: &Shapes, version: Version, has_separate_vae: bool) -> Result<Value, ModelError> {
    let down = format!("{VAE}.encoder.down");
    let width = |level| shapes.dim(&format!("{down}.{level}.block.0.conv2.weight"), 0);
    let (widths, layers) = match shapes.count(&down) {
        0 if has_separate_vae => (vec![128, 256, 512, 512], 2),
        0 => return Err(ModelError::NoVae),
        levels => {
            ((0..levels).map(width).collect::<Result<_, _>>()?, shapes.count(&format!("{down}.0.block")))
        }
    };
    Ok(json!({
        "_class_name": "AutoencoderKL", "latent_channels": 4, "norm_num_groups": 32, "layers_per_block": layers,
        "down_block_types": vec!["DownEncoderBlock2D"; widths.len()],
        "up_block_types": vec!["UpDecoderBlock2D"; widths.len()],
        "block_out_channels": widths, "scaling_factor": if version == Version::Sdxl { 0.13025 } else { 0.18215 },
        "sample_size": if version == Version::Sdxl { 1024 } else { 512 },
    }))
}

fn text(shapes: &Shapes, version: Version, component: Component) -> Result<Value, ModelError> {
    let prefix = text_prefix(version, component);
    let (layers, tokens, fc1, activation) = match prefix.ends_with(".model") {
        true => ("transformer.resblocks", "token_embedding", "c_fc", "gelu"),
        false => ("encoder.layers", "embeddings.token_embedding", "fc1", "quick_gelu"),
    };
    let [vocabulary, width] =
        [0, 1].map(|dimension| shapes.dim(&format!("{prefix}.{tokens}.weight"), dimension));
    let (width, depth) = (width?, shapes.count(&format!("{prefix}.{layers}")));
    Ok(json!({
        "architectures":
            [if component == Component::TextEncoder2 { "CLIPTextModelWithProjection" } else { "CLIPTextModel" }],
        "model_type": "clip_text_model", "vocab_size": vocabulary?, "hidden_size": width, "projection_dim": width,
        "intermediate_size": shapes.dim(&format!("{prefix}.{layers}.0.mlp.{fc1}.weight"), 0)?,
        // SD 2 skips the last of its encoder's 24 layers.
        "num_hidden_layers": if version == Version::Sd2 && depth != 23 { depth.saturating_sub(1) } else { depth },
        "num_attention_heads": (width / HEAD_DIM).max(1), "max_position_embeddings": 77, "hidden_act": activation,
        "layer_norm_eps": 1e-5, "eos_token_id": 2,
    }))
}
