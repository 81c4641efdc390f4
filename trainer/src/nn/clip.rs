use anyhow::Result;
use coord_model::config::{Activation, TextConfig};
use tch::Tensor;

use super::attention::Attention;
use super::frozen::Frozen;
use super::layers::{LayerNorm, Linear};
use super::loader::{Loader, Placement};
use super::tape::Tape;

struct EncoderLayer {
    layer_norm1: LayerNorm,
    self_attn: Attention,
    layer_norm2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    activation: Activation,
}

impl EncoderLayer {
    fn load(at: Loader, config: &TextConfig) -> Result<Self> {
        Ok(Self {
            layer_norm1: LayerNorm::load(at.at("layer_norm1"), config.layer_norm_eps)?,
            self_attn: Attention::load_clip(at.at("self_attn"), config.num_attention_heads)?,
            layer_norm2: LayerNorm::load(at.at("layer_norm2"), config.layer_norm_eps)?,
            fc1: Linear::load(at.at("mlp.fc1"))?,
            fc2: Linear::load(at.at("mlp.fc2"))?,
            activation: config.hidden_act,
        })
    }

    fn forward(&self, rows: &Tensor, batch: i64) -> Tensor {
        let normed = self.layer_norm1.forward(rows);
        let rows = self.self_attn.forward(&normed, &normed, batch) + rows;
        let hidden = self.fc1.forward(&self.layer_norm2.forward(&rows));
        let activated = match self.activation {
            Activation::QuickGelu => &hidden * (&hidden * 1.702).sigmoid(),
            Activation::Gelu => hidden.gelu("none"),
        };
        self.fc2.forward(&activated) + rows
    }
}

pub struct TextEncoder {
    placement: Placement,
    token_embedding: Frozen,
    position_embedding: Tensor,
    layers: Vec<EncoderLayer>,
    final_layer_norm: LayerNorm,
}

impl TextEncoder {
    pub fn load(at: Loader, config: &TextConfig) -> Result<Self> {
        let layer = |index| EncoderLayer::load(at.at(&format!("encoder.layers.{index}")), config);
        Ok(Self {
            placement: at.placement,
            token_embedding: at.frozen("embeddings.token_embedding.weight")?,
            position_embedding: at.tensor("embeddings.position_embedding.weight")?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            final_layer_norm: LayerNorm::load(at.at("final_layer_norm"), config.layer_norm_eps)?,
        })
    }

    /// One row for each token of each prompt. A prompt that is repeated is encoded once.
    pub fn forward<'a>(&'a self, tape: &mut Tape<'a>, prompts: &[&[u32]]) -> Tensor {
        let mut distinct = prompts.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let batch = distinct.len() as i64;
        let on_device = |numbers: Vec<i64>| Tensor::from_slice(&numbers).to_device(self.placement.device);
        let ids = on_device(distinct.concat().into_iter().map(i64::from).collect());
        let order = on_device(
            prompts.iter().map(|ids| distinct.partition_point(|other| other < ids) as i64).collect(),
        );

        let tokens = self.token_embedding.rows(&ids);
        let mut rows = (tokens.unflatten(0, [batch, -1]) + &self.position_embedding).flatten(0, 1);
        for layer in &self.layers {
            rows = tape.segment(layer.self_attn.trains(), [&rows], move |[rows]| layer.forward(rows, batch));
        }
        tape.segment(false, [&rows], move |[rows]| {
            self.final_layer_norm
                .forward(rows)
                .unflatten(0, [batch, -1])
                .index_select(0, &order)
                .flatten(0, 1)
        })
    }
}
