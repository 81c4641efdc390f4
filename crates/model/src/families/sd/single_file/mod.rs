//! Whole models in one file, with the names of the original training code.

mod configs;
mod names;

pub(super) use configs::{configs, is_stable_diffusion};
pub(super) use names::normalize_key;
pub use names::{KeyMap, OriginalKey, unet_paths};

/// The key in the metadata under which coord's own files carry what their weights do not show.
pub const CONFIGS_METADATA_KEY: &str = "coord.files";
