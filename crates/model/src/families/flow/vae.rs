//! The three VAEs. Each is the list of blocks of Stable Diffusion's, with other sizes, norms and names.

use serde::Deserialize;
use serde_json::{Value, json};

use super::Kind;
use super::names::Layout::{Diffusers, Native};
use super::names::NamedLayer;
use super::shapes::Shapes;
use crate::config::{Config, divides, read};
use crate::families::sd::blocks::{Block, BlockKind};
use crate::families::sd::config::VaeConfig;
use crate::families::sd::single_file::vae_path;
use crate::layer::{Layer, join};
use crate::stored::{Index, TensorError};
use crate::{Component, ModelError, ModelFiles};

const QWEN_MEAN: [f64; 16] = [
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632,
    -0.1922, -0.9497, 0.2503, -0.2921,
];
const QWEN_STD_DEV: [f64; 16] = [
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579, 1.6382,
    1.1253, 2.8251, 1.916,
];

#[derive(Clone, Debug, PartialEq)]
pub struct FlowVae {
    /// Its scaling factor is 1. The latents are standardised afterwards.
    pub sizes: VaeConfig,
    pub class: VaeClass,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VaeClass {
    /// `AutoencoderKL`, without its 1x1 convolutions.
    Flux1 { shift: f64, scale: f64 },
    /// `AutoencoderKLFlux2`. It standardises 2x2 patches with the weights `bn.running_mean` and `bn.running_var`.
    Flux2 { eps: f64 },
    /// `AutoencoderKLQwenImage`: Wan's causal video VAE (Wan et al., 2025), given one frame. It has RMS norms.
    Qwen { mean: Vec<f64>, std_dev: Vec<f64> },
}

/// The keys of all three classes.
#[derive(Deserialize)]
#[serde(default)]
struct Keys {
    #[serde(rename = "_class_name")]
    class: String,
    block_out_channels: Option<Vec<u32>>,
    base_dim: u32,
    dim_mult: Vec<u32>,
    #[serde(alias = "num_res_blocks")]
    layers_per_block: u32,
    #[serde(alias = "z_dim")]
    latent_channels: u32,
    norm_num_groups: u32,
    scaling_factor: f64,
    shift_factor: f64,
    use_quant_conv: bool,
    batch_norm_eps: f64,
    latents_mean: Vec<f64>,
    latents_std: Vec<f64>,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            class: String::new(),
            block_out_channels: None,
            base_dim: 96,
            dim_mult: vec![1, 2, 4, 4],
            layers_per_block: 2,
            latent_channels: 16,
            norm_num_groups: 32,
            scaling_factor: 0.3611,
            shift_factor: 0.1159,
            use_quant_conv: true,
            batch_norm_eps: 1e-4,
            latents_mean: QWEN_MEAN.into(),
            latents_std: QWEN_STD_DEV.into(),
        }
    }
}

impl Keys {
    fn sizes(&self) -> VaeConfig {
        let multiples =
            || self.dim_mult.iter().map(|multiple| multiple.saturating_mul(self.base_dim)).collect();
        VaeConfig {
            block_out_channels: self.block_out_channels.clone().unwrap_or_else(multiples),
            layers_per_block: self.layers_per_block,
            latent_channels: self.latent_channels,
            // RMS norms need no groups, but an upsampler halves the width.
            norm_num_groups: if self.block_out_channels.is_some() { self.norm_num_groups } else { 2 },
            scaling_factor: 1.0,
        }
    }
}

