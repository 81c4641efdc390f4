//! The config and layers of diffusers' `Krea2Transformer2DModel`.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{BlockShape, DEPTHS, Stream, TIME_FEATURES, Transformer, covers_head};
use crate::config::{Config, divides};
use crate::families::flow::names::Layout::{Diffusers, Native};
use crate::families::flow::names::{NamedLayer, repeat};
use crate::families::flow::shapes::{Shapes, scaled_axes};
use crate::layer::{Layer, Role};
use crate::stored::TensorError;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct Krea2Config {
    pub in_channels: u32,
    pub num_layers: u32,
    pub attention_head_dim: u32,
    pub num_attention_heads: u32,
    pub num_key_value_heads: u32,
    pub intermediate_size: u32,
    pub text_hidden_dim: u32,
    /// How many of the text encoder's hidden states the transformer reads.
    pub num_text_layers: u32,
    pub text_num_attention_heads: u32,
    pub text_num_key_value_heads: u32,
    pub text_intermediate_size: u32,
    pub num_layerwise_text_blocks: u32,
    pub num_refiner_text_blocks: u32,
    pub axes_dims_rope: Vec<u32>,
    pub rope_theta: f64,
    pub norm_eps: f64,
}

impl Default for Krea2Config {
    fn default() -> Self {
        Self {
            in_channels: 64,
            num_layers: 28,
            attention_head_dim: 128,
            num_attention_heads: 48,
            num_key_value_heads: 12,
            intermediate_size: 16_384,
            text_hidden_dim: 2560,
            num_text_layers: 12,
            text_num_attention_heads: 20,
            text_num_key_value_heads: 20,
            text_intermediate_size: 6912,
            num_layerwise_text_blocks: 2,
            num_refiner_text_blocks: 2,
            axes_dims_rope: vec![32, 48, 48],
            rope_theta: 1000.0,
            norm_eps: 1e-5,
        }
    }
}

impl Config for Krea2Config {
    const FIXED: &[(&str, &str)] = &[("timestep_embed_dim", "256")];

    fn is_valid(&self) -> bool {
        let depths = [
            self.num_layers,
            self.num_layerwise_text_blocks,
            self.num_refiner_text_blocks,
            self.num_text_layers,
        ];
        divides(1, self.num_attention_heads.saturating_mul(self.attention_head_dim))
            && divides(4, self.in_channels)
            && divides(self.num_key_value_heads, self.num_attention_heads)
            && divides(self.text_num_attention_heads, self.text_hidden_dim)
            && divides(self.text_num_key_value_heads, self.text_num_attention_heads)
            && [self.intermediate_size, self.text_intermediate_size]
                .iter()
                .all(|width| (1..=1 << 16).contains(width))
            && depths.iter().all(|depth| DEPTHS.contains(depth))
            && covers_head(&self.axes_dims_rope, 3, self.attention_head_dim)
    }
}

fn norm(path: &str, width: u32, native: &str) -> NamedLayer {
    NamedLayer::from(Layer::scale(path, width)).in_tensor(Native, &format!("{native}.scale"))
}

fn block(width: u32, [heads, kv_heads]: [u32; 2], mlp: u32) -> Vec<NamedLayer> {
    let head_dim = width / heads;
    let attention = |name, outputs, native| {
        NamedLayer::from(Layer::matrix(&format!("attn.{name}"), width, outputs, Role::Attention))
            .renamed(Native, &format!("attn.{native}"))
    };
    let feed_forward = |name, inputs, outputs| {
        NamedLayer::from(Layer::matrix(&format!("ff.{name}"), inputs, outputs, Role::Projection))
            .renamed(Native, &format!("mlp.{name}"))
    };
    vec![
        attention("to_q", width, "wq"),
        attention("to_gate", width, "gate"),
        attention("to_k", kv_heads * head_dim, "wk"),
        attention("to_v", kv_heads * head_dim, "wv"),
        attention("to_out.0", width, "wo"),
        norm("attn.norm_q", head_dim, "attn.qknorm.qnorm"),
        norm("attn.norm_k", head_dim, "attn.qknorm.knorm"),
        feed_forward("gate", width, mlp),
        feed_forward("up", width, mlp),
        feed_forward("down", mlp, width),
        norm("norm1", width, "prenorm"),
        norm("norm2", width, "postnorm"),
    ]
}

impl Krea2Config {
    pub fn width(&self) -> u32 {
        self.num_attention_heads * self.attention_head_dim
    }
}

