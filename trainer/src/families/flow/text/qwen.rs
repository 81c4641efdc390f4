//! The language model of Qwen3, Qwen3-VL and Qwen2.5-VL (Yang et al., 2025), as a text encoder.

use anyhow::Result;
use coord_model::families::flow::text::QwenConfig;
use tch::Tensor;

use super::blocks::{Blocks, TokenTable, biased_attention};
use crate::nn::layers::Linear;
use crate::nn::norms::RmsNorm;
use crate::nn::rotary::Rotary;
use crate::nn::{Loader, Placement};

struct DecoderLayer {
    input_layernorm: RmsNorm,
    qkv_proj: [Linear; 3],
    /// Qwen3's norms of each query head and each key head.
    head_norms: Option<[RmsNorm; 2]>,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl DecoderLayer {
    fn load(loader: Loader, config: &QwenConfig) -> Result<Self> {
        let linear = |name: &str| Linear::load(loader.child(name));
        let norm = |name: &str| RmsNorm::load(loader.child(name), config.rms_norm_eps);
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            qkv_proj: [linear("self_attn.q_proj")?, linear("self_attn.k_proj")?, linear("self_attn.v_proj")?],
            head_norms: match config.is_qwen3() {
                true => Some([norm("self_attn.q_norm")?, norm("self_attn.k_norm")?]),
                false => None,
            },
            o_proj: linear("self_attn.o_proj")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            gate_proj: linear("mlp.gate_proj")?,
            up_proj: linear("mlp.up_proj")?,
            down_proj: linear("mlp.down_proj")?,
        })
    }

    fn forward(&self, rows: &Tensor, config: &QwenConfig, rotary: &Rotary, mask: &Tensor) -> Tensor {
        let (normed, head_dim) = (self.input_layernorm.forward(rows), i64::from(config.head_dim()));
        let inputs = [0, 1, 2].map(|part| {
            let mut heads = self.qkv_proj[part].forward(&normed).unflatten(1, [-1, head_dim]);
            if part < 2 {
                let normed = self.head_norms.iter().fold(heads, |heads, norms| norms[part].forward(&heads));
                heads = rotary.apply(&normed.unsqueeze(0)).squeeze_dim(0);
            }
            // Grouped-query attention: several query heads share a key head.
            let repeats = i64::from(config.num_attention_heads) / heads.size()[1];
            heads.unsqueeze(2).expand([-1, -1, repeats, -1], false).flatten(1, 2)
        });
        let rows =
            self.o_proj.forward(&biased_attention(inputs, (head_dim as f64).sqrt().recip(), Some(mask)))
                + rows;
        let normed = self.post_attention_layernorm.forward(&rows);
        self.down_proj.forward(&(self.gate_proj.forward(&normed).silu() * self.up_proj.forward(&normed)))
            + rows
    }
}

pub(super) struct Qwen {
    embed_tokens: TokenTable,
    layers: Blocks<DecoderLayer>,
    /// Only if the last layer's state is read.
    norm: Option<RmsNorm>,
    config: QwenConfig,
    states: Vec<u32>,
    placement: Placement,
}

impl Qwen {
    /// `states` are the numbers of layers after which the hidden states are read, in rising order.
    pub fn load(loader: Loader, config: &QwenConfig, states: &[u32], resident_bytes: u64) -> Result<Self> {
        let (depth, own_config) = (states.last().copied().unwrap_or(0), config.clone());
        let load_layer = Box::new(move |loader: Loader| DecoderLayer::load(loader, &own_config));
        Ok(Self {
            embed_tokens: TokenTable::open(&loader, "embed_tokens.weight")?,
            layers: Blocks::load(&loader, "layers", depth, resident_bytes, load_layer)?,
            norm: loader
                .has("norm.weight")
                .then(|| RmsNorm::load(loader.child("norm"), config.rms_norm_eps))
                .transpose()?,
            config: config.clone(),
            states: states.into(),
            placement: loader.placement,
        })
    }

    /// The chosen hidden states side by side, with one row for each token. The ids after the first `unpadded` are
    /// padding, to which no token attends.
    pub fn encode(&self, ids: &[u32], unpadded: usize) -> Result<Tensor> {
        let (config, tokens) = (&self.config, ids.len() as i64);
        let rotary = Rotary::sequence(config.head_dim(), config.rope_theta(), tokens, self.placement.device);
        let mask = Tensor::full([tokens, tokens], f64::NEG_INFINITY, tch::kind::FLOAT_CPU).triu(1);
        let _ = mask.slice(1, unpadded as i64, None, 1).fill_(f64::NEG_INFINITY);
        let (mask, mut rows) = (self.placement.put(&mask), self.embed_tokens.rows(ids)?);
        let (mut depth, mut states) =
            (0, Vec::from_iter(self.states.contains(&0).then(|| rows.shallow_clone())));
        self.layers.for_each(|layer| {
            (rows, depth) = (layer.forward(&rows, config, &rotary, &mask), depth + 1);
            states.extend(self.states.contains(&depth).then(|| rows.shallow_clone()));
        })?;
        if let Some((norm, last)) = self.norm.as_ref().zip(states.last_mut()) {
            *last = norm.forward(last);
        }
        Ok(Tensor::cat(&states, 1))
    }
}
