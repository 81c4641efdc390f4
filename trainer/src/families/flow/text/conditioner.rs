//! diffusers' `AnimaTextConditioner`: the embeddings of a caption's T5 tokens attend to each other and to Qwen's hidden
//! states. It is frozen, so its output is cached as a text encoder's is.

use anyhow::Result;
use coord_model::families::flow::text::ConditionerConfig;
use tch::{Device, Tensor};

use super::blocks::biased_attention;
use crate::nn::Loader;
use crate::nn::layers::Linear;
use crate::nn::norms::RmsNorm;
use crate::nn::rotary::Rotary;
use crate::nn::weight::BaseWeight;
use crate::torch::upload;

const EPS: f64 = 1e-6;

struct Attention {
    /// The norm of the block's input, which diffusers keeps beside the attention.
    norm: RmsNorm,
    qkv_proj: [Linear; 3],
    head_norms: [RmsNorm; 2],
    o_proj: Linear,
}

impl Attention {
    fn load(block: &Loader, name: &str) -> Result<Self> {
        let linear = |layer: &str| Linear::load(block.child(name).child(layer));
        let norm = |layer: &str| RmsNorm::load(block.child(name).child(layer), EPS);
        Ok(Self {
            norm: RmsNorm::load(block.child(&format!("norm_{name}")), EPS)?,
            qkv_proj: [linear("q_proj")?, linear("k_proj")?, linear("v_proj")?],
            head_norms: [norm("q_norm")?, norm("k_norm")?],
            o_proj: linear("o_proj")?,
        })
    }

    fn add_to(&self, rows: &Tensor, context: Option<&Tensor>, head_dim: i64, rotary: &Rotary) -> Tensor {
        let normed = self.norm.forward(rows);
        let inputs = [0, 1, 2].map(|part| {
            let source = context.filter(|_| part > 0).unwrap_or(&normed);
            let heads = self.qkv_proj[part].forward(source).unflatten(1, [-1, head_dim]);
            let turn =
                |norm: &RmsNorm| rotary.tokens(0, heads.size()[0]).apply(&norm.forward(&heads).unsqueeze(0));
            self.head_norms.get(part).map_or_else(|| heads.shallow_clone(), |norm| turn(norm).squeeze_dim(0))
        });
        self.o_proj.forward(&biased_attention(inputs, (head_dim as f64).sqrt().recip(), None)) + rows
    }
}

struct Block {
    self_attn: Attention,
    cross_attn: Attention,
    norm_mlp: RmsNorm,
    mlp: [Linear; 2],
}

pub(super) struct Conditioner {
    embed: Box<dyn BaseWeight>,
    blocks: Vec<Block>,
    out_proj: Linear,
    norm: RmsNorm,
    head_dim: u32,
    device: Device,
}

impl Conditioner {
    pub fn load(loader: Loader, config: &ConditionerConfig) -> Result<Self> {
        let block = |number| {
            let loader = loader.child(&format!("blocks.{number}"));
            Ok(Block {
                self_attn: Attention::load(&loader, "self_attn")?,
                cross_attn: Attention::load(&loader, "cross_attn")?,
                norm_mlp: RmsNorm::load(loader.child("norm_mlp"), EPS)?,
                mlp: [Linear::load(loader.child("mlp.0"))?, Linear::load(loader.child("mlp.2"))?],
            })
        };
        Ok(Self {
            embed: Loader::base_weight(std::slice::from_ref(&loader), "embed.weight")?,
            blocks: (0..config.num_layers).map(block).collect::<Result<_>>()?,
            out_proj: Linear::load(loader.child("out_proj"))?,
            norm: RmsNorm::load(loader.child("norm"), EPS)?,
            head_dim: config.model_dim / config.num_attention_heads,
            device: loader.placement.device,
        })
    }

    /// Returns one row for each of `t5_ids`.
    pub fn forward(&self, qwen_states: &Tensor, t5_ids: &[u32]) -> Tensor {
        let (tokens, head_dim) = (qwen_states.size()[0].max(t5_ids.len() as i64), self.head_dim.into());
        let rotary = Rotary::sequence(self.head_dim, 10_000.0, tokens, self.device);
        let ids = Tensor::from_slice(&Vec::from_iter(t5_ids.iter().map(|&id| i64::from(id))));
        let rows = self.blocks.iter().fold(self.embed.rows(&upload(&ids, self.device)), |rows, block| {
            let rows = block.self_attn.add_to(&rows, None, head_dim, &rotary);
            let rows = block.cross_attn.add_to(&rows, Some(qwen_states), head_dim, &rotary);
            block.mlp[1].forward(&block.mlp[0].forward(&block.norm_mlp.forward(&rows)).gelu("none")) + rows
        });
        self.norm.forward(&self.out_proj.forward(&rows))
    }
}
