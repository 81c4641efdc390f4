//! What a job is: its job.toml, its datasets, its manifest, and the images and random numbers of each step.
//!
//! On the submitting machine, [`JobFile`] reads job.toml and [`bundle`] turns it into a [`Manifest`]. The
//! coordinator and the trainers see only the manifest, and [`Slots`] derives each step's examples from it.
//!
//! May import: blobs, download, model, platform.

mod augmentation;
mod buckets;
pub mod bundle;
mod cache_keys;
pub mod captioning;
mod changes;
pub mod dataset;
pub mod draft;
mod file;
mod full_settings;
pub mod grid;
pub mod images;
pub mod import;
mod manifest;
pub mod parameters;
pub mod preview;
mod randomness;
mod recipe;
pub mod rerun;
mod results;
mod rounds;
pub mod settings;
mod slots;
pub mod starter;
mod suitability;
mod text;
mod workload;

pub use augmentation::{Augmentation, Crop};
pub use buckets::{BucketError, BucketSelector, Buckets};
pub use file::{
    ConfinedPaths, DataSource, JobFile, JobFileError, LocalPaths, Mask, Override, OverrideError,
    PathResolver, PriorSource, ValidationSource, schema,
};
pub use full_settings::flatten;
pub use manifest::{
    ClassGeneration, ImageRecord, MANIFEST_FORMAT, Manifest, ManifestError, ModelRef, SampleNumbering,
};
pub use randomness::{Purpose, Randomness};
pub use recipe::RECIPE_METADATA;
pub use results::{FOLDER_INDEX, Output, OutputSchedule, is_result_of, is_result_path, sample_path};
pub use rounds::Cadence;
pub use slots::{Example, Slots, validation_examples};
pub use text::{ReadError, decode as decode_text};

/// A proptest config that runs the same cases every time, unless `PROPTEST_RNG_SEED` is set.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let rng_seed =
        Some(Config::default().rng_seed).filter(|seed| *seed != RngSeed::Random).unwrap_or(RngSeed::Fixed(1));
    Config { cases, rng_seed, failure_persistence: None, ..Config::default() }
}
