//! Whole models in one file, with the names of the original training code.

mod names;
mod recognise;

pub use names::{Spelling, Spellings, unet_paths};
pub(crate) use recognise::{configs, refuse_other_kinds};

/// The key in the metadata under which coord's own files carry what their weights do not show.
pub const OWN_FILES: &str = "coord.files";
