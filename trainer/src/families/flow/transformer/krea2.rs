//! Krea 2: diffusers' `Krea2Transformer2DModel`. A few blocks fuse the text encoder's hidden states into one for each
//! token. The text and the image then pass through the rest as one sequence.

use anyhow::Result;
use coord_model::families::flow::transformer::{Krea2Config, TIME_FEATURES};
use tch::Tensor;

use super::parts::{
    Activation, Grid, HeadNorms, Mlp, PATCHES, PatchOrder, TIME, TURNS, attention, fused, load_list,
};
use crate::families::flow::text::STATES;
use crate::family::{Conditioning, Denoiser, Named, NoisyBatch, named};
use crate::nn::layers::{Linear, sinusoidal_embedding};
use crate::nn::norms::{RmsNorm, modulations};
use crate::nn::rotary::{Axis, Pairing, Rotary};
use crate::nn::weight::{BaseWeight, Dense};
use crate::nn::{AttentionKernel, BlockRunner, Loader, Placement};
use crate::watchdog;

struct Block {
    norm1: RmsNorm,
    query_and_gate: Linear,
    key_and_value: Linear,
    head_norms: HeadNorms,
    to_out: Linear,
    norm2: RmsNorm,
    ff: Mlp,
    /// What the block adds to the modulation that all blocks share. The text's own blocks have none.
    scale_shift_table: Option<Dense>,
    kernel: AttentionKernel,
}

fn modulated(norm: &RmsNorm, x: &Tensor, scale: &Tensor, shift: &Tensor) -> Tensor {
    norm.scaled(x, &(scale + 1.0)) + shift
}

impl Block {
    fn load(loader: &Loader, head_dim: u32, eps: f64) -> Result<Self> {
        let (norm, table) =
            (|name| RmsNorm::load_zero_centred(loader.child(name), eps), "scale_shift_table.weight");
        Ok(Self {
            norm1: norm("norm1")?,
            query_and_gate: fused(&loader.child("attn"), &["to_q", "to_gate"])?,
            key_and_value: fused(&loader.child("attn"), &["to_k", "to_v"])?,
            head_norms: HeadNorms {
                norms: [norm("attn.norm_q")?, norm("attn.norm_k")?],
                head_dim: head_dim.into(),
            },
            to_out: Linear::load(loader.child("attn.to_out.0"))?,
            norm2: norm("norm2")?,
            ff: Mlp::load(&loader.child("ff"), &["gate", "up"], Activation::SwiGlu, "down")?,
            scale_shift_table: loader.has(table).then(|| loader.dense(table)).transpose()?,
            kernel: loader.placement.attention,
        })
    }

    /// Attention with a sigmoid gate on its output (Qiu et al., 2025).
    fn attend(&self, normed: Tensor, rotary: Option<&Rotary>) -> Tensor {
        let (mut parts, key_and_value) =
            (self.query_and_gate.forward(&normed).chunk(2, 2), self.key_and_value.forward(&normed));
        let gate = parts.remove(1).sigmoid();
        parts.extend(key_and_value.chunk(2, 2));
        self.to_out.forward(&(attention(self.head_norms.split(&parts), rotary, self.kernel) * gate))
    }

    fn forward_text(&self, x: &Tensor) -> Tensor {
        let x = self.attend(self.norm1.forward(x), None) + x;
        self.ff.forward(&self.norm2.forward(&x)) + x
    }

    fn forward(&self, x: &Tensor, shared: &Tensor, rotary: &Rotary) -> Tensor {
        let own = self
            .scale_shift_table
            .iter()
            .fold(shared.shallow_clone(), |sum, table| sum + table.dequantize().view(-1));
        let [attention_scale, attention_shift, attention_gate, scale, shift, gate] = modulations(&own);
        let attended =
            self.attend(modulated(&self.norm1, x, &attention_scale, &attention_shift), Some(rotary));
        let x = x.addcmul(&attended, &attention_gate);
        x.addcmul(&self.ff.forward(&modulated(&self.norm2, &x, &scale, &shift)), &gate)
    }
}

pub struct Krea2 {
    img_in: Linear,
    time_embed: Mlp,
    time_mod_proj: Linear,
    layerwise_blocks: Vec<(Block, bool)>,
    projector: Linear,
    refiner_blocks: Vec<(Block, bool)>,
    txt_in: (RmsNorm, Mlp),
    transformer_blocks: Vec<(Block, bool)>,
    final_table: Dense,
    final_norm: RmsNorm,
    final_linear: Linear,
    embedders_train: bool,
    config: Krea2Config,
    placement: Placement,
}

