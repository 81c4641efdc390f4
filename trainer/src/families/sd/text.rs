//! Encodes prompts into the UNet's conditioning, with one CLIP text encoder or SDXL's two.

use anyhow::Result;
use coord_job::settings::Train;
use coord_model::Component;
use coord_model::families::sd::{Architecture, Version};
use tch::Tensor;

use super::clip::{Clip, OutputLayer};
use crate::family::{Conditioning, Loaders, Named, TextEncoder, named};
use crate::nn::{BlockRunner, Placement};

/// The hidden states: one row per token of each prompt.
pub(super) const CONTEXT: &str = "context";
/// The pooled output, for SDXL only: one row per prompt.
pub(super) const POOLED: &str = "pooled";

/// The rows of the encoders' output that make up the context.
const KEPT: &str = "kept";

/// The names of one encoder's inputs: its token ids, the rows of its EOS tokens, and its tokens' weights.
fn input_names(encoder: usize) -> [String; 3] {
    ["ids", "eos", "weights"].map(|name| format!("{name}.{encoder}"))
}

pub(super) struct ClipEncoders {
    encoders: Vec<Clip>,
    eos_token: u32,
    positions: usize,
    is_weighted: bool,
    placement: Placement,
}

impl ClipEncoders {
    /// SDXL ignores `clip_skip`: it always uses each encoder's penultimate layer.
    pub fn load(architecture: &Architecture, eos_token: u32, train: &Train, loader: Loaders) -> Result<Self> {
        let output_layer = match architecture.version {
            Version::Sdxl => OutputLayer { skipped_layers: 1, applies_final_norm: false },
            _ => OutputLayer { skipped_layers: train.clip_skip.get() as usize - 1, applies_final_norm: true },
        };
        let encoder = |&component| Clip::load(loader(component), architecture.text(component), output_layer);
        Ok(Self {
            encoders: architecture.version.text_encoders().iter().map(encoder).collect::<Result<_>>()?,
            eos_token,
            is_weighted: train.weighted_captions,
            positions: architecture.texts[0].max_position_embeddings as usize,
            placement: loader(Component::TextEncoder).placement,
        })
    }
}

impl TextEncoder for ClipEncoders {
    fn inputs(&self, prompts: &[&[u32]], may_share: bool) -> Result<Named> {
        let mut distinct: Vec<&[u32]> = Vec::new();
        let mut prompt_index = |&prompt| {
            distinct.iter().position(|&other| may_share && other == prompt).unwrap_or_else(|| {
                distinct.push(prompt);
                distinct.len() - 1
            })
        };
        let order: Vec<_> = prompts.iter().map(&mut prompt_index).collect();
        let length = (prompts[0].len() / self.encoders.len()) >> usize::from(self.is_weighted);
        // The EOS and BOS tokens between two chunks are dropped.
        let is_kept = |&index: &usize| {
            index == 0 || index + 1 == length || (1..self.positions - 1).contains(&(index % self.positions))
        };
        let rows = |prompt_index| (0..length).filter(is_kept).map(move |index| prompt_index * length + index);
        let mut inputs = named([(KEPT, self.encoders[0].indices(order.iter().copied().flat_map(rows)))]);
        for (number, encoder) in self.encoders.iter().enumerate() {
            let [ids_name, eos_name, weights_name] = input_names(number);
            let ids: Vec<_> =
                distinct.iter().flat_map(|prompt| &prompt[number * length..][..length]).copied().collect();
            inputs.insert(ids_name, encoder.indices(ids.iter().map(|&id| id as usize)));
            if encoder.is_pooled() {
                let eos_position = |prompt_index: &usize| {
                    prompt_index * length
                        + ids[prompt_index * length..]
                            .iter()
                            .position(|&id| id == self.eos_token)
                            .unwrap_or(0)
                };
                inputs.insert(eos_name, encoder.indices(order.iter().map(eos_position)));
            }
            if self.is_weighted {
                let first = (self.encoders.len() + number) * length;
                let of_prompt = |prompt: &&[u32]| {
                    Vec::from_iter((0..length).filter(is_kept).map(|at| f32::from_bits(prompt[first + at])))
                };
                let weights = Tensor::from_slice(&Vec::from_iter(prompts.iter().flat_map(of_prompt)));
                inputs.insert(weights_name, self.placement.put(&weights.view([-1, 1])));
            }
        }
        Ok(inputs)
    }

    fn forward<'a>(&'a self, runner: &mut dyn BlockRunner<'a>, inputs: &Named) -> Conditioning {
        let (mut context, mut pooled) = (None, None);
        for (number, encoder) in self.encoders.iter().enumerate() {
            let [ids, eos, weights] = input_names(number);
            let mut states;
            (states, pooled) = encoder.forward(runner, &inputs[&ids], &inputs[KEPT], inputs.get(&eos));
            if let Some(weights) = inputs.get(&weights) {
                // As in kohya's trainer, the states are not scaled back to their former mean.
                states = runner.block(false, [&states, weights], |[states, weights]| states * weights);
            }
            context = Some(match context {
                Some(first) => runner.block(false, [&first, &states], |both| Tensor::cat(&both, 1)),
                None => states,
            });
        }
        named(
            [(CONTEXT, context), (POOLED, pooled)]
                .into_iter()
                .filter_map(|(name, tensor)| Some((name, tensor?))),
        )
    }
}
