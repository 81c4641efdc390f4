//! Maps diffusers' tensor names to the original names that single-file checkpoints use.

use std::collections::HashMap;

use crate::Component;
use crate::families::sd::blocks::BlockKind;
use crate::families::sd::config::{Architecture, UnetConfig, Version};
use crate::layer::join;

pub(super) const UNET: &str = "model.diffusion_model";
pub(crate) const VAE: &str = "first_stage_model";

/// Where a single-file checkpoint stores one of diffusers' tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct OriginalKey {
    pub name: String,
    /// Which third of the stored tensor to take. OpenCLIP concatenates the query, key and value projections.
    pub qkv_index: Option<u32>,
    pub transposed: bool,
}

pub struct KeyMap {
    prefix: &'static str,
    /// The original path under `prefix`, by the layer's path in diffusers.
    paths: HashMap<String, String>,
    is_open_clip: bool,
}

pub(super) fn text_prefix(version: Version, component: Component) -> &'static str {
    match (version, component) {
        (Version::Sd1, _) => "cond_stage_model.transformer.text_model",
        (Version::Sd2, _) => "cond_stage_model.model",
        (Version::Sdxl, Component::TextEncoder2) => "conditioner.embedders.1.model",
        (Version::Sdxl, _) => "conditioner.embedders.0.transformer.text_model",
    }
}

impl KeyMap {
    pub fn new(architecture: &Architecture, component: Component) -> Self {
        let renamed = |rename: &dyn Fn(&str) -> String| {
            architecture
                .layers(component)
                .into_iter()
                .map(|layer| (layer.path.clone(), rename(&layer.path)))
                .collect()
        };
        let prefix = text_prefix(architecture.version, component);
        let (prefix, paths) = match component {
            Component::Unet => (UNET, unet_paths(&architecture.unet)),
            Component::Vae => {
                (VAE, renamed(&|path| vae_path(path, architecture.vae.block_out_channels.len())))
            }
            _ => (prefix, HashMap::new()),
        };
        Self { prefix, paths, is_open_clip: prefix.ends_with(".model") }
    }

    pub fn original_key(&self, tensor: &str) -> OriginalKey {
        let (layer, part) = tensor.rsplit_once('.').unwrap_or_default();
        let renamed = if self.is_open_clip { open_clip_path(layer) } else { layer.to_owned() };
        let path = self.paths.get(layer).unwrap_or(&renamed).as_str();
        let stacked = ["q_proj", "k_proj", "v_proj"]
            .iter()
            .zip(0..)
            .find_map(|(end, qkv_index)| Some((path.strip_suffix(end)?, qkv_index)));
        let (name, qkv_index) = match stacked.filter(|_| self.is_open_clip) {
            Some((attention, qkv_index)) => (format!("{attention}in_proj_{part}"), Some(qkv_index)),
            None if ["positional_embedding", "text_projection"].contains(&path) => (path.to_owned(), None),
            None => (join(path, part), None),
        };
        OriginalKey { name: join(self.prefix, &name), qkv_index, transposed: path == "text_projection" }
    }
}

fn replace_all(path: &str, pairs: &[(&str, &str)]) -> String {
    pairs.iter().fold(path.to_owned(), |path, (diffusers, original)| path.replace(diffusers, original))
}

/// The original path of each of the UNet's layers.
pub fn unet_paths(config: &UnetConfig) -> HashMap<String, String> {
    const RESNET: [(&str, &str); 6] = [
        ("norm1", "in_layers.0"),
        ("conv1", "in_layers.2"),
        ("time_emb_proj", "emb_layers.1"),
        ("norm2", "out_layers.0"),
        ("conv2", "out_layers.3"),
        ("conv_shortcut", "skip_connection"),
    ];
    const OUTER_LAYERS: [(&str, &str); 6] = [
        ("time_embedding.linear_1", "time_embed.0"),
        ("time_embedding.linear_2", "time_embed.2"),
        ("add_embedding.linear_1", "label_emb.0.0"),
        ("add_embedding.linear_2", "label_emb.0.2"),
        ("conv_norm_out", "out.0"),
        ("conv_out", "out.2"),
    ];
    let mut paths: HashMap<_, _> =
        OUTER_LAYERS.iter().map(|&(diffusers, original)| (diffusers.into(), original.into())).collect();
    // The blocks are numbered in groups, each of which begins with a ResNet block or a downsampler.
    let (mut section, mut group, mut position) = ("input_blocks", 0, 0);
    for block in config.blocks().into_iter().filter(|block| block.kind != BlockKind::Head) {
        let block_section = match block.path.split('.').next() {
            Some("mid_block") => "middle_block",
            Some("up_blocks") => "output_blocks",
            _ => "input_blocks",
        };
        (group, position) = match block.kind {
            BlockKind::Conv { .. } => (0, 0),
            _ if block_section != section => (0, 0),
            BlockKind::Resnet { .. } | BlockKind::Downsample if section != "middle_block" => (group + 1, 0),
            _ => (group, position + 1),
        };
        section = block_section;
        let prefix = if section == "middle_block" {
            format!("{section}.{position}")
        } else {
            format!("{section}.{group}.{position}")
        };
        for layer in block.layers() {
            let suffix = &layer.path[block.path.len()..];
            let suffix = match block.kind {
                BlockKind::Resnet { .. } => replace_all(suffix, &RESNET),
                BlockKind::Downsample => ".op".into(),
                _ => suffix.into(),
            };
            paths.insert(layer.path, format!("{prefix}{suffix}"));
        }
    }
    paths
}

pub(crate) fn vae_path(path: &str, levels: usize) -> String {
    let pairs = [
        ("mid_block.resnets.0", "mid.block_1"),
        ("mid_block.resnets.1", "mid.block_2"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("samplers.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        (".to_", "."),
    ];
    // The original decoder numbers its levels in reverse, from the highest resolution.
    let reverse_level = |path: String, stage| {
        path.replace(&format!("up_blocks.{stage}"), &format!("up.{}", levels - 1 - stage))
    };
    (0..levels).fold(replace_all(path, &pairs), reverse_level)
}

fn open_clip_path(path: &str) -> String {
    let pairs = [
        ("embeddings.position_embedding", "positional_embedding"),
        ("embeddings.token_embedding", "token_embedding"),
        ("final_layer_norm", "ln_final"),
        ("encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    ];
    replace_all(path, &pairs)
}

/// Normalizes the names that different tools and versions have saved a tensor under.
pub(crate) fn normalize_key(name: &str) -> String {
    let renamed = [
        (".query.", ".to_q."),
        (".key.", ".to_k."),
        (".value.", ".to_v."),
        (".proj_attn.", ".to_out.0."),
        ("text_model.", ""),
        ("conditioner.embedders.0.model.", "cond_stage_model.model."),
    ];
    renamed.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
}
