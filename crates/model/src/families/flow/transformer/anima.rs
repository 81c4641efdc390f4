//! The config and layers of Anima's transformer, which is diffusers' `CosmosTransformer3DModel` given one frame.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{BlockShape, DEPTHS, Stream, Transformer};
use crate::config::{Config, divides};
use crate::families::flow::names::Layout::Native;
use crate::families::flow::names::{NamedLayer, repeat};
use crate::families::flow::shapes::Shapes;
use crate::layer::{Layer, Role};
use crate::stored::TensorError;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct AnimaConfig {
    pub in_channels: u32,
    pub num_attention_heads: u32,
    pub attention_head_dim: u32,
    pub num_layers: u32,
    pub mlp_ratio: f64,
    pub text_embed_dim: u32,
    pub adaln_lora_dim: u32,
    /// How far the rotary embeddings are stretched along time, height and width.
    pub rope_scale: [f64; 3],
}

impl Default for AnimaConfig {
    fn default() -> Self {
        Self {
            in_channels: 16,
            num_attention_heads: 16,
            attention_head_dim: 128,
            num_layers: 28,
            mlp_ratio: 4.0,
            text_embed_dim: 1024,
            adaln_lora_dim: 256,
            rope_scale: [1.0, 4.0, 4.0],
        }
    }
}

impl Config for AnimaConfig {
    const FIXED: &[(&str, &str)] = &[
        ("concat_padding_mask", "true"),
        ("extra_pos_embed_type", "null"),
        ("img_context_dim_in", "null"),
        ("patch_size", "[1, 2, 2]"),
        ("use_crossattn_projection", "false"),
    ];

    fn is_valid(&self) -> bool {
        divides(1, self.num_attention_heads.saturating_mul(self.attention_head_dim))
            && self.attention_head_dim >= 12
            && divides(2, self.attention_head_dim)
            && [self.in_channels, self.text_embed_dim, self.adaln_lora_dim]
                .iter()
                .all(|&width| divides(1, width))
            && (1.0..=16.0).contains(&self.mlp_ratio)
            && DEPTHS.contains(&self.num_layers)
    }
}

fn linear(path: &str, inputs: u32, outputs: u32, role: Role, native: &str) -> NamedLayer {
    NamedLayer::from(Layer::matrix(path, inputs, outputs, role)).renamed(Native, native)
}

impl AnimaConfig {
    pub fn width(&self) -> u32 {
        self.num_attention_heads * self.attention_head_dim
    }

    fn mlp_width(&self) -> u32 {
        (f64::from(self.width()) * self.mlp_ratio) as u32
    }

    /// A low-rank projection of the time embedding to `values` vectors.
    fn modulation(&self, path: &str, values: u32, native: &str) -> Vec<NamedLayer> {
        let sizes = [(1, self.width(), self.adaln_lora_dim), (2, self.adaln_lora_dim, values * self.width())];
        let layer = |(number, inputs, outputs)| {
            linear(
                &format!("{path}.linear_{number}"),
                inputs,
                outputs,
                Role::Auxiliary,
                &format!("{native}.{number}"),
            )
        };
        sizes.map(layer).into()
    }

    fn attention(&self, path: &str, context: u32, native: &str) -> Vec<NamedLayer> {
        let width = self.width();
        let projections = [
            ("to_q", width, "q_proj"),
            ("to_k", context, "k_proj"),
            ("to_v", context, "v_proj"),
            ("to_out.0", width, "output_proj"),
        ];
        let projections =
            projections.map(|(own, inputs, native)| linear(own, inputs, width, Role::Attention, native));
        let norms = [("norm_q", "q_norm"), ("norm_k", "k_norm")].map(|(own, native)| {
            NamedLayer::from(Layer::scale(own, self.attention_head_dim)).renamed(Native, native)
        });
        projections.into_iter().chain(norms).map(|layer| layer.within([path, path, native])).collect()
    }
}

impl Transformer for AnimaConfig {
    fn layers(&self) -> Vec<NamedLayer> {
        let width = self.width();
        let outer = vec![
            NamedLayer::from(Layer::scale("time_embed.norm", width)).renamed(Native, "t_embedding_norm"),
            linear("time_embed.t_embedder.linear_1", width, width, Role::Auxiliary, "t_embedder.1.linear_1"),
            linear(
                "time_embed.t_embedder.linear_2",
                width,
                3 * width,
                Role::Auxiliary,
                "t_embedder.1.linear_2",
            ),
            // The extra channel is a padding mask.
            linear(
                "patch_embed.proj",
                4 * (self.in_channels + 1),
                width,
                Role::Auxiliary,
                "x_embedder.proj.1",
            ),
            linear("proj_out", width, 4 * self.in_channels, Role::Auxiliary, "final_layer.linear"),
        ];
        let block = [
            self.attention("attn1", width, "self_attn"),
            self.attention("attn2", self.text_embed_dim, "cross_attn"),
            vec![
                linear("ff.net.0.proj", width, self.mlp_width(), Role::Projection, "mlp.layer1"),
                linear("ff.net.2", self.mlp_width(), width, Role::Projection, "mlp.layer2"),
            ],
            self.modulation("norm1", 3, "adaln_modulation_self_attn"),
            self.modulation("norm2", 3, "adaln_modulation_cross_attn"),
            self.modulation("norm3", 3, "adaln_modulation_mlp"),
        ];
        let blocks =
            repeat(&block.concat(), self.num_layers, ["transformer_blocks", "transformer_blocks", "blocks"]);
        [outer, self.modulation("norm_out", 2, "final_layer.adaln_modulation"), blocks].concat()
    }

    fn blocks(&self) -> Vec<BlockShape> {
        vec![BlockShape {
            path: "transformer_blocks",
            count: self.num_layers,
            stream: Stream::Image,
            width: self.width(),
            heads: self.num_attention_heads,
            mlp_width: self.mlp_width(),
            is_gated: false,
            saved_widths: 15,
            has_cross_attention: true,
        }]
    }

    fn stream_of(&self, layer: &str, _: &BlockShape) -> Option<Stream> {
        match layer {
            _ if layer.contains(".linear_") => None,
            _ if layer.ends_with("attn2.to_k") || layer.ends_with("attn2.to_v") => Some(Stream::Text),
            _ => Some(Stream::Image),
        }
    }

    fn text_width(&self) -> u32 {
        self.text_embed_dim
    }

    fn latent_channels(&self) -> u32 {
        self.in_channels
    }
}

pub(super) fn infer(shapes: &Shapes) -> Result<Value, TensorError> {
    let (width, head_dim) =
        (shapes.dim(&["t_embedding_norm"], 0)?, shapes.dim(&["blocks.0.self_attn.q_norm"], 0)?);
    Ok(json!({
        "in_channels": shapes.dim(&["final_layer.linear"], 0)? / 4,
        "num_attention_heads": width / head_dim,
        "attention_head_dim": head_dim,
        "num_layers": shapes.count(&["blocks"]),
        "mlp_ratio": f64::from(shapes.dim(&["blocks.0.mlp.layer1"], 0)?) / f64::from(width),
        "text_embed_dim": shapes.dim(&["blocks.0.cross_attn.k_proj"], 1)?,
        "adaln_lora_dim": shapes.dim(&["final_layer.adaln_modulation.1"], 0)?,
    }))
}
