//! Anima's transformer, which is that of Cosmos-Predict2 (NVIDIA, 2025) given one frame: diffusers'
//! `CosmosTransformer3DModel`. The image attends to itself and then to the text.

use anyhow::Result;
use coord_model::families::flow::transformer::AnimaConfig;
use tch::Tensor;

use super::parts::{
    Activation, Grid, HeadNorms, Mlp, PATCHES, PatchOrder, TIME, TURNS, attention, fused, load_list,
};
use crate::families::flow::text::STATES;
use crate::family::{Conditioning, Denoiser, Named, NoisyBatch, named};
use crate::nn::layers::{Linear, sinusoidal_embedding};
use crate::nn::norms::{RmsNorm, modulated_layer_norm, modulations};
use crate::nn::rotary::{Axis, Pairing, Rotary};
use crate::nn::{AttentionKernel, BlockRunner, Loader, Placement};
use crate::watchdog;

/// The epsilon of the head norms, which is the default of diffusers' `Attention`.
const HEAD_NORM_EPS: f64 = 1e-5;

/// A low-rank projection of the time embedding, added to the shifts, scales and gates that all layers share.
struct Modulation([Linear; 2]);

impl Modulation {
    fn load(loader: Loader) -> Result<Self> {
        Ok(Self([Linear::load(loader.child("linear_1"))?, Linear::load(loader.child("linear_2"))?]))
    }

    fn forward<const N: usize>(&self, [time, shared]: [&Tensor; 2]) -> [Tensor; N] {
        let own = self.0[1].forward(&self.0[0].forward(time));
        modulations(&(shared.narrow(1, 0, own.size()[1]) + own))
    }

    /// Adds the gated output of `layer`, which gets `x` after the modulated norm.
    fn residual(&self, x: &Tensor, time: [&Tensor; 2], layer: impl Fn(Tensor) -> Tensor) -> Tensor {
        let [shift, scale, gate] = self.forward(time);
        x.addcmul(&layer(modulated_layer_norm(x, &scale, Some(&shift))), &gate)
    }
}

struct Block {
    modulations: [Modulation; 3],
    qkv: Linear,
    cross_query: Linear,
    cross_key_and_value: Linear,
    /// Those of the self-attention, and of the cross-attention.
    head_norms: [HeadNorms; 2],
    to_out: [Linear; 2],
    ff: Mlp,
    kernel: AttentionKernel,
}

impl Block {
    fn load(loader: &Loader, config: &AnimaConfig) -> Result<Self> {
        let (own, cross) = (loader.child("attn1"), loader.child("attn2"));
        let modulation = |name| Modulation::load(loader.child(name));
        let head_norms = |attention| {
            HeadNorms::load(attention, ["norm_q", "norm_k"], config.attention_head_dim, HEAD_NORM_EPS)
        };
        Ok(Self {
            modulations: [modulation("norm1")?, modulation("norm2")?, modulation("norm3")?],
            qkv: fused(&own, &["to_q", "to_k", "to_v"])?,
            cross_query: Linear::load(cross.child("to_q"))?,
            cross_key_and_value: fused(&cross, &["to_k", "to_v"])?,
            head_norms: [head_norms(&own)?, head_norms(&cross)?],
            to_out: [Linear::load(own.child("to_out.0"))?, Linear::load(cross.child("to_out.0"))?],
            ff: Mlp::load(&loader.child("ff.net"), &["0.proj"], Activation::Gelu, "2")?,
            kernel: loader.placement.attention,
        })
    }

    fn forward(&self, x: &Tensor, text: &Tensor, time: [&Tensor; 2], rotary: &Rotary) -> Tensor {
        let attend = |which: usize, projected: Vec<Tensor>, rotary| {
            self.to_out[which].forward(&attention(
                self.head_norms[which].split(&projected),
                rotary,
                self.kernel,
            ))
        };
        let x = self.modulations[0]
            .residual(x, time, |normed| attend(0, self.qkv.forward(&normed).chunk(3, 2), Some(rotary)));
        let x = self.modulations[1].residual(&x, time, |normed| {
            let query = self.cross_query.forward(&normed);
            attend(
                1,
                [query].into_iter().chain(self.cross_key_and_value.forward(text).chunk(2, 2)).collect(),
                None,
            )
        });
        self.modulations[2].residual(&x, time, |normed| self.ff.forward(&normed))
    }
}

