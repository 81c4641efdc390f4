//! What a job is: its job.toml, its pictures, the manifest that travels, and the slots of each step.

pub mod dataset;
mod file;
mod manifest;
pub mod picture;
pub mod settings;
mod slots;
mod text;
mod workload;

pub use file::{DataSource, JobFile, JobFileError, PriorSource};
pub use manifest::{MANIFEST_FORMAT, Manifest, ManifestError, ModelRef, Picture, is_result_path};
pub use slots::{Example, Purpose, Randomness, Slots};
