//! The transformers' configs and layers.

mod anima;
mod joint;
mod krea2;
mod z_image;

use std::ops::RangeInclusive;

pub use anima::AnimaConfig;
pub use joint::JointConfig;
pub use krea2::Krea2Config;
use serde::Deserialize;
use serde_json::Value;
pub use z_image::ZImageConfig;

use super::Kind;
use super::names::NamedLayer;
use super::shapes::Shapes;
use crate::config::read;
use crate::stored::{Index, TensorError};
use crate::{Component, ModelError, ModelFiles};

/// The size of the sinusoidal embedding of a timestep, in every family but Anima.
pub const TIME_FEATURES: u32 = 256;
const DEPTHS: RangeInclusive<u32> = 0..=256;

#[derive(Clone, Debug, PartialEq)]
pub enum TransformerConfig {
    ZImage(ZImageConfig),
    /// FLUX.1, FLUX.2 klein and Qwen-Image.
    Joint(JointConfig),
    Krea2(Krea2Config),
    Anima(AnimaConfig),
}

/// The tokens that a block works on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stream {
    Image,
    Text,
    Both,
    /// Each of this many hidden states of each text token.
    TextStates(u32),
}

/// A run of equal blocks, as the estimate of memory and time sees them.
#[derive(Clone, Debug)]
pub(super) struct BlockShape {
    /// The path of the list of blocks.
    pub path: &'static str,
    pub count: u32,
    pub stream: Stream,
    pub width: u32,
    pub heads: u32,
    pub mlp_width: u32,
    pub is_gated: bool,
    /// How many tensors of `width` a block saves for each token in the backward pass, with its adapters' inputs.
    pub saved_widths: u32,
    pub has_cross_attention: bool,
}

pub(super) trait Transformer {
    fn layers(&self) -> Vec<NamedLayer>;

    fn blocks(&self) -> Vec<BlockShape>;

    /// The tokens that one of a block's linear layers is applied to, or `None` if it runs once for each image.
    fn stream_of(&self, layer: &str, block: &BlockShape) -> Option<Stream>;

    /// The number of values for each token of the text embeddings.
    fn text_width(&self) -> u32;

    fn latent_channels(&self) -> u32;
}

impl TransformerConfig {
    pub(super) fn read(files: &ModelFiles, kind: Kind) -> Result<Self, ModelError> {
        let file = Component::Transformer.config();
        Ok(match kind {
            Kind::ZImage => Self::ZImage(read(files, file)?),
            Kind::Klein | Kind::Flux1 | Kind::QwenImage => Self::Joint(JointConfig::read(files, file, kind)?),
            Kind::Krea2 => Self::Krea2(read(files, file)?),
            Kind::Anima => Self::Anima(read(files, file)?),
        })
    }

    pub(super) fn shape(&self) -> &dyn Transformer {
        match self {
            Self::ZImage(config) => config,
            Self::Joint(config) => config,
            Self::Krea2(config) => config,
            Self::Anima(config) => config,
        }
    }
}

/// The family that a diffusers folder's transformer belongs to.
pub(crate) fn kind_in(files: &ModelFiles) -> Result<Kind, ModelError> {
    #[derive(Deserialize)]
    struct Class {
        #[serde(default, rename = "_class_name")]
        name: String,
    }
    let Class { name } = files.json(Component::Transformer.config())?;
    let kind = Kind::ALL.into_iter().find(|kind| kind.class() == name);
    kind.ok_or_else(|| ModelError::Unsupported(format!("its transformer is a {}", name.escape_debug())))
}

/// A tensor that only this family has, under its native name and under diffusers'.
fn anchors(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::ZImage => &["cap_pad_token"],
        Kind::Klein => {
            &["double_stream_modulation_img.lin.weight", "double_stream_modulation_img.linear.weight"]
        }
        Kind::Flux1 => &["vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight"],
        Kind::QwenImage => &["transformer_blocks.0.img_mod.1.weight"],
        Kind::Krea2 => &["txtfusion.projector.weight", "text_fusion.projector.weight"],
        Kind::Anima => &["t_embedding_norm.weight"],
    }
}

/// The family of a single file, and its transformer's tensors.
pub(crate) fn recognise(index: &Index) -> Option<(Kind, Shapes<'_>)> {
    let found = Kind::ALL.into_iter().find_map(|kind| Some((kind, Shapes::beside(&[index], anchors(kind))?)));
    // SD 3 and Cosmos have tensors of those names too.
    found.filter(|(kind, shapes)| match kind {
        Kind::Flux1 => shapes.has(&["single_blocks", "single_transformer_blocks"]),
        Kind::Anima => shapes.has(&["llm_adapter"]),
        _ => true,
    })
}

pub(crate) fn infer(kind: Kind, shapes: &Shapes) -> Result<Value, TensorError> {
    let mut config = match kind {
        Kind::ZImage => z_image::infer(shapes)?,
        Kind::Klein | Kind::Flux1 | Kind::QwenImage => joint::infer(kind, shapes)?,
        Kind::Krea2 => krea2::infer(shapes)?,
        Kind::Anima => anima::infer(shapes)?,
    };
    config["_class_name"] = kind.class().into();
    Ok(config)
}

/// Whether rotary embeddings with these axes cover a head in pairs.
fn covers_head(axes: &[u32], count: usize, head_dim: u32) -> bool {
    axes.len() == count
        && axes.iter().all(|axis| axis % 2 == 0)
        && axes.iter().map(|&axis| u64::from(axis)).sum::<u64>() == u64::from(head_dim)
}
