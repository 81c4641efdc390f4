//! Each family's text encoders, and which of their hidden states its pipeline in diffusers reads.

pub(crate) mod conditioner;
mod qwen;
mod t5;
mod tokenizer;

pub use conditioner::ConditionerConfig;
pub use qwen::QwenConfig;
use serde_json::{Value, json};
pub use t5::T5Config;
pub(super) use tokenizer::read as read_tokenizer;
pub use tokenizer::{MAX_TOKENS, SYSTEM_PROMPT_TOKENS};

use super::Kind;
use super::names::NamedLayer;
use super::shapes::Shapes;
use crate::config::read;
use crate::families::sd::config::TextConfig as ClipConfig;
use crate::stored::{Index, TensorError};
use crate::{Component, ModelError, ModelFiles};

#[derive(Clone, Debug, PartialEq)]
pub enum TextConfig {
    /// State `k` is the output of `k` blocks. Only the last block's passes the final norm.
    Qwen {
        model: QwenConfig,
        states: Vec<u32>,
        conditioner: Option<ConditionerConfig>,
    },
    ClipAndT5 {
        clip: ClipConfig,
        t5: T5Config,
    },
}

impl TextConfig {
    /// `None` if the encoder is not of the family's kind. `krea_states` come from the pipeline's config.
    pub(super) fn read(
        files: &ModelFiles,
        kind: Kind,
        krea_states: Option<Vec<u32>>,
    ) -> Result<Option<Self>, ModelError> {
        let file = Component::TextEncoder.config();
        if kind == Kind::Flux1 {
            let clip = ClipConfig { projection_dim: None, ..read(files, file)? };
            return Ok(Some(Self::ClipAndT5 { clip, t5: read(files, Component::TextEncoder2.config())? }));
        }
        let Some(model) = QwenConfig::read(files, file)? else { return Ok(None) };
        let depth = model.num_hidden_layers;
        let states = match kind {
            Kind::ZImage => vec![depth - 1],
            Kind::Klein => vec![9, 18, 27],
            Kind::Krea2 => krea_states.unwrap_or((2..36).step_by(3).collect()),
            _ => vec![depth],
        };
        let conditioner =
            (kind == Kind::Anima).then(|| read(files, Component::TextConditioner.config())).transpose()?;
        let fits = model.is_qwen3() == (kind != Kind::QwenImage)
            && (1..=64).contains(&states.len())
            && states.is_sorted_by(|a, b| a < b)
            && states.iter().all(|&state| state <= depth)
            && conditioner.as_ref().is_none_or(|own: &ConditionerConfig| own.source_dim == model.hidden_size);
        Ok(fits.then_some(Self::Qwen { model, states, conditioner }))
    }

    pub(super) fn components(&self) -> &'static [Component] {
        match self {
            Self::Qwen { conditioner: None, .. } => &[Component::TextEncoder],
            Self::Qwen { .. } => &[Component::TextEncoder, Component::TextConditioner],
            Self::ClipAndT5 { .. } => &[Component::TextEncoder, Component::TextEncoder2],
        }
    }

    /// The number of values for each token of the text embeddings.
    pub(super) fn width(&self) -> u32 {
        match self {
            Self::Qwen { conditioner: Some(conditioner), .. } => conditioner.target_dim,
            Self::Qwen { model, states, .. } => model.hidden_size * states.len() as u32,
            Self::ClipAndT5 { t5, .. } => t5.d_model,
        }
    }

    /// The layers that are run. Those after the last state that is read need not be in the files.
    pub(super) fn layers(&self, component: Component) -> Vec<NamedLayer> {
        match (self, component) {
            (Self::Qwen { conditioner: Some(conditioner), .. }, Component::TextConditioner) => {
                conditioner.layers()
            }
            (Self::Qwen { model, states, .. }, _) => model.layers(states.last().copied().unwrap_or(0)),
            (Self::ClipAndT5 { t5, .. }, Component::TextEncoder2) => t5.layers(),
            (Self::ClipAndT5 { clip, .. }, _) => clip.layers().into_iter().map(NamedLayer::from).collect(),
        }
    }
}

/// The config of each of the family's text encoders that the files hold.
pub(crate) fn infer(files: &[&Index], kind: Kind) -> Result<Vec<(Component, Value)>, TensorError> {
    let found = match kind {
        Kind::Flux1 => [infer_clip(files), t5::infer(files)],
        _ => [qwen::infer(files, kind), None],
    };
    let components = [Component::TextEncoder, Component::TextEncoder2].into_iter().zip(found);
    components.filter_map(|(component, config)| Some(config?.map(|config| (component, config)))).collect()
}

fn infer_clip(files: &[&Index]) -> Option<Result<Value, TensorError>> {
    let shapes = Shapes::beside(files, &["embeddings.token_embedding.weight"])?;
    let config = || {
        let width = shapes.dim(&["embeddings.token_embedding"], 1)?;
        Ok(json!({
            "model_type": "clip_text_model",
            "vocab_size": shapes.dim(&["embeddings.token_embedding"], 0)?,
            "hidden_size": width,
            "intermediate_size": shapes.dim(&["encoder.layers.0.mlp.fc1"], 0)?,
            "num_hidden_layers": shapes.count(&["encoder.layers"]),
            "num_attention_heads": (width / 64).max(1),
            "max_position_embeddings": shapes.dim(&["embeddings.position_embedding"], 0)?,
            "hidden_act": "quick_gelu",
            "layer_norm_eps": 1e-5,
        }))
    };
    Some(config())
}
