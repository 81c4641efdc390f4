//! Whole models in one file, with the names of the original training code.

mod configs;
mod names;

pub(super) use configs::{configs, is_stable_diffusion};
pub(super) use names::modern;
pub use names::{Spelling, Spellings, unet_paths};

/// The key in the metadata under which coord's own files carry what their weights do not show.
pub const OWN_FILES: &str = "coord.files";
