//! The config and layers of diffusers' `AnimaTextConditioner`. It turns Qwen's hidden states and the caption's T5
//! token ids into the text embeddings that Cosmos was trained on. Single files hold it as `llm_adapter`.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Config, divides};
use crate::families::flow::names::{NamedLayer, repeat};
use crate::families::flow::shapes::Shapes;
use crate::layer::{Layer, Role};
use crate::stored::TensorError;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct ConditionerConfig {
    pub source_dim: u32,
    pub target_dim: u32,
    pub model_dim: u32,
    pub num_layers: u32,
    pub num_attention_heads: u32,
    pub target_vocab_size: u32,
}

impl Default for ConditionerConfig {
    fn default() -> Self {
        Self {
            source_dim: 1024,
            target_dim: 1024,
            model_dim: 1024,
            num_layers: 6,
            num_attention_heads: 16,
            target_vocab_size: 32_128,
        }
    }
}

impl Config for ConditionerConfig {
    const FIXED: &[(&str, &str)] = &[
        ("min_sequence_length", "512"),
        ("mlp_ratio", "4"),
        ("use_layer_norm", "false"),
        ("use_self_attention", "true"),
    ];

    fn is_valid(&self) -> bool {
        divides(self.num_attention_heads.saturating_mul(2), self.model_dim)
            && self.target_dim == self.model_dim
            && divides(1, self.source_dim)
            && (1..=1 << 20).contains(&self.target_vocab_size)
            && (1..=128).contains(&self.num_layers)
    }
}

impl ConditionerConfig {
    pub(super) fn layers(&self) -> Vec<NamedLayer> {
        let width = self.model_dim;
        let attention = |path, context| {
            let projections =
                [("q_proj", width), ("k_proj", context), ("v_proj", context), ("o_proj", width)];
            let norms = ["q_norm", "k_norm"].map(|name| Layer::scale(name, width / self.num_attention_heads));
            let projections =
                projections.map(|(name, inputs)| Layer::matrix(name, inputs, width, Role::Fixed));
            projections.into_iter().chain(norms).map(move |layer| layer.with_prefix(path))
        };
        let block = attention("self_attn", width)
            .chain(attention("cross_attn", self.source_dim))
            .chain(["norm_self_attn", "norm_cross_attn", "norm_mlp"].map(|path| Layer::scale(path, width)))
            .chain([Layer::linear("mlp.0", width, 4 * width), Layer::linear("mlp.2", 4 * width, width)]);
        let outer = [
            Layer::embedding("embed", self.target_vocab_size, width),
            Layer::linear("out_proj", width, width),
            Layer::scale("norm", width),
        ];
        let blocks = repeat(&Vec::from_iter(block.map(NamedLayer::from)), self.num_layers, ["blocks"; 3]);
        let all = outer.into_iter().map(NamedLayer::from).chain(blocks);
        all.map(|layer| layer.within(["", "", "llm_adapter"])).collect()
    }
}

/// `shapes` are those of the transformer's file.
pub(crate) fn infer(shapes: &Shapes) -> Result<Value, TensorError> {
    let dim = |name, dimension| shapes.dim(&[&format!("llm_adapter.{name}")], dimension);
    let width = dim("out_proj", 1)?;
    Ok(json!({
        "_class_name": "AnimaTextConditioner",
        "source_dim": dim("blocks.0.cross_attn.k_proj", 1)?,
        "target_dim": dim("out_proj", 0)?,
        "model_dim": width,
        "num_layers": shapes.count(&["llm_adapter.blocks"]),
        "num_attention_heads": width / dim("blocks.0.cross_attn.q_norm", 0)?,
        "target_vocab_size": dim("embed", 0)?,
    }))
}
