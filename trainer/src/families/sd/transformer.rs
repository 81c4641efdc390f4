use anyhow::Result;
use tch::Tensor;

use crate::fused::Gate;
use crate::nn::attention::{Attention, AttentionKind};
use crate::nn::layers::{
    GroupNorm, GroupNormConfig, LAYER_NORM_EPS, LayerNorm, Linear, add_rows, gated, to_rows,
};
use crate::nn::loader::Loader;
use crate::nn::runner::BlockRunner;
use crate::watchdog;

/// diffusers' `Transformer2DModel`: self-attention, cross-attention to the prompt, and a GEGLU feed-forward layer.
pub(super) struct Transformer {
    norm: GroupNorm,
    proj_in: Linear,
    transformer_blocks: Vec<TransformerBlock>,
    proj_out: Linear,
}

struct TransformerBlock {
    norm1: LayerNorm,
    attn1: Attention,
    norm2: LayerNorm,
    attn2: Attention,
    norm3: LayerNorm,
    ff_in: Linear,
    ff_out: Linear,
}

impl TransformerBlock {
    fn load(loader: Loader, heads: u32) -> Result<Self> {
        Ok(Self {
            norm1: LayerNorm::load(loader.child("norm1"), LAYER_NORM_EPS)?,
            attn1: Attention::load(loader.child("attn1"), heads, AttentionKind::SelfAttention)?,
            norm2: LayerNorm::load(loader.child("norm2"), LAYER_NORM_EPS)?,
            attn2: Attention::load(loader.child("attn2"), heads, AttentionKind::CrossAttention)?,
            norm3: LayerNorm::load(loader.child("norm3"), LAYER_NORM_EPS)?,
            ff_in: Linear::load(loader.child("ff.net.0.proj"))?,
            ff_out: Linear::load(loader.child("ff.net.2"))?,
        })
    }

    fn attend(&self, rows: &Tensor, context: &Tensor, batch: i64) -> Tensor {
        let normed = self.norm1.forward(rows);
        let rows = self.attn1.forward(&normed, &normed, batch) + rows;
        self.attn2.forward(&self.norm2.forward(&rows), context, batch) + rows
    }

    fn feed_forward(&self, rows: &Tensor) -> Tensor {
        let projected = self.ff_in.forward(&self.norm3.forward(rows));
        let hidden = gated(&projected, Gate::GeGlu);
        drop(projected);
        self.ff_out.forward(&hidden) + rows
    }
}

impl Transformer {
    pub fn load(loader: Loader, norm_config: GroupNormConfig, heads: u32, depth: u32) -> Result<Self> {
        let block =
            |number| TransformerBlock::load(loader.child(&format!("transformer_blocks.{number}")), heads);
        Ok(Self {
            norm: GroupNorm::load(loader.child("norm"), GroupNormConfig { eps: 1e-6, ..norm_config })?,
            proj_in: Linear::load(loader.child("proj_in"))?,
            transformer_blocks: (0..depth).map(block).collect::<Result<_>>()?,
            proj_out: Linear::load(loader.child("proj_out"))?,
        })
    }

    /// Each transformer block is checkpointed as two segments. `proj_in` joins the first, and `proj_out` the last.
    pub fn forward<'a>(&'a self, runner: &mut dyn BlockRunner<'a>, x: &Tensor, context: &Tensor) -> Tensor {
        let (batch, last) = (x.size()[0], self.transformer_blocks.len() - 1);
        let mut hidden = x.shallow_clone();
        for (number, block) in self.transformer_blocks.iter().enumerate() {
            let rows =
                runner.block(block.attn1.trains, [&hidden, context], move |[hidden, context]| match number {
                    0 => block.attend(
                        &self.proj_in.forward(&to_rows(&self.norm.forward(hidden))),
                        context,
                        batch,
                    ),
                    _ => block.attend(hidden, context, batch),
                });
            hidden = match number == last {
                true => runner.block(false, [x, &rows], |[x, rows]| {
                    add_rows(x, &self.proj_out.forward(&block.feed_forward(rows)))
                }),
                false => runner.block(false, [&rows], |[rows]| block.feed_forward(rows)),
            };
            watchdog::mark_progress();
        }
        hidden
    }
}