impl Transformer for Krea2Config {
    /// Krea's own recipe adapts every linear layer.
    fn layers(&self) -> Vec<NamedLayer> {
        let (width, text) = (self.width(), self.text_hidden_dim);
        let linear = |path, inputs, outputs, native| {
            NamedLayer::from(Layer::linear(path, inputs, outputs).projection()).renamed(Native, native)
        };
        let table =
            |path, rows| NamedLayer::from(Layer::embedding(path, rows, width)).in_tensor(Diffusers, path);
        let projector = Layer::matrix("text_fusion.projector", self.num_text_layers, 1, Role::Projection);
        let outer = vec![
            NamedLayer::from(projector).renamed(Native, "txtfusion.projector"),
            linear("img_in", self.in_channels, width, "first"),
            linear("time_embed.linear_1", TIME_FEATURES, width, "tmlp.0"),
            linear("time_embed.linear_2", width, width, "tmlp.2"),
            linear("time_mod_proj", width, 6 * width, "tproj.1"),
            norm("txt_in.norm", text, "txtmlp.0"),
            linear("txt_in.linear_1", text, width, "txtmlp.1"),
            linear("txt_in.linear_2", width, width, "txtmlp.3"),
            table("final_layer.scale_shift_table", 2).in_tensor(Native, "last.modulation.lin"),
            norm("final_layer.norm", width, "last.norm"),
            linear("final_layer.linear", width, self.in_channels, "last.linear"),
        ];
        let text_block = block(
            text,
            [self.text_num_attention_heads, self.text_num_key_value_heads],
            self.text_intermediate_size,
        );
        let text_blocks = |list, count| {
            let (own, native) = (format!("text_fusion.{list}"), format!("txtfusion.{list}"));
            repeat(&text_block, count, [&own, &own, &native])
        };
        let mut main =
            block(width, [self.num_attention_heads, self.num_key_value_heads], self.intermediate_size);
        main.push(table("scale_shift_table", 6).in_vector(Native, "mod.lin"));
        [
            outer,
            text_blocks("layerwise_blocks", self.num_layerwise_text_blocks),
            text_blocks("refiner_blocks", self.num_refiner_text_blocks),
            repeat(&main, self.num_layers, ["transformer_blocks", "transformer_blocks", "blocks"]),
        ]
        .concat()
    }

    fn blocks(&self) -> Vec<BlockShape> {
        let main = BlockShape {
            path: "transformer_blocks",
            count: self.num_layers,
            stream: Stream::Both,
            width: self.width(),
            heads: self.num_attention_heads,
            mlp_width: self.intermediate_size,
            is_gated: true,
            saved_widths: 16,
            has_cross_attention: false,
        };
        let text = |path, count, stream| BlockShape {
            path,
            count,
            stream,
            width: self.text_hidden_dim,
            heads: self.text_num_attention_heads,
            mlp_width: self.text_intermediate_size,
            saved_widths: 13,
            ..main.clone()
        };
        vec![
            text(
                "text_fusion.layerwise_blocks",
                self.num_layerwise_text_blocks,
                Stream::TextStates(self.num_text_layers),
            ),
            text("text_fusion.refiner_blocks", self.num_refiner_text_blocks, Stream::Text),
            main,
        ]
    }

    fn stream_of(&self, _: &str, block: &BlockShape) -> Option<Stream> {
        Some(block.stream)
    }

    fn text_width(&self) -> u32 {
        self.num_text_layers * self.text_hidden_dim
    }

    fn latent_channels(&self) -> u32 {
        self.in_channels / 4
    }
}

pub(super) fn infer(shapes: &Shapes) -> Result<Value, TensorError> {
    // The size of a head, the numbers of query heads and of key heads, and the feed-forward width.
    let sizes = |native: &str, diffusers: &str| {
        let dim =
            |own, other| shapes.dim(&[&format!("{native}.0.{own}"), &format!("{diffusers}.0.{other}")], 0);
        let head_dim = dim("attn.qknorm.qnorm", "attn.norm_q")?;
        let heads = [dim("attn.wq", "attn.to_q")? / head_dim, dim("attn.wk", "attn.to_k")? / head_dim];
        Ok::<_, TensorError>((head_dim, heads, dim("mlp.up", "ff.up")?))
    };
    let (head_dim, heads, mlp) = sizes("blocks", "transformer_blocks")?;
    let (_, text_heads, text_mlp) = sizes("txtfusion.refiner_blocks", "text_fusion.refiner_blocks")?;
    Ok(json!({
        "in_channels": shapes.dim(&["first", "img_in"], 1)?,
        "num_layers": shapes.count(&["blocks", "transformer_blocks"]),
        "attention_head_dim": head_dim,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "intermediate_size": mlp,
        "text_hidden_dim": shapes.dim(&["txtmlp.1", "txt_in.linear_1"], 1)?,
        "num_text_layers": shapes.dim(&["txtfusion.projector", "text_fusion.projector"], 1)?,
        "text_num_attention_heads": text_heads[0],
        "text_num_key_value_heads": text_heads[1],
        "text_intermediate_size": text_mlp,
        "num_layerwise_text_blocks": shapes.count(&["txtfusion.layerwise_blocks", "text_fusion.layerwise_blocks"]),
        "num_refiner_text_blocks": shapes.count(&["txtfusion.refiner_blocks", "text_fusion.refiner_blocks"]),
        "axes_dims_rope": scaled_axes(&Krea2Config::default().axes_dims_rope, head_dim),
    }))
}
