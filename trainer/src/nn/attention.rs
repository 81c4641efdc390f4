//! Multi-head attention (Vaswani et al., 2017).

use anyhow::Result;
use coord_model::resources::ATTENTION_CHUNK;
use tch::Tensor;

use super::hypernetwork::Mlp;
use super::layers::Linear;
use super::loader::Loader;
use crate::torch::{chunked_attention, onednn};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttentionKernel {
    /// `scaled_dot_product_attention`, which on some GPUs materializes the whole score matrix.
    Fused,
    /// Processes the queries in chunks, so only some scores exist at once (Rabe and Staats, 2021).
    Chunked,
}

/// Computes attention over `[batch, heads, tokens, head_dim]` queries, keys and values.
pub fn attend(kernel: AttentionKernel, inputs: &[Tensor; 3], causal: bool) -> Tensor {
    // Only the text encoder is causal, and its 77 tokens need no chunking.
    if causal {
        return fused_attention(inputs, true);
    } else if kernel == AttentionKernel::Fused {
        return onednn::attention(inputs).unwrap_or_else(|| fused_attention(inputs, false));
    }
    let scores_per_query: i64 = inputs[1].size()[..3].iter().product();
    chunked_attention(inputs, ATTENTION_CHUNK as i64 / scores_per_query)
}

pub fn fused_attention([query, key, value]: &[Tensor; 3], causal: bool) -> Tensor {
    Tensor::scaled_dot_product_attention(query, key, value, None::<&Tensor>, 0.0, causal, None, false)
}

/// The query, key and value projections. Frozen ones that share an input are fused.
enum Projections {
    FusedQkv(Linear),
    FusedKv { to_q: Linear, to_kv: Linear },
    Separate { layers: Box<[Linear; 3]>, hypernetwork: Option<[Mlp; 2]> },
}

pub struct Attention {
    projections: Projections,
    to_out: Linear,
    pub trains: bool,
    heads: i64,
    causal: bool,
    kernel: AttentionKernel,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AttentionKind {
    SelfAttention,
    CrossAttention,
    Causal,
}

impl Attention {
    pub fn load(loader: Loader, heads: u32, kind: AttentionKind) -> Result<Self> {
        let causal = kind == AttentionKind::Causal;
        let names = if causal {
            ["q_proj", "k_proj", "v_proj", "out_proj"]
        } else {
            ["to_q", "to_k", "to_v", "to_out.0"]
        };
        let ([q, k, v, out], hypernetwork) =
            (names.map(|name| loader.child(name)), loader.hypernetwork(names[1])?);
        let (trains, kernel) = (loader.trains() || hypernetwork.is_some(), loader.placement.attention);
        let projections = if hypernetwork.is_some() || q.parameter("weight").is_some() {
            Projections::Separate {
                layers: [Linear::load(q)?, Linear::load(k)?, Linear::load(v)?].into(),
                hypernetwork,
            }
        } else if kind == AttentionKind::CrossAttention {
            Projections::FusedKv { to_q: Linear::load(q)?, to_kv: Linear::join(&[k, v])? }
        } else {
            Projections::FusedQkv(Linear::join(&[q, k, v])?)
        };
        Ok(Self { projections, to_out: Linear::load(out)?, heads: heads.into(), causal, kernel, trains })
    }

    /// Both inputs are `[batch * tokens, features]`.
    pub fn forward(&self, rows: &Tensor, context: &Tensor, batch: i64) -> Tensor {
        let (heads, width) = (self.heads, rows.size()[1]);
        let split_heads = |projected: Tensor| projected.view([batch, -1, heads, width / heads]);
        let split_fused =
            |projected: Tensor, count| projected.view([batch, -1, count, heads, width / heads]).unbind(2);
        let inputs = match &self.projections {
            Projections::FusedQkv(to_qkv) => split_fused(to_qkv.forward(rows), 3),
            Projections::FusedKv { to_q, to_kv } => [split_heads(to_q.forward(rows))]
                .into_iter()
                .chain(split_fused(to_kv.forward(context), 2))
                .collect(),
            Projections::Separate { layers, hypernetwork } => {
                let [keys, values] = [0, 1].map(|index| match hypernetwork {
                    Some(mlps) => mlps[index].forward(context),
                    None => context.shallow_clone(),
                });
                layers
                    .iter()
                    .zip([rows, &keys, &values])
                    .map(|(layer, rows)| split_heads(layer.forward(rows)))
                    .collect()
            }
        };
        let attended = attend(self.kernel, &[0, 1, 2].map(|part| inputs[part].transpose(1, 2)), self.causal);
        self.to_out.forward(&attended.transpose(1, 2).reshape([-1, width]))
    }
}
