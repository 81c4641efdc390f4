//! Encodes prompts into the UNet's conditioning, with one CLIP text encoder or SDXL's two.

use anyhow::Result;
use coord_job::settings::Train;
use coord_model::Component;
use coord_model::families::sd::{Architecture, Version};
use tch::{Device, Tensor};

use super::clip::{Clip, OutputLayer};
use crate::family::{Conditioning, Loaders, TextEncoder};
use crate::nn::BlockRunner;
use crate::torch::upload;

/// The hidden states: one row per token of each prompt.
pub(super) const CONTEXT: &str = "context";
/// The pooled output, for SDXL only: one row per prompt.
pub(super) const POOLED: &str = "pooled";

pub(super) struct ClipEncoders {
    encoders: Vec<Clip>,
    eos_token: u32,
    positions: usize,
    is_weighted: bool,
    device: Device,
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
            device: loader(Component::TextEncoder).placement.device,
        })
    }
}

impl TextEncoder for ClipEncoders {
    fn encode<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        prompts: &[&[u32]],
        may_share: bool,
    ) -> Result<Conditioning> {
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
        let on_device = |rows: Vec<usize>| {
            upload(&Tensor::from_slice(&Vec::from_iter(rows.into_iter().map(|row| row as i64))), self.device)
        };
        let kept = on_device(
            order
                .iter()
                .flat_map(|prompt_index| {
                    (0..length).filter(is_kept).map(move |index| prompt_index * length + index)
                })
                .collect(),
        );

        let (mut context, mut pooled) = (None, None);
        for (number, encoder) in self.encoders.iter().enumerate() {
            let ids: Vec<_> =
                distinct.iter().flat_map(|prompt| &prompt[number * length..][..length]).copied().collect();
            let eos_position = |prompt_index: &usize| {
                prompt_index * length
                    + ids[prompt_index * length..].iter().position(|&id| id == self.eos_token).unwrap_or(0)
            };
            let mut states;
            (states, pooled) = encoder.forward(runner, &ids, kept.shallow_clone(), || {
                on_device(order.iter().map(eos_position).collect())
            });
            if self.is_weighted {
                // As in kohya's trainer, the states are not scaled back to their former mean.
                let first = (self.encoders.len() + number) * length;
                let of_prompt = |prompt: &&[u32]| {
                    Vec::from_iter((0..length).filter(is_kept).map(|at| f32::from_bits(prompt[first + at])))
                };
                let weights =
                    Tensor::from_slice(&Vec::from_iter(prompts.iter().flat_map(of_prompt))).view([-1, 1]);
                let weights = upload(&weights.to_kind(states.kind()), self.device);
                states = runner.block(false, [&states, &weights], |[states, weights]| states * weights);
            }
            context = Some(match context {
                Some(first) => runner.block(false, [&first, &states], |both| Tensor::cat(&both, 1)),
                None => states,
            });
        }
        let named = [(CONTEXT, context), (POOLED, pooled)];
        Ok(named.into_iter().filter_map(|(name, tensor)| Some((name.into(), tensor?))).collect())
    }
}
