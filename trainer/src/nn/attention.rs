use anyhow::Result;
use coord_model::resources::ATTENTION_CHUNK;
use tch::Tensor;

use super::hypernetwork::Mlp;
use super::layers::Linear;
use super::loader::Loader;
use crate::torch::chunked_attention;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttentionKernel {
    /// libtorch's choice, which on some cards is to hold the whole score matrix.
    Fused,
    Chunked,
}

/// Attention over `[batch, heads, tokens, features]`.
pub fn attend(kernel: AttentionKernel, inputs: &[Tensor; 3], causal: bool) -> Tensor {
    let [query, key, value] = inputs;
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
    chunked_attention(inputs, ATTENTION_CHUNK as i64 / scores_per_query)
}

/// The layers that make queries, keys and values. Frozen ones of the same input run as one.
enum Inputs {
    Own(Linear),
    Cross { to_q: Linear, to_kv: Linear },
    Apart { layers: Box<[Linear; 3]>, hypernetwork: Option<[Mlp; 2]> },
}

pub struct Attention {
    inputs: Inputs,
    to_out: Linear,
    pub trains: bool,
    heads: i64,
    causal: bool,
    kernel: AttentionKernel,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Attending {
    Itself,
    Context,
    EarlierTokens,
}

impl Attention {
    pub fn load(at: Loader, heads: u32, attending: Attending) -> Result<Self> {
        let causal = attending == Attending::EarlierTokens;
        let names = if causal {
            ["q_proj", "k_proj", "v_proj", "out_proj"]
        } else {
            ["to_q", "to_k", "to_v", "to_out.0"]
        };
        let ([q, k, v, out], hypernetwork) = (names.map(|name| at.at(name)), at.hypernetwork(names[1])?);
        let (trains, kernel) = (at.trains() || hypernetwork.is_some(), at.placement.attention);
        let inputs = if hypernetwork.is_some() || q.parameter("weight").is_some() {
            Inputs::Apart {
                layers: [Linear::load(q)?, Linear::load(k)?, Linear::load(v)?].into(),
                hypernetwork,
            }
        } else if attending == Attending::Context {
            Inputs::Cross { to_q: Linear::load(q)?, to_kv: Linear::join(&[k, v])? }
        } else {
            Inputs::Own(Linear::join(&[q, k, v])?)
        };
        Ok(Self { inputs, to_out: Linear::load(out)?, heads: heads.into(), causal, kernel, trains })
    }

    /// Both inputs hold the rows of `batch` sequences, one after another.
    pub fn forward(&self, rows: &Tensor, context: &Tensor, batch: i64) -> Tensor {
        let (heads, width) = (self.heads, rows.size()[1]);
        let one = |projected: Tensor| projected.view([batch, -1, heads, width / heads]);
        let several =
            |projected: Tensor, count| projected.view([batch, -1, count, heads, width / heads]).unbind(2);
        let inputs = match &self.inputs {
            Inputs::Own(to_qkv) => several(to_qkv.forward(rows), 3),
            Inputs::Cross { to_q, to_kv } => {
                [one(to_q.forward(rows))].into_iter().chain(several(to_kv.forward(context), 2)).collect()
            }
            Inputs::Apart { layers, hypernetwork } => {
                let [keys, values] = [0, 1].map(|side| match hypernetwork {
                    Some(sides) => sides[side].forward(context),
                    None => context.shallow_clone(),
                });
                layers
                    .iter()
                    .zip([rows, &keys, &values])
                    .map(|(layer, rows)| one(layer.forward(rows)))
                    .collect()
            }
        };
        let attended = attend(self.kernel, &[0, 1, 2].map(|part| inputs[part].transpose(1, 2)), self.causal);
        self.to_out.forward(&attended.transpose(1, 2).reshape([-1, width]))
    }
}
