//! Z-Image (Z-Image Team, 2025): diffusers' `ZImageTransformer2DModel`. The image and the text pass through a few
//! blocks apart, and then through the rest as one sequence.

use anyhow::Result;
use coord_model::families::flow::transformer::{TIME_FEATURES, ZImageConfig};
use tch::Tensor;

use super::parts::{
    Activation, Grid, HeadNorms, Mlp, PATCHES, PatchOrder, TIME, TURNS, attention, fused, load_list,
};
use crate::families::flow::text::{PADDING, STATES};
use crate::family::{Conditioning, Denoiser, Named, NoisyBatch, named};
use crate::nn::layers::{Linear, sinusoidal_embedding};
use crate::nn::norms::{RmsNorm, modulated_layer_norm, modulations};
use crate::nn::rotary::{Axis, Pairing, Rotary};
use crate::nn::weight::{BaseWeight, Dense};
use crate::nn::{AttentionKernel, BlockRunner, Loader, Placement};
use crate::watchdog;

struct Block {
    qkv: Linear,
    head_norms: HeadNorms,
    to_out: Linear,
    feed_forward: Mlp,
    /// Before and after the attention, and before and after the feed-forward layers.
    norms: [RmsNorm; 4],
    /// The text's own blocks have none.
    modulation: Option<Linear>,
    kernel: AttentionKernel,
}

impl Block {
    fn load(loader: &Loader, config: &ZImageConfig) -> Result<Self> {
        let (attention, norm) =
            (loader.child("attention"), |name| RmsNorm::load(loader.child(name), config.norm_eps));
        let modulation = loader.child("adaLN_modulation.0");
        Ok(Self {
            qkv: fused(&attention, &["to_q", "to_k", "to_v"])?,
            head_norms: HeadNorms::load(&attention, ["norm_q", "norm_k"], config.dim / config.n_heads, 1e-5)?,
            to_out: Linear::load(attention.child("to_out.0"))?,
            feed_forward: Mlp::load(&loader.child("feed_forward"), &["w1", "w3"], Activation::SwiGlu, "w2")?,
            norms: [
                norm("attention_norm1")?,
                norm("attention_norm2")?,
                norm("ffn_norm1")?,
                norm("ffn_norm2")?,
            ],
            modulation: modulation.has("weight").then(|| Linear::load(modulation)).transpose()?,
            kernel: loader.placement.attention,
        })
    }

    fn forward(&self, x: &Tensor, time: &Tensor, rotary: &Rotary) -> Tensor {
        let scales = self.modulation.as_ref().map(|layer| {
            let [attention_scale, attention_gate, mlp_scale, mlp_gate] = modulations(&layer.forward(time));
            [attention_scale + 1.0, attention_gate.tanh(), mlp_scale + 1.0, mlp_gate.tanh()]
        });
        let norm = |number: usize, x: Tensor| match &scales {
            Some(scales) => self.norms[number].scaled(&x, &scales[number]),
            None => self.norms[number].forward(&x),
        };
        let heads = self.head_norms.split(&self.qkv.forward(&norm(0, x.shallow_clone())).chunk(3, 2));
        let x = norm(1, self.to_out.forward(&attention(heads, Some(rotary), self.kernel))) + x;
        norm(3, self.feed_forward.forward(&norm(2, x.shallow_clone()))) + x
    }
}

fn padded_tokens(grid: Grid) -> i64 {
    (grid.tokens() as usize).next_multiple_of(ZImageConfig::TOKEN_MULTIPLE) as i64
}

pub struct ZImage {
    t_embedder: Mlp,
    x_embedder: Linear,
    x_pad_token: Dense,
    cap_embedder: (RmsNorm, Linear),
    cap_pad_token: Dense,
    noise_refiner: Vec<(Block, bool)>,
    context_refiner: Vec<(Block, bool)>,
    layers: Vec<(Block, bool)>,
    final_modulation: Linear,
    final_linear: Linear,
    embedders_train: bool,
    config: ZImageConfig,
    placement: Placement,
}

