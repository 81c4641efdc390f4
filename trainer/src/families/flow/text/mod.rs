//! Encodes prompts as each family's pipeline in diffusers does.

mod blocks;
mod conditioner;
mod qwen;
mod t5;

use anyhow::Result;
use conditioner::Conditioner;
use coord_model::families::flow::text::{MAX_TOKENS, SYSTEM_PROMPT_TOKENS, TextConfig};
use coord_model::families::flow::transformer::ZImageConfig;
use coord_model::families::flow::{FlowModel, Kind};
use coord_model::{Component, Model};
use qwen::Qwen;
pub use t5::T5;
use tch::Tensor;

use crate::families::sd::clip::{Clip, OutputLayer};
use crate::family::{Loaders, Named, TextEncoder};
use crate::nn::Plain;

/// The hidden states: `[prompts, tokens, width]`.
pub(super) const STATES: &str = "states";
/// FLUX.1 only: CLIP's pooled output, with one row for each prompt.
pub(super) const POOLED: &str = "pooled";
/// Z-Image only: `[prompts, tokens, 1]`, with 1 where the transformer puts its padding token.
pub(super) const PADDING: &str = "padding";

enum Encoders {
    Qwen { qwen: Qwen, conditioner: Option<Box<Conditioner>> },
    ClipAndT5 { clip: Box<Clip>, clip_tokens: usize, t5: T5 },
}

struct FlowText {
    kind: Kind,
    encoders: Encoders,
    /// Qwen's padding token, or CLIP's end token.
    end_token: u32,
}

pub(super) fn load(model: &Model, flow: &FlowModel, loaders: Loaders) -> Result<Box<dyn TextEncoder>> {
    let loader = |component| {
        let mut loader = loaders(component).streamed(None);
        loader.placement.rounding = model.spec.rounding(component, loader.placement.rounding);
        loader
    };
    let resident_bytes = loaders(Component::TextEncoder).placement.resident_text_bytes;
    let encoders = match &flow.text {
        TextConfig::Qwen { model, states, conditioner } => Encoders::Qwen {
            conditioner: conditioner
                .as_ref()
                .map(|config| Conditioner::load(loader(Component::TextConditioner), config).map(Box::new))
                .transpose()?,
            qwen: Qwen::load(loader(Component::TextEncoder), model, states, resident_bytes)?,
        },
        TextConfig::ClipAndT5 { clip, t5 } => {
            let last_layer = OutputLayer { skipped_layers: 0, applies_final_norm: true };
            Encoders::ClipAndT5 {
                clip_tokens: clip.max_position_embeddings as usize,
                clip: Clip::load(loader(Component::TextEncoder), clip, last_layer)?.into(),
                t5: T5::load(loader(Component::TextEncoder2), t5, resident_bytes)?,
            }
        }
    };
    Ok(Box::new(FlowText { kind: flow.kind, encoders, end_token: model.tokenizer.end_token() }))
}

/// Appends rows of `value` until there are `length`.
fn padded(states: &Tensor, length: usize, value: f64) -> Tensor {
    states.pad([0, 0, 0, (length as i64 - states.size()[0]).max(0)], "constant", value)
}

impl FlowText {
    /// Each tensor of one prompt, without a dimension for the batch.
    fn encode_one(&self, ids: &[u32]) -> Result<Vec<(&'static str, Tensor)>> {
        let qwen = match &self.encoders {
            Encoders::ClipAndT5 { clip, clip_tokens, t5 } => {
                let (clip_ids, t5_ids) = ids.split_at(*clip_tokens);
                let end = clip_ids.iter().position(|&id| id == self.end_token).unwrap_or(0);
                let clip_ids = clip.indices(clip_ids.iter().map(|&id| id as usize));
                let (pooled, _) = clip.forward(&mut Plain, &clip_ids, &clip.indices([end]), None);
                return Ok(vec![(STATES, t5.encode(t5_ids)?), (POOLED, pooled.squeeze_dim(0))]);
            }
            Encoders::Qwen { qwen, conditioner: Some(conditioner) } => {
                let (qwen_ids, t5_ids) = ids[1..].split_at(ids[0] as usize);
                // An empty prompt has no token in Qwen, and the pipeline gives it one state of zeros.
                let states = if qwen_ids.is_empty() {
                    qwen.encode(&[0], 1)?.zeros_like()
                } else {
                    qwen.encode(qwen_ids, qwen_ids.len())?
                };
                return Ok(vec![(STATES, padded(&conditioner.forward(&states, t5_ids), MAX_TOKENS, 0.0))]);
            }
            Encoders::Qwen { qwen, conditioner: None } => qwen,
        };
        // klein's transformer reads the padded positions too, so their states matter.
        let length = if self.kind == Kind::Klein { MAX_TOKENS } else { ids.len() };
        let states = qwen.encode(&[ids, &vec![self.end_token; length - ids.len()]].concat(), ids.len())?;
        Ok(match self.kind {
            Kind::ZImage => {
                let length = length.next_multiple_of(ZImageConfig::TOKEN_MULTIPLE);
                let padding = padded(&states.narrow(1, 0, 1).zeros_like(), length, 1.0);
                vec![(STATES, padded(&states, length, 0.0)), (PADDING, padding)]
            }
            Kind::QwenImage | Kind::Krea2 => {
                vec![(STATES, states.slice(0, SYSTEM_PROMPT_TOKENS as i64, None, 1))]
            }
            _ => vec![(STATES, states)],
        })
    }
}

impl TextEncoder for FlowText {
    fn inputs(&self, prompts: &[&[u32]], _: bool) -> Result<Named> {
        let encoded = prompts.iter().map(|ids| self.encode_one(ids)).collect::<Result<Vec<_>>>()?;
        let stacked = |(position, (name, _)): (usize, &(&str, _))| {
            (
                name.to_string(),
                Tensor::stack(&Vec::from_iter(encoded.iter().map(|tensors| &tensors[position].1)), 0),
            )
        };
        Ok(encoded.iter().take(1).flatten().enumerate().map(stacked).collect())
    }
}