impl Krea2 {
    pub fn load(loader: Loader, config: &Krea2Config) -> Result<Self> {
        let (linear, eps) = (|name| Linear::load(loader.child(name)), config.norm_eps);
        let norm = |name| RmsNorm::load_zero_centred(loader.child(name), eps);
        let mlp = |name| Mlp::load(&loader.child(name), &["linear_1"], Activation::TanhGelu, "linear_2");
        let blocks = |list, count, head_dim| {
            load_list(&loader, list, count, |block| Block::load(block, head_dim, eps))
        };
        let text_head_dim = config.text_hidden_dim / config.text_num_attention_heads;
        Ok(Self {
            img_in: linear("img_in")?,
            time_embed: mlp("time_embed")?,
            time_mod_proj: linear("time_mod_proj")?,
            layerwise_blocks: blocks(
                "text_fusion.layerwise_blocks",
                config.num_layerwise_text_blocks,
                text_head_dim,
            )?,
            projector: linear("text_fusion.projector")?,
            refiner_blocks: blocks(
                "text_fusion.refiner_blocks",
                config.num_refiner_text_blocks,
                text_head_dim,
            )?,
            txt_in: (norm("txt_in.norm")?, mlp("txt_in")?),
            transformer_blocks: blocks("transformer_blocks", config.num_layers, config.attention_head_dim)?,
            final_table: loader.dense("final_layer.scale_shift_table.weight")?,
            final_norm: norm("final_layer.norm")?,
            final_linear: linear("final_layer.linear")?,
            embedders_train: loader.child("time_embed").trains(),
            config: config.clone(),
            placement: loader.placement,
        })
    }

    /// Each token's hidden states attend to each other, and a weighted sum of them then to the other tokens'.
    fn fuse_text<'a>(&'a self, runner: &mut dyn BlockRunner<'a>, states: &Tensor) -> Tensor {
        let run = |runner: &mut dyn BlockRunner<'a>, blocks: &'a [(Block, bool)], x: Tensor| {
            blocks
                .iter()
                .fold(x, |x, (block, trains)| runner.block(*trains, [&x], |[x]| block.forward_text(x)))
        };
        let (batch, width) = (states.size()[0], i64::from(self.config.text_hidden_dim));
        let by_token = run(
            runner,
            &self.layerwise_blocks,
            states.reshape([-1, self.config.num_text_layers.into(), width]),
        );
        let summed = runner.block(self.embedders_train, [&by_token], move |[by_token]| {
            self.projector.forward(&by_token.transpose(1, 2)).view([batch, -1, width])
        });
        run(runner, &self.refiner_blocks, summed)
    }
}

impl Denoiser for Krea2 {
    fn inputs(&self, batch: NoisyBatch, text: &Named) -> Named {
        let (grid, axes) =
            (Grid::of(batch.latents), Axis::all(&self.config.axes_dims_rope, self.config.rope_theta));
        let positions = (0..text[STATES].size()[1])
            .map(|_| [0; 3])
            .chain(grid.cells().map(|(row, column)| [0, row, column]));
        let rotary = Rotary::new(&axes, &Vec::from_iter(positions), Pairing::Adjacent, self.placement.device);
        named([
            (TIME, self.placement.put(&sinusoidal_embedding(batch.timesteps, TIME_FEATURES))),
            (PATCHES, self.placement.put(&grid.to_patches(batch.latents, PatchOrder::ChannelsFirst))),
            (TURNS, rotary.into_turns()),
        ])
    }

    fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        inputs: &Named,
        text: &Conditioning,
    ) -> Tensor {
        let ((grid, patches), trains) = (Grid::with_tokens(&inputs[PATCHES]), self.embedders_train);
        let time = runner.block(trains, [&inputs[TIME]], |[features]| self.time_embed.forward(features));
        let shared = runner.block(trains, [&time], |[time]| self.time_mod_proj.forward(&time.gelu("tanh")));
        let fused_text = self.fuse_text(runner, &text[STATES]);
        let mut x = runner.block(trains, [&fused_text, &patches], |[fused_text, patches]| {
            Tensor::cat(
                &[self.txt_in.1.forward(&self.txt_in.0.forward(fused_text)), self.img_in.forward(patches)],
                1,
            )
        });

        let (text_tokens, rotary) =
            (fused_text.size()[1], Rotary::from_turns(&inputs[TURNS], Pairing::Adjacent));
        for (block, trains) in &self.transformer_blocks {
            let rotary = rotary.clone();
            x = runner.block(*trains, [&x, &shared], move |[x, shared]| block.forward(x, shared, &rotary));
            watchdog::mark_progress();
        }

        let [scale, shift] = modulations(&(time.unsqueeze(1) + self.final_table.dequantize()));
        let normed = modulated(&self.final_norm, &x.narrow(1, text_tokens, grid.tokens()), &scale, &shift);
        grid.to_latents(&self.final_linear.forward(&normed), PatchOrder::ChannelsFirst)
    }
}
