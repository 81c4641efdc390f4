//! FLUX.1, FLUX.2 klein and Qwen-Image. In a double block the text and the image have separate weights and attend
//! jointly (Esser et al., 2024). In a single block they share weights, and attention and the feed-forward layer run in
//! parallel (Dehghani et al., 2023). Between blocks they are one sequence, with the text first.

use anyhow::Result;
use coord_model::families::flow::Kind;
use coord_model::families::flow::transformer::{JointConfig, TIME_FEATURES};
use tch::Tensor;

use super::parts::{
    Activation, Grid, HeadNorms, Mlp, PATCHES, PatchOrder, TIME, TURNS, attention, fused, load_list,
};
use crate::families::flow::text::{POOLED, STATES};
use crate::family::{Conditioning, Denoiser, Named, NoisyBatch, named};
use crate::nn::layers::{Linear, sinusoidal_embedding};
use crate::nn::norms::{RmsNorm, modulated_layer_norm, modulations};
use crate::nn::rotary::{Axis, Pairing, Rotary};
use crate::nn::{AttentionKernel, BlockRunner, Loader, Placement};
use crate::watchdog;

const GUIDANCE: &str = "guidance";
const EPS: f64 = 1e-6;

fn activation(config: &JointConfig) -> Activation {
    if config.is_gated() { Activation::SwiGlu } else { Activation::TanhGelu }
}

fn optional_linear(loader: Loader) -> Result<Option<Linear>> {
    loader.has("weight").then(|| Linear::load(loader)).transpose()
}

fn head_norms(loader: &Loader, config: &JointConfig) -> Result<HeadNorms> {
    HeadNorms::load(loader, ["norm.query_norm", "norm.key_norm"], config.head_dim, EPS)
}

/// A block's shifts, scales and gates. klein's blocks have no layer for them, and get them as `conditioning`.
fn modulate<const N: usize>(layer: Option<&Linear>, conditioning: &Tensor) -> [Tensor; N] {
    modulations(&layer.map_or_else(|| conditioning.shallow_clone(), |layer| layer.forward(conditioning)))
}

/// The text's or the image's half of a double block.
struct Stream {
    modulation: Option<Linear>,
    qkv: Linear,
    head_norms: HeadNorms,
    proj: Linear,
    mlp: Mlp,
}

impl Stream {
    fn load(block: &Loader, name: &str, config: &JointConfig) -> Result<Self> {
        let attention = block.child(&format!("{name}_attn"));
        Ok(Self {
            modulation: optional_linear(block.child(&format!("{name}_mod.lin")))?,
            qkv: fused(&attention, if attention.has("qkv.weight") { &["qkv"] } else { &["q", "k", "v"] })?,
            head_norms: head_norms(&attention, config)?,
            proj: Linear::load(attention.child("proj"))?,
            mlp: Mlp::load(&block.child(&format!("{name}_mlp")), &["0"], activation(config), "2")?,
        })
    }
}

/// What every block of a pass needs besides its tensors.
#[derive(Clone)]
struct Sequence {
    /// The numbers of text tokens and of image tokens.
    lengths: [i64; 2],
    rotary: Rotary,
    kernel: AttentionKernel,
}

fn double_block(
    streams: &[Stream; 2],
    x: &Tensor,
    conditioning: [&Tensor; 2],
    sequence: &Sequence,
) -> Tensor {
    let inputs = x.split_with_sizes(sequence.lengths, 1);
    let modulations: [[Tensor; 6]; 2] =
        [0, 1].map(|own| modulate(streams[own].modulation.as_ref(), conditioning[own]));
    let heads = {
        let [text, image] = [0, 1].map(|own| {
            let (stream, [shift, scale, ..]) = (&streams[own], &modulations[own]);
            stream.head_norms.split(
                &stream.qkv.forward(&modulated_layer_norm(&inputs[own], scale, Some(shift))).chunk(3, 2),
            )
        });
        [0, 1, 2].map(|part| Tensor::cat(&[&text[part], &image[part]], 1))
    };
    let attended =
        attention(heads, Some(&sequence.rotary), sequence.kernel).split_with_sizes(sequence.lengths, 1);
    let outputs = [0, 1].map(|own| {
        let (stream, [_, _, attention_gate, shift, scale, mlp_gate]) = (&streams[own], &modulations[own]);
        let x = inputs[own].addcmul(&stream.proj.forward(&attended[own]), attention_gate);
        x.addcmul(&stream.mlp.forward(&modulated_layer_norm(&x, scale, Some(shift))), mlp_gate)
    });
    Tensor::cat(&outputs, 1)
}