impl Config for Keys {
    const FIXED: &[(&str, &str)] = &[
        ("act_fn", r#""silu""#),
        ("attn_scales", "[]"),
        ("decoder_block_out_channels", "null"),
        ("in_channels", "3"),
        ("input_channels", "3"),
        ("mid_block_add_attention", "true"),
        ("out_channels", "3"),
    ];

    fn is_valid(&self) -> bool {
        let sizes = self.sizes();
        sizes.is_valid()
            && sizes.block_out_channels.len() == 4
            && divides(1, self.base_dim)
            && self.scaling_factor > 0.0
    }
}

impl FlowVae {
    /// `None` if the VAE is not of the family's class.
    pub(super) fn read(files: &ModelFiles, kind: Kind) -> Result<Option<Self>, ModelError> {
        let keys: Keys = read(files, Component::Vae.config())?;
        let sizes = keys.sizes();
        let has_statistics = [&keys.latents_mean, &keys.latents_std]
            .iter()
            .all(|list| list.len() == sizes.latent_channels as usize);
        let class = match (kind, keys.class.as_str()) {
            (Kind::ZImage | Kind::Flux1, "AutoencoderKL") if !keys.use_quant_conv => {
                VaeClass::Flux1 { shift: keys.shift_factor, scale: keys.scaling_factor }
            }
            (Kind::Klein, "AutoencoderKLFlux2") if keys.use_quant_conv => {
                VaeClass::Flux2 { eps: keys.batch_norm_eps }
            }
            (Kind::QwenImage | Kind::Krea2 | Kind::Anima, "AutoencoderKLQwenImage") if has_statistics => {
                VaeClass::Qwen { mean: keys.latents_mean, std_dev: keys.latents_std }
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { sizes, class }))
    }

    fn adapt(&self, mut blocks: Vec<Block>) -> Vec<Block> {
        match self.class {
            VaeClass::Flux1 { .. } => blocks.retain(|block| !block.path.ends_with("quant_conv")),
            VaeClass::Flux2 { .. } => {}
            VaeClass::Qwen { .. } => {
                for next in 1..blocks.len() {
                    if blocks[next - 1].kind == BlockKind::Upsample {
                        blocks[next - 1].outputs /= 2;
                        blocks[next].inputs /= 2;
                    }
                }
            }
        }
        blocks
    }

    pub fn encoder(&self) -> Vec<Block> {
        self.adapt(self.sizes.encoder())
    }

    pub fn decoder(&self) -> Vec<Block> {
        self.adapt(self.sizes.decoder())
    }

    pub(super) fn layers(&self) -> Vec<NamedLayer> {
        let blocks = [self.encoder(), self.decoder()].concat();
        if let VaeClass::Qwen { .. } = self.class {
            return blocks.iter().flat_map(|block| self.qwen_layers(block)).collect();
        }
        let name = |layer: Layer| {
            let native = match layer.path.as_str() {
                "quant_conv" => "encoder.quant_conv".into(),
                "post_quant_conv" => "decoder.post_quant_conv".into(),
                path => vae_path(path, self.sizes.block_out_channels.len()),
            };
            NamedLayer::from(layer).renamed(Native, &native)
        };
        let mut layers = Vec::from_iter(blocks.iter().flat_map(Block::layers).map(name));
        if let VaeClass::Flux2 { .. } = self.class {
            layers.extend(["bn.running_mean", "bn.running_var"].map(|path| {
                let layer = NamedLayer::from(Layer::scale(path, 4 * self.sizes.latent_channels));
                layer.in_tensor(Diffusers, path).in_tensor(Native, path)
            }));
        }
        layers
    }

    /// A block's paths in diffusers and in Wan's code, which number a level's blocks in one list with the others.
    fn qwen_paths(&self, path: &str) -> [String; 2] {
        let number = |text: &str| text.parse::<u32>().unwrap_or(0);
        let position = |level, list: &str, index, resnets: u32| {
            number(level) * (resnets + 1) + if list == "resnets" { number(index) } else { resnets }
        };
        match Vec::from_iter(path.split('.'))[..] {
            ["encoder", "down_blocks", level, list, index] => {
                let position = position(level, list, index, self.sizes.layers_per_block);
                ["down_blocks", "downsamples"].map(|list| format!("encoder.{list}.{position}"))
            }
            ["decoder", "up_blocks", level, list, index] => {
                let position = position(level, list, index, self.sizes.layers_per_block + 1);
                [path.into(), format!("decoder.upsamples.{position}")]
            }
            [half, "mid_block", list, index] => [
                path.into(),
                format!("{half}.middle.{}", if list == "resnets" { 2 * number(index) } else { 1 }),
            ],
            [half, "conv_in"] => [path.into(), format!("{half}.conv1")],
            ["quant_conv"] => [path.into(), "conv1".into()],
            ["post_quant_conv"] => [path.into(), "conv2".into()],
            _ => [path.into(), path.into()],
        }
    }