pub struct Anima {
    patch_embed: Linear,
    t_embedder: Mlp,
    time_norm: RmsNorm,
    transformer_blocks: Vec<(Block, bool)>,
    norm_out: Modulation,
    proj_out: Linear,
    embedders_train: bool,
    config: AnimaConfig,
    placement: Placement,
}

impl Anima {
    pub fn load(loader: Loader, config: &AnimaConfig) -> Result<Self> {
        Ok(Self {
            patch_embed: Linear::load(loader.child("patch_embed.proj"))?,
            t_embedder: Mlp::load(
                &loader.child("time_embed.t_embedder"),
                &["linear_1"],
                Activation::Silu,
                "linear_2",
            )?,
            time_norm: RmsNorm::load(loader.child("time_embed.norm"), 1e-6)?,
            transformer_blocks: load_list(&loader, "transformer_blocks", config.num_layers, |block| {
                Block::load(block, config)
            })?,
            norm_out: Modulation::load(loader.child("norm_out"))?,
            proj_out: Linear::load(loader.child("proj_out"))?,
            embedders_train: loader.child("time_embed").trains(),
            config: config.clone(),
            placement: loader.placement,
        })
    }

    /// A third of each head goes to the rows and a third to the columns. Their bases are stretched by NTK scaling.
    fn rotary(&self, grid: Grid) -> Rotary {
        let spatial = self.config.attention_head_dim / 6 * 2;
        let axis = |(values, scale): (u32, f64)| Axis {
            values,
            theta: 10_000.0 * scale.powf(f64::from(values) / f64::from(values - 2)),
        };
        let sizes = [self.config.attention_head_dim - 2 * spatial, spatial, spatial];
        let axes = Vec::from_iter(sizes.into_iter().zip(self.config.rope_scale).map(axis));
        let positions = Vec::from_iter(grid.cells().map(|(row, column)| [0, row, column]));
        Rotary::new(&axes, &positions, Pairing::Halves, self.placement.device)
    }
}

impl Denoiser for Anima {
    /// Anima embeds the noise level itself, where the other families embed 1000 times it.
    fn inputs(&self, batch: NoisyBatch, _: &Named) -> Named {
        let grid = Grid::of(batch.latents);
        let sigmas = Vec::from_iter(batch.timesteps.iter().map(|timestep| timestep / 1000.0));
        // The last channel is a padding mask, which is zero for a whole image.
        let patches = grid.to_patches(batch.latents, PatchOrder::ChannelsFirst).constant_pad_nd([0, 4]);
        named([
            (TIME, self.placement.put(&sinusoidal_embedding(&sigmas, self.config.width()))),
            (PATCHES, self.placement.put(&patches)),
            (TURNS, self.rotary(grid).into_turns()),
        ])
    }

    fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        inputs: &Named,
        text: &Conditioning,
    ) -> Tensor {
        let ((grid, patches), trains) = (Grid::with_tokens(&inputs[PATCHES]), self.embedders_train);
        let time =
            runner.block(trains, [&inputs[TIME]], |[features]| self.time_norm.forward(features).silu());
        let shared = runner.block(trains, [&inputs[TIME]], |[features]| self.t_embedder.forward(features));
        let mut x = runner.block(trains, [&patches], |[patches]| self.patch_embed.forward(patches));

        let rotary = Rotary::from_turns(&inputs[TURNS], Pairing::Halves);
        for (block, trains) in &self.transformer_blocks {
            let rotary = rotary.clone();
            x = runner.block(*trains, [&x, &text[STATES], &time, &shared], move |[x, text, time, shared]| {
                block.forward(x, text, [time, shared], &rotary)
            });
            watchdog::mark_progress();
        }

        let [shift, scale] = self.norm_out.forward([&time, &shared]);
        grid.to_latents(
            &self.proj_out.forward(&modulated_layer_norm(&x, &scale, Some(&shift))),
            PatchOrder::ChannelsLast,
        )
    }
}
