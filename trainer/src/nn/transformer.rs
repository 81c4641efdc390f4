use anyhow::Result;
use tch::Tensor;

use super::attention::Attention;
use super::layers::{GroupNorm, Grouping, LayerNorm, Linear, add_rows, to_rows};
use super::loader::Loader;
use super::tape::Tape;

const LAYER_NORM_EPS: f64 = 1e-5;

/// Where the UNet attends to itself and to the prompt.
pub(super) struct Transformer {
    norm: GroupNorm,
    proj_in: Linear,
    norm1: LayerNorm,
    attn1: Attention,
    norm2: LayerNorm,
    attn2: Attention,
    norm3: LayerNorm,
    ff_in: Linear,
    ff_out: Linear,
    proj_out: Linear,
}

impl Transformer {
    pub fn load(at: Loader, grouping: Grouping, heads: u32) -> Result<Self> {
        let block = at.at("transformer_blocks.0");
        Ok(Self {
            norm: GroupNorm::load(at.at("norm"), Grouping { eps: 1e-6, ..grouping })?,
            proj_in: Linear::load(at.at("proj_in"))?,
            norm1: LayerNorm::load(block.at("norm1"), LAYER_NORM_EPS)?,
            attn1: Attention::load(block.at("attn1"), heads)?,
            norm2: LayerNorm::load(block.at("norm2"), LAYER_NORM_EPS)?,
            attn2: Attention::load(block.at("attn2"), heads)?,
            norm3: LayerNorm::load(block.at("norm3"), LAYER_NORM_EPS)?,
            ff_in: Linear::load(block.at("ff.net.0.proj"))?,
            ff_out: Linear::load(block.at("ff.net.2"))?,
            proj_out: Linear::load(at.at("proj_out"))?,
        })
    }

    pub fn forward<'a>(&'a self, tape: &mut Tape<'a>, x: &Tensor, context: &Tensor) -> Tensor {
        let batch = x.size()[0];
        let rows = tape.segment(self.attn1.trains(), [x, context], move |[x, context]| {
            let mut rows = self.proj_in.forward(&to_rows(&self.norm.forward(x)));
            let normed = self.norm1.forward(&rows);
            rows = self.attn1.forward(&normed, &normed, batch) + rows;
            self.attn2.forward(&self.norm2.forward(&rows), context, batch) + rows
        });
        tape.segment(self.ff_in.trains(), [x, &rows], |[x, rows]| {
            let halves = self.ff_in.forward(&self.norm3.forward(rows)).chunk(2, 1);
            let gated = &halves[0] * halves[1].gelu("none");
            drop(halves);
            add_rows(x, &self.proj_out.forward(&(self.ff_out.forward(&gated) + rows)))
        })
    }
}
