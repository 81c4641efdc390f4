//! Single-file checkpoints, which use the tensor names of the original LDM training code.

mod configs;
mod names;

pub(super) use configs::{configs, is_stable_diffusion};
pub(super) use names::normalize_key;
pub use names::{KeyMap, OriginalKey, unet_paths};

/// The metadata key under which coord's own checkpoints store their configs and tokenizer files.
pub const CONFIGS_METADATA_KEY: &str = "coord.files";
