//! T5 v1.1's encoder (Raffel et al., 2020): transformers' `T5EncoderModel`.

use anyhow::Result;
use coord_model::families::flow::text::T5Config;
use tch::{Device, Tensor};

use super::blocks::{Blocks, TokenTable, biased_attention};
use crate::nn::layers::Linear;
use crate::nn::norms::RmsNorm;
use crate::nn::{Loader, Placement};

struct Block {
    attention_norm: RmsNorm,
    qkv: [Linear; 3],
    o: Linear,
    feed_forward_norm: RmsNorm,
    wi_0: Linear,
    wi_1: Linear,
    wo: Linear,
}

impl Block {
    fn load(loader: Loader, eps: f64) -> Result<Self> {
        let attention = |name: &str| Linear::load(loader.child("layer.0.SelfAttention").child(name));
        let dense = |name: &str| Linear::load(loader.child("layer.1.DenseReluDense").child(name));
        Ok(Self {
            attention_norm: RmsNorm::load(loader.child("layer.0.layer_norm"), eps)?,
            qkv: [attention("q")?, attention("k")?, attention("v")?],
            o: attention("o")?,
            feed_forward_norm: RmsNorm::load(loader.child("layer.1.layer_norm"), eps)?,
            wi_0: dense("wi_0")?,
            wi_1: dense("wi_1")?,
            wo: dense("wo")?,
        })
    }

    /// T5 does not scale its scores. `bias` is `[heads, tokens, tokens]`.
    fn forward(&self, rows: &Tensor, bias: &Tensor) -> Tensor {
        let normed = self.attention_norm.forward(rows);
        let inputs =
            self.qkv.each_ref().map(|layer| layer.forward(&normed).unflatten(1, [bias.size()[0], -1]));
        let rows = self.o.forward(&biased_attention(inputs, 1.0, Some(bias))) + rows;
        let normed = self.feed_forward_norm.forward(&rows);
        self.wo.forward(&(self.wi_0.forward(&normed).gelu("tanh") * self.wi_1.forward(&normed))) + rows
    }
}

pub struct T5 {
    shared: TokenTable,
    /// One row for each bucket of distances, on the host.
    position_bias: Tensor,
    blocks: Blocks<Block>,
    final_layer_norm: RmsNorm,
    placement: Placement,
}

impl T5 {
    pub fn load(loader: Loader, config: &T5Config, resident_bytes: u64) -> Result<Self> {
        let eps = config.layer_norm_epsilon;
        let load_block = Box::new(move |loader: Loader| Block::load(loader, eps));
        Ok(Self {
            shared: TokenTable::open(&loader, "shared.weight")?,
            position_bias: loader
                .child(T5Config::POSITION_BIAS)
                .dense("weight")?
                .stored
                .to_device(Device::Cpu),
            blocks: Blocks::load(&loader, "encoder.block", config.num_layers, resident_bytes, load_block)?,
            final_layer_norm: RmsNorm::load(loader.child("encoder.final_layer_norm"), eps)?,
            placement: loader.placement,
        })
    }

    /// The last hidden states, with one row for each token. As in FLUX.1's pipeline, padding is not masked.
    pub fn encode(&self, ids: &[u32]) -> Result<Tensor> {
        let tokens = ids.len() as i64;
        let buckets = Tensor::from_slice(&Vec::from_iter((1 - tokens..tokens).map(T5Config::bucket)));
        // A query's biases are a window of those for all offsets, which moves back by one for each later query.
        let by_offset = self.placement.put(&self.position_bias.index_select(0, &buckets).tr().contiguous());
        let (bias, mut rows) = (by_offset.unfold(1, tokens, 1).flip(1), self.shared.rows(ids)?);
        self.blocks.for_each(|block| rows = block.forward(&rows, &bias))?;
        Ok(self.final_layer_norm.forward(&rows))
    }
}
