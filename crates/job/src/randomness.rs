//! Keyed random streams, which give every machine the same numbers for the same seed and label.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use sha2::{Digest, Sha256};

/// Selects a random stream. Each use has its own, so that adding one does not shift the others. Resumed jobs
/// depend on these numbers: never reuse or change one.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Order = 0,
    Timestep = 1,
    Latent = 2,
    Noise = 3,
    Initialization = 4,
    Sample = 5,
    NoiseOffset = 6,
    Hole = 7,
    Dropout = 8,
    Caption = 9,
    View = 10,
    DropoutHash = 11,
    Rounding = 12,
    OffsetStrength = 13,
    PyramidScale = 14,
    InputPerturbation = 15,
    PerturbationStrength = 16,
}

/// The key of a family of ChaCha8 streams, one for each [`Purpose`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Randomness([u8; 32]);

impl Randomness {
    /// Derives a key from the job's seed, a label such as `"instance"`, and an index.
    pub fn new(seed: u64, label: &str, number: u64) -> Self {
        let hasher = Sha256::new().chain_update(seed.to_le_bytes()).chain_update(number.to_le_bytes());
        Self(hasher.chain_update(label).finalize().into())
    }

    /// Derives a child key, such as that of one layer.
    pub fn within(self, label: &str) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(label).finalize().into())
    }

    pub(crate) fn stream(self, purpose: Purpose) -> ChaCha8Rng {
        let mut stream = ChaCha8Rng::from_seed(self.0);
        stream.set_stream(purpose as u64);
        stream
    }

    pub fn normal(self, purpose: Purpose, count: usize) -> Vec<f32> {
        self.stream(purpose).sample_iter(StandardNormal).take(count).collect()
    }

    /// Uniform in `-bound..bound`.
    pub fn uniform(self, purpose: Purpose, count: usize, bound: f32) -> Vec<f32> {
        self.stream(purpose).random_iter().take(count).map(|unit: f32| (2.0 * unit - 1.0) * bound).collect()
    }

    /// Uniform in `0..1`.
    pub fn fractions(self, purpose: Purpose) -> impl Iterator<Item = f32> {
        self.stream(purpose).random_iter()
    }

    /// Uniform over all 32-bit integers.
    pub fn integers(self, purpose: Purpose) -> impl Iterator<Item = i32> {
        self.stream(purpose).random_iter()
    }

    /// Uniform in `0..count`.
    pub fn below(self, purpose: Purpose, count: u32) -> u32 {
        self.stream(purpose).random_range(0..count.max(1))
    }
}
