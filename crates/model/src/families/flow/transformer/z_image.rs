//! The config and layers of diffusers' `ZImageTransformer2DModel`.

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
pub struct ZImageConfig {
    pub in_channels: u32,
    pub dim: u32,
    pub n_layers: u32,
    pub n_refiner_layers: u32,
    pub n_heads: u32,
    pub norm_eps: f64,
    pub cap_feat_dim: u32,
    pub rope_theta: f64,
    pub t_scale: f64,
    pub axes_dims: Vec<u32>,
}

impl Default for ZImageConfig {
    fn default() -> Self {
        Self {
            in_channels: 16,
            dim: 3840,
            n_layers: 30,
            n_refiner_layers: 2,
            n_heads: 30,
            norm_eps: 1e-5,
            cap_feat_dim: 2560,
            rope_theta: 256.0,
            t_scale: 1000.0,
            axes_dims: vec![32, 48, 48],
        }
    }
}

impl Config for ZImageConfig {
    const FIXED: &[(&str, &str)] = &[
        ("all_f_patch_size", "[1]"),
        ("all_patch_size", "[2]"),
        ("qk_norm", "true"),
        ("siglip_feat_dim", "null"),
    ];

    fn is_valid(&self) -> bool {
        divides(self.n_heads, self.dim)
            && divides(1, self.cap_feat_dim)
            && divides(1, self.in_channels)
            && [self.n_layers, self.n_refiner_layers].iter().all(|depth| DEPTHS.contains(depth))
            && covers_head(&self.axes_dims, 3, self.dim / self.n_heads)
    }
}

impl ZImageConfig {
    /// The image's tokens and the text's are each padded to a multiple of this, with a learned token.
    pub const TOKEN_MULTIPLE: usize = 32;

    fn mlp_width(&self) -> u32 {
        self.dim * 8 / 3
    }

    fn time_width(&self) -> u32 {
        self.dim.min(256)
    }

    /// `roles` are those of the attention's and of the feed-forward's layers.
    fn block(&self, roles: [Role; 2], is_modulated: bool) -> Vec<NamedLayer> {
        let (width, mlp) = (self.dim, self.mlp_width());
        let linear =
            |path: &str, inputs, outputs, role| NamedLayer::from(Layer::matrix(path, inputs, outputs, role));
        let projection = |(name, which)| {
            linear(&format!("attention.{name}"), width, width, roles[0]).in_third(
                Native,
                "attention.qkv",
                which,
            )
        };
        let head_norm = |part| {
            NamedLayer::from(Layer::scale(&format!("attention.norm_{part}"), width / self.n_heads))
                .renamed(Native, &format!("attention.{part}_norm"))
        };
        let mut layers = Vec::from_iter(["to_q", "to_k", "to_v"].into_iter().zip(0..).map(projection));
        layers.extend([
            linear("attention.to_out.0", width, width, roles[0]).renamed(Native, "attention.out"),
            head_norm("q"),
            head_norm("k"),
            linear("feed_forward.w1", width, mlp, roles[1]),
            linear("feed_forward.w3", width, mlp, roles[1]),
            linear("feed_forward.w2", mlp, width, roles[1]),
        ]);
        let norms = ["attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"];
        layers.extend(norms.map(|path| Layer::scale(path, width).into()));
        let modulation = Layer::linear("adaLN_modulation.0", self.time_width(), 4 * width).auxiliary();
        layers.extend(is_modulated.then(|| modulation.into()));
        layers
    }
}

impl Transformer for ZImageConfig {
    fn layers(&self) -> Vec<NamedLayer> {
        let (width, patch) = (self.dim, 4 * self.in_channels);
        let linear =
            |path, inputs, outputs| NamedLayer::from(Layer::linear(path, inputs, outputs).auxiliary());
        let pad_token = |name| {
            NamedLayer::from(Layer::embedding(name, 1, width))
                .in_tensor(Diffusers, name)
                .in_tensor(Native, name)
        };
        // ComfyUI maps a LoRA's names only for the blocks, so the layers that diffusers renames are never adapted.
        let fixed = |path, inputs, outputs, diffusers| {
            NamedLayer::from(Layer::linear(path, inputs, outputs)).renamed(Diffusers, diffusers)
        };
        let outer = vec![
            pad_token("cap_pad_token"),
            pad_token("x_pad_token"),
            fixed("x_embedder", patch, width, "all_x_embedder.2-1"),
            linear("t_embedder.mlp.0", TIME_FEATURES, 1024),
            linear("t_embedder.mlp.2", 1024, self.time_width()),
            Layer::scale("cap_embedder.0", self.cap_feat_dim).into(),
            linear("cap_embedder.1", self.cap_feat_dim, width),
            fixed(
                "final_layer.adaLN_modulation.1",
                self.time_width(),
                width,
                "all_final_layer.2-1.adaLN_modulation.1",
            ),
            fixed("final_layer.linear", width, patch, "all_final_layer.2-1.linear"),
        ];
        let refiner = |path, is_modulated| {
            repeat(&self.block([Role::Auxiliary; 2], is_modulated), self.n_refiner_layers, [path; 3])
        };
        let main =
            repeat(&self.block([Role::Attention, Role::Projection], true), self.n_layers, ["layers"; 3]);
        [outer, refiner("noise_refiner", true), refiner("context_refiner", false), main].concat()
    }

    fn blocks(&self) -> Vec<BlockShape> {
        let shape = |(path, count, stream)| BlockShape {
            path,
            count,
            stream,
            width: self.dim,
            heads: self.n_heads,
            mlp_width: self.mlp_width(),
            is_gated: true,
            saved_widths: 12,
            has_cross_attention: false,
        };
        let lists = [
            ("noise_refiner", self.n_refiner_layers, Stream::Image),
            ("context_refiner", self.n_refiner_layers, Stream::Text),
            ("layers", self.n_layers, Stream::Both),
        ];
        lists.map(shape).into()
    }

    fn stream_of(&self, layer: &str, block: &BlockShape) -> Option<Stream> {
        (!layer.contains("adaLN")).then_some(block.stream)
    }

    fn text_width(&self) -> u32 {
        self.cap_feat_dim
    }

    fn latent_channels(&self) -> u32 {
        self.in_channels
    }
}

pub(super) fn infer(shapes: &Shapes) -> Result<Value, TensorError> {
    let (dim, head_dim) = (
        shapes.dim(&["cap_embedder.1"], 0)?,
        shapes.dim(&["layers.0.attention.q_norm", "layers.0.attention.norm_q"], 0)?,
    );
    Ok(json!({
        "in_channels": shapes.dim(&["x_embedder", "all_x_embedder.2-1"], 1)? / 4,
        "dim": dim,
        "n_layers": shapes.count(&["layers"]),
        "n_refiner_layers": shapes.count(&["noise_refiner"]),
        "n_heads": dim / head_dim,
        "n_kv_heads": dim / head_dim,
        "cap_feat_dim": shapes.dim(&["cap_embedder.1"], 1)?,
        "axes_dims": scaled_axes(&ZImageConfig::default().axes_dims, head_dim),
    }))
}
