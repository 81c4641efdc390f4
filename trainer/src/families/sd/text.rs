//! From a prompt's tokens to what the UNet is told, through one text encoder or SDXL's two.

use anyhow::Result;
use coord_model::Component;
use coord_model::families::sd::{Architecture, Version};
use tch::{Device, Tensor};

use super::clip::{Clip, Tap};
use crate::family::{Conditioning, Loaders, TextEncoder};
use crate::nn::BlockRunner;
use crate::torch::upload;

/// One row for each position of each prompt.
pub(super) const CONTEXT: &str = "context";
/// One row for each prompt, for SDXL only.
pub(super) const POOLED: &str = "pooled";

pub(super) struct ClipEncoders {
    encoders: Vec<Clip>,
    end: u32,
    positions: usize,
    device: Device,
}

impl ClipEncoders {
    /// SDXL takes no `clip_skip`: it always reads the layers before the last.
    pub fn load(architecture: &Architecture, end: u32, clip_skip: u32, loader: Loaders) -> Result<Self> {
        let tap = match architecture.version {
            Version::Sdxl => Tap { layers_left_out: 1, is_normed: false },
            _ => Tap { layers_left_out: clip_skip as usize - 1, is_normed: true },
        };
        let encoder = |&component| Clip::load(loader(component), architecture.text(component), tap);
        Ok(Self {
            encoders: architecture.version.text_encoders().iter().map(encoder).collect::<Result<_>>()?,
            end,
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
    ) -> Conditioning {
        let mut distinct: Vec<&[u32]> = Vec::new();
        let mut place = |&prompt| {
            distinct.iter().position(|&other| may_share && other == prompt).unwrap_or_else(|| {
                distinct.push(prompt);
                distinct.len() - 1
            })
        };
        let order: Vec<_> = prompts.iter().map(&mut place).collect();
        let length = prompts[0].len() / self.encoders.len();
        // Of the marks between two chunks, neither is kept.
        let is_kept = |&at: &usize| {
            at == 0 || at + 1 == length || (1..self.positions - 1).contains(&(at % self.positions))
        };
        let on_device = |rows: Vec<usize>| {
            upload(&Tensor::from_slice(&Vec::from_iter(rows.into_iter().map(|row| row as i64))), self.device)
        };
        let kept = on_device(
            order
                .iter()
                .flat_map(|place| (0..length).filter(is_kept).map(move |at| place * length + at))
                .collect(),
        );

        let (mut context, mut pooled) = (None, None);
        for (number, encoder) in self.encoders.iter().enumerate() {
            let ids: Vec<_> =
                distinct.iter().flat_map(|prompt| &prompt[number * length..][..length]).copied().collect();
            let first_end = |place: &usize| {
                place * length + ids[place * length..].iter().position(|&id| id == self.end).unwrap_or(0)
            };
            let states;
            (states, pooled) = encoder.forward(runner, &ids, kept.shallow_clone(), || {
                on_device(order.iter().map(first_end).collect())
            });
            context = Some(match context {
                Some(first) => runner.block(false, [&first, &states], |both| Tensor::cat(&both, 1)),
                None => states,
            });
        }
        [(CONTEXT, context), (POOLED, pooled)]
            .into_iter()
            .filter_map(|(name, own)| Some((name.into(), own?)))
            .collect()
    }
}
