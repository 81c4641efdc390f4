//! The config and layers of T5 v1.1's encoder (Raffel et al., 2020).

use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Config, divides};
use crate::families::flow::names::Layout::Native;
use crate::families::flow::names::{NamedLayer, repeat};
use crate::families::flow::shapes::Shapes;
use crate::layer::{Layer, Role};
use crate::stored::{Index, TensorError};

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct T5Config {
    pub vocab_size: u32,
    pub d_model: u32,
    pub d_kv: u32,
    pub d_ff: u32,
    pub num_layers: u32,
    pub num_heads: u32,
    pub layer_norm_epsilon: f64,
}

impl Config for T5Config {
    const FIXED: &[(&str, &str)] = &[
        ("feed_forward_proj", r#""gated-gelu""#),
        ("model_type", r#""t5""#),
        ("relative_attention_max_distance", "128"),
        ("relative_attention_num_buckets", "32"),
    ];

    fn is_valid(&self) -> bool {
        divides(1, self.d_model)
            && divides(1, self.num_heads.saturating_mul(self.d_kv))
            && (1..=1 << 16).contains(&self.d_ff)
            && (1..=1 << 20).contains(&self.vocab_size)
            && (1..=128).contains(&self.num_layers)
    }
}

impl T5Config {
    /// The first block holds the table of position biases, and all blocks use it.
    pub const POSITION_BIAS: &str = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias";
    const BUCKETS: u32 = 32;

    /// The row of the position biases for a key that comes `offset` tokens after its query. Each direction has 16: one
    /// for each distance below 8, and then logarithmic ones up to 128.
    pub fn bucket(offset: i64) -> i64 {
        let distance = offset.abs();
        let logarithmic = || (8 + i64::from((distance * distance / 64).ilog2())).min(15);
        16 * i64::from(offset > 0) + if distance < 8 { distance } else { logarithmic() }
    }

    pub(super) fn layers(&self) -> Vec<NamedLayer> {
        let (width, inner) = (self.d_model, self.num_heads * self.d_kv);
        let matrix = |path: &str, inputs, outputs| Layer::matrix(path, inputs, outputs, Role::Fixed);
        let mut block =
            Vec::from(["q", "k", "v"].map(|name| matrix(&format!("0.SelfAttention.{name}"), width, inner)));
        block.extend([
            matrix("0.SelfAttention.o", inner, width),
            Layer::scale("0.layer_norm", width),
            matrix("1.DenseReluDense.wi_0", width, self.d_ff),
            matrix("1.DenseReluDense.wi_1", width, self.d_ff),
            matrix("1.DenseReluDense.wo", self.d_ff, width),
            Layer::scale("1.layer_norm", width),
        ]);
        let block = Vec::from_iter(block.into_iter().map(|layer| layer.with_prefix("layer").into()));
        let outer = vec![
            Layer::embedding(Self::POSITION_BIAS, Self::BUCKETS, self.num_heads).into(),
            // The two names are one tied tensor, and a file may keep either.
            NamedLayer::from(Layer::embedding("shared", self.vocab_size, width))
                .renamed(Native, "encoder.embed_tokens"),
            Layer::scale("encoder.final_layer_norm", width).into(),
        ];
        [outer, repeat(&block, self.num_layers, ["encoder.block"; 3])].concat()
    }
}

/// `None` unless the files hold a T5.
pub(crate) fn infer(files: &[&Index]) -> Option<Result<Value, TensorError>> {
    let shapes = Shapes::beside(files, &[&format!("{}.weight", T5Config::POSITION_BIAS)])?;
    let config = || {
        let (heads, table) = (shapes.dim(&[T5Config::POSITION_BIAS], 1)?, ["shared", "encoder.embed_tokens"]);
        Ok(json!({
            "model_type": "t5",
            "feed_forward_proj": "gated-gelu",
            "vocab_size": shapes.dim(&table, 0)?,
            "d_model": shapes.dim(&table, 1)?,
            "d_kv": shapes.dim(&["encoder.block.0.layer.0.SelfAttention.q"], 0)? / heads,
            "d_ff": shapes.dim(&["encoder.block.0.layer.1.DenseReluDense.wi_0"], 0)?,
            "num_layers": shapes.count(&["encoder.block"]),
            "num_heads": heads,
            "layer_norm_epsilon": 1e-6,
        }))
    };
    Some(config())
}