struct SingleBlock {
    modulation: Option<Linear>,
    linear1: Linear,
    head_norms: HeadNorms,
    activation: Activation,
    linear2: Linear,
}

impl SingleBlock {
    fn load(loader: &Loader, config: &JointConfig) -> Result<Self> {
        Ok(Self {
            modulation: optional_linear(loader.child("modulation.lin"))?,
            linear1: Linear::load(loader.child("linear1"))?,
            head_norms: head_norms(loader, config)?,
            activation: activation(config),
            linear2: Linear::load(loader.child("linear2"))?,
        })
    }

    fn forward(&self, x: &Tensor, conditioning: &Tensor, sequence: &Sequence) -> Tensor {
        let [shift, scale, gate] = modulate(self.modulation.as_ref(), conditioning);
        let both = {
            let (projected, width) =
                (self.linear1.forward(&modulated_layer_norm(x, &scale, Some(&shift))), x.size()[2]);
            let parts = projected.split_with_sizes([width, width, width, projected.size()[2] - 3 * width], 2);
            let attended = attention(self.head_norms.split(&parts), Some(&sequence.rotary), sequence.kernel);
            Tensor::cat(&[attended, self.activation.apply(&parts[3])], 2)
        };
        x.addcmul(&self.linear2.forward(&both), &gate)
    }
}

pub struct Joint {
    time_in: Mlp,
    guidance_in: Option<Mlp>,
    vector_in: Option<Mlp>,
    img_in: Linear,
    /// Qwen-Image only.
    txt_norm: Option<RmsNorm>,
    txt_in: Linear,
    /// klein only: for the double blocks' text, for their image, and for the single blocks.
    shared_modulations: [Option<Linear>; 3],
    double_blocks: Vec<([Stream; 2], bool)>,
    single_blocks: Vec<(SingleBlock, bool)>,
    final_modulation: Linear,
    final_linear: Linear,
    embedders_train: bool,
    config: JointConfig,
    placement: Placement,
}

impl Joint {
    pub fn load(loader: Loader, config: &JointConfig) -> Result<Self> {
        let linear = |name| Linear::load(loader.child(name));
        let embedder = |name| Mlp::load(&loader.child(name), &["in_layer"], Activation::Silu, "out_layer");
        let shared = |name| optional_linear(loader.child(name).child("lin"));
        let streams =
            |block: &Loader| Ok([Stream::load(block, "txt", config)?, Stream::load(block, "img", config)?]);
        Ok(Self {
            time_in: embedder("time_in")?,
            guidance_in: config.has_guidance_input.then(|| embedder("guidance_in")).transpose()?,
            vector_in: config.pooled_width.map(|_| embedder("vector_in")).transpose()?,
            img_in: linear("img_in")?,
            txt_norm: loader
                .has("txt_norm.weight")
                .then(|| RmsNorm::load(loader.child("txt_norm"), EPS))
                .transpose()?,
            txt_in: linear("txt_in")?,
            shared_modulations: [
                shared("double_stream_modulation_txt")?,
                shared("double_stream_modulation_img")?,
                shared("single_stream_modulation")?,
            ],
            double_blocks: load_list(&loader, "double_blocks", config.double_blocks, streams)?,
            single_blocks: load_list(&loader, "single_blocks", config.single_blocks, |block| {
                SingleBlock::load(block, config)
            })?,
            final_modulation: linear("final_layer.adaLN_modulation.1")?,
            final_linear: linear("final_layer.linear")?,
            embedders_train: loader.child("time_in").trains(),
            config: config.clone(),
            placement: loader.placement,
        })
    }

