//! The config and layers of FLUX.1, FLUX.2 klein and Qwen-Image. Each begins with blocks in which the text and the
//! image have separate weights and attend jointly (Esser et al., 2024). FLUX goes on with blocks that share them.
//!
//! All three use the names of Black Forest Labs' code here. FLUX's files have one adapter on a fused projection, where
//! diffusers has several layers, so its layers are the fused ones.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{BlockShape, DEPTHS, Stream, TIME_FEATURES, Transformer, covers_head};
use crate::config::{Config, divides, read};
use crate::families::flow::Kind;
use crate::families::flow::names::Layout::{Diffusers, Native};
use crate::families::flow::names::{NamedLayer, repeat};
use crate::families::flow::shapes::{Shapes, scaled_axes};
use crate::layer::{Layer, Role};
use crate::stored::TensorError;
use crate::{ModelError, ModelFiles};

#[derive(Clone, Debug, PartialEq)]
pub struct JointConfig {
    pub kind: Kind,
    /// The values of a 2x2 patch of latents.
    pub patch_values: u32,
    pub heads: u32,
    pub head_dim: u32,
    pub mlp_width: u32,
    pub double_blocks: u32,
    pub single_blocks: u32,
    pub text_width: u32,
    /// FLUX.1 only: the size of CLIP's pooled output.
    pub pooled_width: Option<u32>,
    pub has_guidance_input: bool,
    pub rope_axes: Vec<u32>,
    pub rope_theta: f64,
}

/// The keys of the three classes in diffusers, whose defaults differ.
#[derive(Deserialize)]
struct Keys {
    in_channels: Option<u32>,
    num_layers: u32,
    #[serde(default)]
    num_single_layers: u32,
    attention_head_dim: u32,
    num_attention_heads: u32,
    joint_attention_dim: u32,
    pooled_projection_dim: Option<u32>,
    #[serde(default)]
    guidance_embeds: bool,
    axes_dims_rope: Option<Vec<u32>>,
    mlp_ratio: Option<f64>,
    rope_theta: Option<f64>,
}

impl Config for Keys {
    const FIXED: &[(&str, &str)] = &[
        ("eps", "1e-6"),
        ("timestep_guidance_channels", "256"),
        ("use_additional_t_cond", "false"),
        ("use_layer3d_rope", "false"),
        ("zero_cond_t", "false"),
    ];

    fn is_valid(&self) -> bool {
        divides(1, self.num_attention_heads.saturating_mul(self.attention_head_dim))
            && [self.in_channels, self.pooled_projection_dim]
                .into_iter()
                .flatten()
                .all(|width| divides(1, width))
            && divides(1, self.joint_attention_dim)
            && [self.num_layers, self.num_single_layers].iter().all(|depth| DEPTHS.contains(depth))
            && self.mlp_ratio.is_none_or(|ratio| (1.0..=16.0).contains(&ratio))
    }
}

fn published_axes(kind: Kind) -> Vec<u32> {
    if kind == Kind::Klein { vec![32; 4] } else { vec![16, 56, 56] }
}