    fn qwen_layers(&self, block: &Block) -> Vec<NamedLayer> {
        let [diffusers, native] = self.qwen_paths(&block.path);
        let name = |layer: Layer| {
            let (own, is_norm) = (layer.path.clone(), layer.shape.len() == 1);
            let named = NamedLayer::from(Layer { bias: !is_norm, ..layer });
            let names = match own.as_str() {
                "norm1" => ["norm1", "residual.0"],
                "conv1" => ["conv1", "residual.2"],
                "norm2" => ["norm2", "residual.3"],
                "conv2" => ["conv2", "residual.6"],
                "conv_shortcut" => ["conv_shortcut", "shortcut"],
                "conv" => ["resample.1"; 2],
                "group_norm" => ["norm"; 2],
                "to_out.0" => ["proj"; 2],
                "conv_norm_out" => ["norm_out", "head.0"],
                "conv_out" => ["conv_out", "head.2"],
                other => [other; 2],
            };
            let third = ["to_q", "to_k", "to_v"].iter().position(|name| *name == own);
            let named =
                [Diffusers, Native].into_iter().zip(names).fold(named, |named, (layout, name)| match third {
                    Some(which) => named.in_third(layout, "to_qkv", which as u32),
                    None => named.in_tensor(layout, &join(name, if is_norm { "gamma" } else { "weight" })),
                });
            named.within([&block.path, &diffusers, &native])
        };
        Block { path: String::new(), ..block.clone() }.layers().into_iter().map(name).collect()
    }
}

/// The config of the VAE that the files hold, if they hold one.
pub(crate) fn infer(files: &[&Index]) -> Option<Result<Value, TensorError>> {
    let qwen = Shapes::beside(files, &["encoder.head.0.gamma", "encoder.norm_out.gamma"]);
    qwen.map(|shapes| infer_qwen(&shapes))
        .or_else(|| Some(infer_kl(&Shapes::beside(files, &["encoder.conv_in.weight"])?)))
}

fn infer_kl(shapes: &Shapes) -> Result<Value, TensorError> {
    let width = |level| {
        shapes.dim(
            &[
                &format!("encoder.down.{level}.block.0.conv2"),
                &format!("encoder.down_blocks.{level}.resnets.0.conv2"),
            ],
            0,
        )
    };
    let widths: Vec<_> =
        (0..shapes.count(&["encoder.down", "encoder.down_blocks"])).map(width).collect::<Result<_, _>>()?;
    Ok(json!({
        "_class_name": if shapes.has(&["bn"]) { "AutoencoderKLFlux2" } else { "AutoencoderKL" },
        "block_out_channels": widths,
        "layers_per_block": shapes.count(&["encoder.down.0.block", "encoder.down_blocks.0.resnets"]),
        "latent_channels": shapes.dim(&["decoder.conv_in"], 1)?,
        "use_quant_conv": shapes.has(&["quant_conv", "encoder.quant_conv"]),
    }))
}

fn infer_qwen(shapes: &Shapes) -> Result<Value, TensorError> {
    // Four levels of ResNet blocks, with three downsamplers between them.
    let stride = (shapes.count(&["encoder.downsamples", "encoder.down_blocks"]) + 1) / 4;
    let base = shapes.dim(&["encoder.conv1", "encoder.conv_in"], 0)?;
    let multiple = |level: u32| {
        let position = level * stride;
        let names = [
            format!("encoder.downsamples.{position}.residual.6"),
            format!("encoder.down_blocks.{position}.conv2"),
        ];
        Ok(shapes.dim(&[&names[0], &names[1]], 0)? / base)
    };
    Ok(json!({
        "_class_name": "AutoencoderKLQwenImage",
        "base_dim": base,
        "dim_mult": (0..4).map(multiple).collect::<Result<Vec<_>, TensorError>>()?,
        "num_res_blocks": stride.saturating_sub(1),
        "z_dim": shapes.dim(&["decoder.conv1", "decoder.conv_in"], 1)?,
    }))
}
