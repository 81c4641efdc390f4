//! What a job is: its job.toml, its pictures, the manifest that travels, and the slots of each step.

pub mod dataset;
mod file;
mod manifest;
pub mod picture;
mod results;
pub mod settings;
mod slots;
pub mod starter;
mod text;
mod workload;

pub use file::{DataSource, JobFile, JobFileError, Mask, PriorSource, ValidationSource};
pub use manifest::{ClassDrawing, MANIFEST_FORMAT, Manifest, ManifestError, ModelRef, Picture};
pub use results::{FOLDER_INDEX, is_result_path};
pub use slots::{Example, Purpose, Randomness, Slots, validation_examples};
