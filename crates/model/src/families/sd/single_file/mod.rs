//! Single-file checkpoints, which use the tensor names of the original LDM training code.

mod configs;
mod names;

pub(super) use configs::{configs, is_stable_diffusion};
pub(super) use names::normalize_key;
pub(crate) use names::vae_path;
pub use names::{KeyMap, OriginalKey, unet_paths};
