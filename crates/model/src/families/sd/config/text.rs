//! The config and layers of a CLIP text encoder.

use serde::Deserialize;

use crate::config::{Config, divides};
use crate::layer::Layer;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct TextConfig {
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    pub max_position_embeddings: u32,
    pub hidden_act: Activation,
    pub layer_norm_eps: f64,
    /// The dimension of the pooled output. Only SDXL's second encoder has one.
    pub projection_dim: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    QuickGelu,
    Gelu,
}

impl Config for TextConfig {
    const FIXED: &[(&str, &str)] = &[("model_type", r#""clip_text_model""#), ("attention_dropout", "0")];

    fn is_valid(&self) -> bool {
        divides(self.num_attention_heads, self.hidden_size)
            && (1..=1 << 16).contains(&self.intermediate_size)
            && (1..=1 << 20).contains(&self.vocab_size)
            && (1..=128).contains(&self.num_hidden_layers)
            && (3..=1024).contains(&self.max_position_embeddings)
    }
}

impl TextConfig {
    pub fn layers(&self) -> Vec<Layer> {
        let width = self.hidden_size;
        let mut layers = vec![
            Layer::embedding("embeddings.token_embedding", self.vocab_size, width),
            Layer::embedding("embeddings.position_embedding", self.max_position_embeddings, width),
            Layer::norm("final_layer_norm", width),
        ];
        for index in 0..self.num_hidden_layers {
            let block_layers = ["q_proj", "k_proj", "v_proj", "out_proj"]
                .map(|name| Layer::linear(&format!("self_attn.{name}"), width, width).attention())
                .into_iter()
                .chain([
                    Layer::linear("mlp.fc1", width, self.intermediate_size).projection(),
                    Layer::linear("mlp.fc2", self.intermediate_size, width).projection(),
                    Layer::norm("layer_norm1", width),
                    Layer::norm("layer_norm2", width),
                ]);
            layers.extend(block_layers.map(|layer| layer.with_prefix(&format!("encoder.layers.{index}"))));
        }
        layers.extend(
            self.projection_dim
                .map(|pooled| Layer { bias: false, ..Layer::linear("text_projection", width, pooled) }),
        );
        layers
    }
}
