//! What a job is: its job.toml, its images, the manifest that travels, and the slots of each step.

mod augmentation;
mod buckets;
pub mod bundle;
mod cache_keys;
mod cadence;
pub mod dataset;
mod file;
pub mod images;
pub mod import;
mod manifest;
pub mod preview;
mod randomness;
mod results;
pub mod settings;
mod slots;
pub mod starter;
mod text;
mod workload;

pub use augmentation::{Augmentation, Crop};
pub use buckets::{BucketError, Buckets, Framer};
pub use cadence::Cadence;
pub use file::{
    DataSource, JobFile, JobFileError, LocalPaths, Mask, PathResolver, PriorSource, ValidationSource, schema,
};
pub use manifest::{ClassGeneration, ImageRecord, MANIFEST_FORMAT, Manifest, ManifestError, ModelRef};
pub use randomness::{Purpose, Randomness};
pub use results::{FOLDER_INDEX, is_result_path};
pub use slots::{Example, Slots, validation_examples};
pub use text::ReadError;

/// The same cases in every run, unless `PROPTEST_RNG_SEED` names others.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let rng_seed =
        Some(Config::default().rng_seed).filter(|seed| *seed != RngSeed::Random).unwrap_or(RngSeed::Fixed(1));
    Config { cases, rng_seed, failure_persistence: None, ..Config::default() }
}