/// The names in diffusers of one stream's layers in a double block.
struct StreamNames {
    modulation: &'static str,
    qkv: [&'static str; 3],
    norms: [&'static str; 2],
    proj: &'static str,
    mlp: &'static str,
}

impl JointConfig {
    pub(super) fn read(files: &ModelFiles, file: &str, kind: Kind) -> Result<Self, ModelError> {
        let (keys, is_klein): (Keys, _) = (read(files, file)?, kind == Kind::Klein);
        if keys.guidance_embeds && kind != Kind::Flux1 {
            let other = if is_klein { "FLUX.2 dev, not klein" } else { "a Qwen-Image with a guidance input" };
            return Err(ModelError::Unsupported(format!("it is {other}")));
        }
        let width = keys.num_attention_heads * keys.attention_head_dim;
        let config = Self {
            kind,
            patch_values: keys.in_channels.unwrap_or(if is_klein { 128 } else { 64 }),
            heads: keys.num_attention_heads,
            head_dim: keys.attention_head_dim,
            mlp_width: (f64::from(width) * keys.mlp_ratio.unwrap_or(if is_klein { 3.0 } else { 4.0 })) as u32,
            double_blocks: keys.num_layers,
            single_blocks: if kind == Kind::QwenImage { 0 } else { keys.num_single_layers },
            text_width: keys.joint_attention_dim,
            pooled_width: (kind == Kind::Flux1).then(|| keys.pooled_projection_dim.unwrap_or(768)),
            has_guidance_input: keys.guidance_embeds,
            rope_axes: keys.axes_dims_rope.unwrap_or(published_axes(kind)),
            rope_theta: keys.rope_theta.unwrap_or(if is_klein { 2000.0 } else { 10_000.0 }),
        };
        match covers_head(&config.rope_axes, published_axes(kind).len(), config.head_dim) {
            true => Ok(config),
            false => {
                Err(ModelError::file(file, "its axes_dims_rope do not add up to its attention_head_dim"))
            }
        }
    }

    pub fn width(&self) -> u32 {
        self.heads * self.head_dim
    }

    /// klein's feed-forward layers are SwiGLU, and the others' GELU.
    pub fn is_gated(&self) -> bool {
        self.kind == Kind::Klein
    }

    fn mlp_inputs(&self) -> u32 {
        self.mlp_width * if self.is_gated() { 2 } else { 1 }
    }

    /// Gives a layer its name in diffusers. Qwen-Image's single files have that name too.
    fn named(&self, layer: Layer, diffusers: &str) -> NamedLayer {
        let named = NamedLayer::from(layer).renamed(Diffusers, diffusers);
        if self.kind == Kind::QwenImage { named.renamed(Native, diffusers) } else { named }
    }

    fn linear(&self, path: &str, inputs: u32, outputs: u32, role: Role) -> Layer {
        Layer { bias: self.kind != Kind::Klein, ..Layer::matrix(path, inputs, outputs, role) }
    }

    fn head_norms(&self, prefix: &str, diffusers: [&str; 2]) -> Vec<NamedLayer> {
        let norm = |(name, diffusers)| {
            let path = format!("{prefix}.{name}");
            let named = self.named(Layer::scale(&path, self.head_dim), diffusers);
            if self.kind == Kind::QwenImage {
                named
            } else {
                named.in_tensor(Native, &format!("{path}.scale"))
            }
        };
        ["query_norm", "key_norm"].into_iter().zip(diffusers).map(norm).collect()
    }

    /// kohya adapts FLUX.1's modulation layers, and nobody Qwen-Image's. klein's blocks have none of their own.
    fn modulation(&self, path: &str, values: u32, diffusers: &str) -> Option<NamedLayer> {
        let role = if self.kind == Kind::Flux1 { Role::Projection } else { Role::Auxiliary };
        let layer = self.linear(path, self.width(), values * self.width(), role);
        (self.kind != Kind::Klein).then(|| self.named(layer, diffusers))
    }

    fn stream(&self, stream: &str, names: StreamNames) -> Vec<NamedLayer> {
        let width = self.width();
        let attention = |name: &str, outputs| {
            self.linear(&format!("{stream}_attn.{name}"), width, outputs, Role::Attention)
        };
        let mut layers = match self.kind {
            Kind::QwenImage => {
                let projection = |(own, diffusers)| self.named(attention(own, width), diffusers);
                ["q", "k", "v"].into_iter().zip(names.qkv).map(projection).collect()
            }
            _ => vec![
                NamedLayer::from(attention("qkv", 3 * width))
                    .split(Diffusers, &names.qkv.map(|name| (name, width))),
            ],
        };
        let [first, second] =
            if self.is_gated() { ["linear_in", "linear_out"] } else { ["net.0.proj", "net.2"] };
        let mlp = |number: u32, inputs, outputs, diffusers| {
            let layer = self.linear(&format!("{stream}_mlp.{number}"), inputs, outputs, Role::Projection);
            self.named(layer, &format!("{}.{diffusers}", names.mlp))
        };
        layers.extend([
            self.named(attention("proj", width), names.proj),
            mlp(0, width, self.mlp_inputs(), first),
            mlp(2, self.mlp_width, width, second),
        ]);
        layers.extend(self.head_norms(&format!("{stream}_attn.norm"), names.norms));
        layers.extend(self.modulation(&format!("{stream}_mod.lin"), 6, names.modulation));
        layers
    }

    fn double_block(&self) -> Vec<NamedLayer> {
        let is_qwen = self.kind == Kind::QwenImage;
        let image = StreamNames {
            modulation: if is_qwen { "img_mod.1" } else { "norm1.linear" },
            qkv: ["attn.to_q", "attn.to_k", "attn.to_v"],
            norms: ["attn.norm_q", "attn.norm_k"],
            proj: "attn.to_out.0",
            mlp: if is_qwen { "img_mlp" } else { "ff" },
        };
        let text = StreamNames {
            modulation: if is_qwen { "txt_mod.1" } else { "norm1_context.linear" },
            qkv: ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
            norms: ["attn.norm_added_q", "attn.norm_added_k"],
            proj: "attn.to_add_out",
            mlp: if is_qwen { "txt_mlp" } else { "ff_context" },
        };
        [self.stream("img", image), self.stream("txt", text)].concat()
    }

    /// Both linear layers serve the attention and the feed-forward part together.
    fn single_block(&self) -> Vec<NamedLayer> {
        let width = self.width();
        let linear1 =
            NamedLayer::from(self.linear("linear1", width, 3 * width + self.mlp_inputs(), Role::Attention));
        let linear2 = self.linear("linear2", width + self.mlp_width, width, Role::Attention);
        let parts =
            [("attn.to_q", width), ("attn.to_k", width), ("attn.to_v", width), ("proj_mlp", self.mlp_width)];
        let mut layers = match self.kind {
            Kind::Klein => {
                vec![linear1.renamed(Diffusers, "attn.to_qkv_mlp_proj"), self.named(linear2, "attn.to_out")]
            }
            _ => vec![linear1.split(Diffusers, &parts), self.named(linear2, "proj_out")],
        };
        layers.extend(self.head_norms("norm", ["attn.norm_q", "attn.norm_k"]));
        layers.extend(self.modulation("modulation.lin", 3, "norm.linear"));
        layers
    }

    fn outer_layers(&self) -> Vec<NamedLayer> {
        let (width, is_qwen) = (self.width(), self.kind == Kind::QwenImage);
        // diffusers silently leaves these layers out when it loads a LoRA for FLUX.1.
        let role = if self.kind == Kind::Flux1 { Role::Fixed } else { Role::Auxiliary };
        let linear = |path: &str, inputs, outputs, diffusers: &str| {
            self.named(self.linear(path, inputs, outputs, role), diffusers)
        };
        let embedders = if self.kind == Kind::Klein { "time_guidance_embed" } else { "time_text_embed" };
        let embedder = |(path, inputs, diffusers): (&str, u32, &str)| {
            [("in_layer", inputs, "linear_1"), ("out_layer", width, "linear_2")].map(|(own, inputs, name)| {
                linear(&format!("{path}.{own}"), inputs, width, &format!("{embedders}.{diffusers}.{name}"))
            })
        };
        let vectors = [
            Some(("time_in", TIME_FEATURES, "timestep_embedder")),
            self.has_guidance_input.then_some(("guidance_in", TIME_FEATURES, "guidance_embedder")),
            self.pooled_width.map(|pooled| ("vector_in", pooled, "text_embedder")),
        ];
        let mut layers = Vec::from_iter(vectors.into_iter().flatten().flat_map(embedder));
        // diffusers stores the scale first, and FLUX the shift. diffusers does not swap them when it loads a LoRA for
        // klein, so this layer is never adapted.
        let last_modulation = self.linear("final_layer.adaLN_modulation.1", width, 2 * width, Role::Fixed);
        let last_modulation =
            NamedLayer::from(last_modulation).with_halves_swapped(Diffusers, "norm_out.linear");
        layers.extend([
            linear("img_in", self.patch_values, width, if is_qwen { "img_in" } else { "x_embedder" }),
            linear("txt_in", self.text_width, width, if is_qwen { "txt_in" } else { "context_embedder" }),
            linear("final_layer.linear", width, self.patch_values, "proj_out"),
            if is_qwen {
                last_modulation.with_halves_swapped(Native, "norm_out.linear")
            } else {
                last_modulation
            },
        ]);
        layers.extend(is_qwen.then(|| Layer::scale("txt_norm", self.text_width).into()));
        if self.kind == Kind::Klein {
            let shared = [
                ("double_stream_modulation_img", 6),
                ("double_stream_modulation_txt", 6),
                ("single_stream_modulation", 3),
            ];
            layers.extend(shared.map(|(name, values)| {
                linear(&format!("{name}.lin"), width, values * width, &format!("{name}.linear"))
            }));
        }
        layers
    }
}

impl Transformer for JointConfig {
    fn layers(&self) -> Vec<NamedLayer> {
        let native = if self.kind == Kind::QwenImage { "transformer_blocks" } else { "double_blocks" };
        let single_paths = ["single_blocks", "single_transformer_blocks", "single_blocks"];
        [
            self.outer_layers(),
            repeat(&self.double_block(), self.double_blocks, ["double_blocks", "transformer_blocks", native]),
            repeat(&self.single_block(), self.single_blocks, single_paths),
        ]
        .concat()
    }

    fn blocks(&self) -> Vec<BlockShape> {
        // An adapted modulation layer needs the gradients of the gates, and so what they multiply.
        let gates = u32::from(self.kind == Kind::Flux1);
        let shape = |(path, count, saved_widths)| BlockShape {
            path,
            count,
            stream: Stream::Both,
            width: self.width(),
            heads: self.heads,
            mlp_width: self.mlp_width,
            is_gated: self.is_gated(),
            saved_widths,
            has_cross_attention: false,
        };
        [
            ("double_blocks", self.double_blocks, 12 + 2 * gates),
            ("single_blocks", self.single_blocks, 9 + gates),
        ]
        .map(shape)
        .into()
    }

    fn stream_of(&self, layer: &str, _: &BlockShape) -> Option<Stream> {
        match layer {
            _ if layer.ends_with(".lin") => None,
            _ if layer.contains(".img_") => Some(Stream::Image),
            _ if layer.contains(".txt_") => Some(Stream::Text),
            _ => Some(Stream::Both),
        }
    }

    fn text_width(&self) -> u32 {
        self.text_width
    }

    fn latent_channels(&self) -> u32 {
        if self.patch_values.is_multiple_of(4) { self.patch_values / 4 } else { 0 }
    }
}

pub(super) fn infer(kind: Kind, shapes: &Shapes) -> Result<Value, TensorError> {
    let image_input = ["img_in", "x_embedder"];
    let width = shapes.dim(&image_input, 0)?;
    let head_dim =
        shapes.dim(&["double_blocks.0.img_attn.norm.query_norm", "transformer_blocks.0.attn.norm_q"], 0)?;
    let mut config = json!({
        "in_channels": shapes.dim(&image_input, 1)?,
        "num_layers": shapes.count(&["double_blocks", "transformer_blocks"]),
        "num_single_layers": shapes.count(&["single_blocks", "single_transformer_blocks"]),
        "attention_head_dim": head_dim,
        "num_attention_heads": width / head_dim,
        "joint_attention_dim": shapes.dim(&["txt_in", "context_embedder"], 1)?,
        "guidance_embeds":
            shapes.has(&["guidance_in", "time_text_embed.guidance_embedder", "time_guidance_embed.guidance_embedder"]),
        "axes_dims_rope": scaled_axes(&published_axes(kind), head_dim),
    });
    if kind == Kind::Flux1 {
        config["pooled_projection_dim"] =
            shapes.dim(&["vector_in.in_layer", "time_text_embed.text_embedder.linear_1"], 1)?.into();
    } else if kind == Kind::Klein {
        let mlp_width =
            shapes.dim(&["double_blocks.0.img_mlp.2", "transformer_blocks.0.ff.linear_out"], 1)?;
        config["mlp_ratio"] = (f64::from(mlp_width) / f64::from(width)).into();
    }
    Ok(config)
}