    fn rotary(&self, grid: Grid, text_tokens: i64) -> Rotary {
        // Qwen-Image counts from the image's centre, and its text goes on along the diagonal.
        let is_centred = self.config.kind == Kind::QwenImage;
        let [top, left] =
            [grid.rows, grid.columns].map(|length| i64::from(is_centred) * (length / 2 - length));
        let text = (0..text_tokens).map(|token| match self.config.kind {
            Kind::QwenImage => [grid.rows.max(grid.columns) / 2 + token; 4],
            _ => [0, 0, 0, token],
        });
        // Only klein has the fourth axis.
        let positions =
            Vec::from_iter(text.chain(grid.cells().map(|(row, column)| [0, top + row, left + column, 0])));
        let axes = Axis::all(&self.config.rope_axes, self.config.rope_theta);
        Rotary::new(&axes, &positions, Pairing::Adjacent, self.placement.device)
    }

    /// The embedding of the timestep, the guidance scale and the pooled prompt, after SiLU.
    fn embed_vectors<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        inputs: &Named,
        text: &Conditioning,
    ) -> Tensor {
        let embedders = [
            (Some(&self.time_in), inputs.get(TIME)),
            (self.guidance_in.as_ref(), inputs.get(GUIDANCE)),
            (self.vector_in.as_ref(), text.get(POOLED)),
        ];
        let embedders = embedders.map(|(embedder, input)| embedder.zip(input.map(Tensor::shallow_clone)));
        runner.block(self.embedders_train, [], move |[]| {
            let embeddings = embedders.iter().flatten().map(|(embedder, input)| embedder.forward(input));
            embeddings.reduce(|sum, embedding| sum + embedding).unwrap_or_default().silu()
        })
    }
}

impl Denoiser for Joint {
    fn inputs(&self, batch: NoisyBatch, text: &Named) -> Named {
        let grid = Grid::of(batch.latents);
        let features = |values: &[f32]| self.placement.put(&sinusoidal_embedding(values, TIME_FEATURES));
        let guidance = || (GUIDANCE, features(&vec![1000.0 * batch.guidance; batch.timesteps.len()]));
        let always = [
            (TIME, features(batch.timesteps)),
            (PATCHES, self.placement.put(&grid.to_patches(batch.latents, PatchOrder::ChannelsFirst))),
            (TURNS, self.rotary(grid, text[STATES].size()[1]).into_turns()),
        ];
        named(always.into_iter().chain(self.guidance_in.is_some().then(guidance)))
    }

    fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        inputs: &Named,
        text: &Conditioning,
    ) -> Tensor {
        let ((grid, patches), trains) = (Grid::with_tokens(&inputs[PATCHES]), self.embedders_train);
        let (states, vector) = (&text[STATES], self.embed_vectors(runner, inputs, text));
        let [for_text, for_image, for_both] = self.shared_modulations.each_ref().map(|layer| match layer {
            Some(layer) => runner.block(trains, [&vector], |[vector]| layer.forward(vector)),
            None => vector.shallow_clone(),
        });
        let mut x = runner.block(trains, [states, &patches], |[states, patches]| {
            let states =
                self.txt_norm.as_ref().map_or_else(|| states.shallow_clone(), |norm| norm.forward(states));
            Tensor::cat(&[self.txt_in.forward(&states), self.img_in.forward(patches)], 1)
        });

        let lengths = [states.size()[1], grid.tokens()];
        let sequence = Sequence {
            lengths,
            rotary: Rotary::from_turns(&inputs[TURNS], Pairing::Adjacent),
            kernel: self.placement.attention,
        };
        for (streams, trains) in &self.double_blocks {
            let sequence = sequence.clone();
            x = runner.block(*trains, [&x, &for_text, &for_image], move |[x, for_text, for_image]| {
                double_block(streams, x, [for_text, for_image], &sequence)
            });
            watchdog::mark_progress();
        }
        for (block, trains) in &self.single_blocks {
            let sequence = sequence.clone();
            x = runner
                .block(*trains, [&x, &for_both], move |[x, for_both]| block.forward(x, for_both, &sequence));
            watchdog::mark_progress();
        }

        let [shift, scale] = modulations(&self.final_modulation.forward(&vector));
        let normed = modulated_layer_norm(&x.narrow(1, lengths[0], lengths[1]), &scale, Some(&shift));
        grid.to_latents(&self.final_linear.forward(&normed), PatchOrder::ChannelsFirst)
    }
}
