//! The CLIP text encoder (Radford et al., 2021): transformers' `CLIPTextModel`.

use anyhow::Result;
use coord_model::NEW_TOKEN;
use coord_model::families::sd::config::{Activation, TextConfig};
use coord_model::trainable::TrainableSpec;
use tch::{Device, Tensor};

use crate::nn::attention::{Attention, AttentionKind};
use crate::nn::layers::{LayerNorm, Linear};
use crate::nn::loader::Loader;
use crate::nn::runner::BlockRunner;
use crate::nn::weight::{BaseWeight, Dense};
use crate::torch::upload;

struct EncoderLayer {
    layer_norm1: LayerNorm,
    self_attn: Attention,
    layer_norm2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    activation: Activation,
}

impl EncoderLayer {
    fn load(loader: Loader, config: &TextConfig) -> Result<Self> {
        Ok(Self {
            layer_norm1: LayerNorm::load(loader.child("layer_norm1"), config.layer_norm_eps)?,
            self_attn: Attention::load(
                loader.child("self_attn"),
                config.num_attention_heads,
                AttentionKind::Causal,
            )?,
            layer_norm2: LayerNorm::load(loader.child("layer_norm2"), config.layer_norm_eps)?,
            fc1: Linear::load(loader.child("mlp.fc1"))?,
            fc2: Linear::load(loader.child("mlp.fc2"))?,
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

/// The layer whose hidden states the encoder returns.
#[derive(Clone, Copy)]
pub(crate) struct OutputLayer {
    pub skipped_layers: usize,
    pub applies_final_norm: bool,
}

pub(crate) struct Clip {
    device: Device,
    token_embedding: Box<dyn BaseWeight>,
    /// The trainable vectors of a textual inversion (Gal et al., 2022).
    new_tokens: Option<Dense>,
    position_embedding: Dense,
    layers: Vec<EncoderLayer>,
    final_layer_norm: LayerNorm,
    text_projection: Option<Linear>,
    output_layer: OutputLayer,
    embeddings_train: bool,
}

impl Clip {
    pub fn load(loader: Loader, config: &TextConfig, output_layer: OutputLayer) -> Result<Self> {
        let layer = |index| EncoderLayer::load(loader.child(&format!("encoder.layers.{index}")), config);
        Ok(Self {
            device: loader.placement.device,
            token_embedding: Loader::base_weight(
                std::slice::from_ref(&loader),
                "embeddings.token_embedding.weight",
            )?,
            new_tokens: loader.parameter(TrainableSpec::VECTORS).map(|(_, vectors)| vectors),
            position_embedding: loader.dense("embeddings.position_embedding.weight")?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            final_layer_norm: LayerNorm::load(loader.child("final_layer_norm"), config.layer_norm_eps)?,
            text_projection: config
                .projection_dim
                .map(|_| Linear::load(loader.child("text_projection")))
                .transpose()?,
            output_layer,
            embeddings_train: loader.child("embeddings").trains(),
        })
    }

    fn embed(&self, ids: &Tensor) -> Tensor {
        let (first_new, positions) = (i64::from(NEW_TOKEN), self.position_embedding.dequantize());
        let tokens = match &self.new_tokens {
            None => self.token_embedding.rows(ids),
            Some(vectors) => {
                let is_new = ids.ge(first_new);
                let known = self.token_embedding.rows(&ids.masked_fill(&is_new, 0));
                vectors.rows(&(ids - first_new).clamp_min(0)).where_self(&is_new.unsqueeze(1), &known)
            }
        };
        (tokens.unflatten(0, [-1, positions.size()[0]]) + positions).flatten(0, 1)
    }

    pub fn is_pooled(&self) -> bool {
        self.text_projection.is_some()
    }

    /// Token ids or row numbers, on the encoder's device.
    pub fn indices(&self, indices: impl IntoIterator<Item = usize>) -> Tensor {
        upload(
            &Tensor::from_slice(&Vec::from_iter(indices.into_iter().map(|index| index as i64))),
            self.device,
        )
    }

    /// Encodes whole chunks of `ids`. Returns the hidden states at the rows `kept` and, if the encoder has a
    /// projection, the pooled output at `eos_positions`.
    pub fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        ids: &Tensor,
        kept: &Tensor,
        eos_positions: Option<&Tensor>,
    ) -> (Tensor, Option<Tensor>) {
        let batch = ids.size()[0] / self.position_embedding.size()[0];
        let rows = runner.block(self.embeddings_train, [ids], |[ids]| self.embed(ids));
        let run_layers = |runner: &mut dyn BlockRunner<'a>, layers: &'a [EncoderLayer], rows: Tensor| {
            layers.iter().fold(rows, |rows, layer| {
                runner.block(layer.self_attn.trains, [&rows], move |[rows]| layer.forward(rows, batch))
            })
        };
        let (before, after) =
            self.layers.split_at(self.layers.len().saturating_sub(self.output_layer.skipped_layers));
        let rows = run_layers(runner, before, rows);
        let states = runner.block(false, [&rows, kept], |[rows, kept]| {
            let rows = rows.index_select(0, kept);
            if self.output_layer.applies_final_norm { self.final_layer_norm.forward(&rows) } else { rows }
        });
        let pooled = self.text_projection.as_ref().zip(eos_positions).map(|(projection, eos_positions)| {
            let rows = run_layers(runner, after, rows);
            runner.block(false, [&rows, eos_positions], |[rows, eos_positions]| {
                projection.forward(&self.final_layer_norm.forward(&rows.index_select(0, eos_positions)))
            })
        });
        (states, pooled)
    }
}
