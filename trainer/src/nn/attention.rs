use anyhow::Result;
use coord_model::needs::ATTENTION_CHUNK;
use tch::Tensor;

use super::hypernetwork::Mlp;
use super::layers::{GroupNorm, Grouping, Linear, add_rows, to_rows};
use super::loader::Loader;
use crate::torch::chunked_attention;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttentionKernel {
    /// libtorch's choice, which on some cards is to hold the whole score matrix.
    Fused,
    Chunked,
}

/// Attention over `[batch, heads, tokens, features]`.
pub fn attend(kernel: AttentionKernel, [query, key, value]: &[Tensor; 3], causal: bool) -> Tensor {
    // Only the text encoder is causal, and its 77 tokens need no saving.
    if kernel == AttentionKernel::Fused || causal {
        return Tensor::scaled_dot_product_attention(
            query,
            key,
            value,
            None::<&Tensor>,
            0.0,
            causal,
            None,
            false,
        );
    }
    let scores_per_query: i64 = key.size()[..3].iter().product();
    // Panicking is how every tch operation fails; `torch::attempt` catches it.
    chunked_attention(query, key, value, ATTENTION_CHUNK as i64 / scores_per_query)
        .unwrap_or_else(|error| panic!("{error:?}"))
}

pub(super) struct Attention {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    to_out: Linear,
    hypernetwork: Option<[Mlp; 2]>,
    pub trains: bool,
    heads: i64,
    causal: bool,
    kernel: AttentionKernel,
}

impl Attention {
    pub fn load(at: Loader, heads: u32) -> Result<Self> {
        Self::named(at, ["to_q", "to_k", "to_v", "to_out.0"], heads, false)
    }

    pub fn load_clip(at: Loader, heads: u32) -> Result<Self> {
        Self::named(at, ["q_proj", "k_proj", "v_proj", "out_proj"], heads, true)
    }

    fn named(at: Loader, names: [&str; 4], heads: u32, causal: bool) -> Result<Self> {
        let [to_q, to_k, to_v, to_out] = names.map(|name| Linear::load(at.at(name)));
        let (to_q, to_k, to_v, to_out) = (to_q?, to_k?, to_v?, to_out?);
        let hypernetwork = at.hypernetwork(to_k.inputs())?;
        let (trains, kernel) = (at.trains() || hypernetwork.is_some(), at.placement.attention);
        Ok(Self { to_q, to_k, to_v, to_out, hypernetwork, heads: heads.into(), causal, kernel, trains })
    }

    /// Both inputs hold the rows of `batch` sequences, one after another.
    pub fn forward(&self, rows: &Tensor, context: &Tensor, batch: i64) -> Tensor {
        let width = rows.size()[1];
        let split =
            |projected: Tensor| projected.view([batch, -1, self.heads, width / self.heads]).transpose(1, 2);
        let [keys, values] = match &self.hypernetwork {
            Some([of_keys, of_values]) => {
                [self.to_k.forward(&of_keys.forward(context)), self.to_v.forward(&of_values.forward(context))]
            }
            None => [self.to_k.forward(context), self.to_v.forward(context)],
        };
        let inputs = [self.to_q.forward(rows), keys, values].map(split);
        let attended = attend(self.kernel, &inputs, self.causal);
        self.to_out.forward(&attended.transpose(1, 2).reshape([-1, width]))
    }
}

/// The VAE's attention among a picture's pixels.
pub(super) struct PixelAttention {
    group_norm: GroupNorm,
    attention: Attention,
}

impl PixelAttention {
    pub fn load(at: Loader, grouping: Grouping) -> Result<Self> {
        Ok(Self {
            group_norm: GroupNorm::load(at.at("group_norm"), grouping)?,
            attention: Attention::load(at, 1)?,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let rows = to_rows(&self.group_norm.forward(x));
        add_rows(x, &self.attention.forward(&rows, &rows, x.size()[0]))
    }
}