impl ZImage {
    pub fn load(loader: Loader, config: &ZImageConfig) -> Result<Self> {
        let blocks = |list, count| load_list(&loader, list, count, |loader| Block::load(loader, config));
        let linear = |name| Linear::load(loader.child(name));
        Ok(Self {
            t_embedder: Mlp::load(&loader.child("t_embedder.mlp"), &["0"], Activation::Silu, "2")?,
            x_embedder: linear("x_embedder")?,
            x_pad_token: loader.dense("x_pad_token.weight")?,
            cap_embedder: (
                RmsNorm::load(loader.child("cap_embedder.0"), config.norm_eps)?,
                linear("cap_embedder.1")?,
            ),
            cap_pad_token: loader.dense("cap_pad_token.weight")?,
            noise_refiner: blocks("noise_refiner", config.n_refiner_layers)?,
            context_refiner: blocks("context_refiner", config.n_refiner_layers)?,
            layers: blocks("layers", config.n_layers)?,
            final_modulation: linear("final_layer.adaLN_modulation.1")?,
            final_linear: linear("final_layer.linear")?,
            embedders_train: loader.child("t_embedder").trains(),
            config: config.clone(),
            placement: loader.placement,
        })
    }

    /// The text counts from 1 along the first axis, and the image follows it there. The image's padding is at zero.
    fn rotary(&self, grid: Grid, text_tokens: i64) -> Rotary {
        let mut positions = Vec::from_iter(grid.cells().map(|(row, column)| [text_tokens + 1, row, column]));
        positions.resize(padded_tokens(grid) as usize, [0; 3]);
        positions.extend((1..=text_tokens).map(|position| [position, 0, 0]));
        let axes = Axis::all(&self.config.axes_dims, self.config.rope_theta);
        Rotary::new(&axes, &positions, Pairing::Adjacent, self.placement.device)
    }
}

impl Denoiser for ZImage {
    /// Z-Image's time runs from noise to the image, so it gets `1 - sigma` and its output is negated.
    fn inputs(&self, batch: NoisyBatch, text: &Named) -> Named {
        let (grid, scale) = (Grid::of(batch.latents), (self.config.t_scale / 1000.0) as f32);
        let times = Vec::from_iter(batch.timesteps.iter().map(|timestep| (1000.0 - timestep) * scale));
        named([
            (TIME, self.placement.put(&sinusoidal_embedding(&times, TIME_FEATURES))),
            (PATCHES, self.placement.put(&grid.to_patches(batch.latents, PatchOrder::ChannelsLast))),
            (TURNS, self.rotary(grid, text[STATES].size()[1]).into_turns()),
        ])
    }

    fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        inputs: &Named,
        text: &Conditioning,
    ) -> Tensor {
        let ((grid, patches), trains) = (Grid::with_tokens(&inputs[PATCHES]), self.embedders_train);
        let time = runner.block(trains, [&inputs[TIME]], |[features]| self.t_embedder.forward(features));

        let image_tokens = padded_tokens(grid);
        let image = runner.block(trains, [&patches], move |[patches]| {
            let padding =
                self.x_pad_token.dequantize().expand([grid.batch, image_tokens - grid.tokens(), -1], false);
            Tensor::cat(&[self.x_embedder.forward(patches), padding], 1)
        });
        let caption = runner.block(trains, [&text[STATES], &text[PADDING]], |[states, padding]| {
            let embedded = self.cap_embedder.1.forward(&self.cap_embedder.0.forward(states));
            self.cap_pad_token.dequantize().where_self(&padding.gt(0.5), &embedded)
        });

        let text_tokens = caption.size()[1];
        let rotary = Rotary::from_turns(&inputs[TURNS], Pairing::Adjacent);
        let run =
            |runner: &mut dyn BlockRunner<'a>, blocks: &'a [(Block, bool)], x: Tensor, rotary: Rotary| {
                blocks.iter().fold(x, |x, (block, trains)| {
                    watchdog::mark_progress();
                    let rotary = rotary.clone();
                    runner.block(*trains, [&x, &time], move |[x, time]| block.forward(x, time, &rotary))
                })
            };
        let image = run(runner, &self.noise_refiner, image, rotary.tokens(0, image_tokens));
        let caption = run(runner, &self.context_refiner, caption, rotary.tokens(image_tokens, text_tokens));
        let joined = runner.block(false, [&image, &caption], |both| Tensor::cat(&both, 1));
        let x = run(runner, &self.layers, joined, rotary).narrow(1, 0, grid.tokens());

        let [scale] = modulations(&self.final_modulation.forward(&time.silu()));
        -grid.to_latents(
            &self.final_linear.forward(&modulated_layer_norm(&x, &scale, None)),
            PatchOrder::ChannelsLast,
        )
    }
}
