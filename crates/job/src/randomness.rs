//! Keyed random streams, which give every machine the same numbers for the same seed and label.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use sha2::{Digest, Sha256};

/// Each use of chance has its own stream, so that a new one disturbs no other. The numbers are
/// part of what a checkpoint means: never reuse or change one.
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
}

/// The random numbers that belong to one thing in one job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Randomness([u8; 32]);

impl Randomness {
    /// For the thing that `label` and `number` name.
    pub fn new(seed: u64, label: &str, number: u64) -> Self {
        let hasher = Sha256::new().chain_update(seed.to_le_bytes()).chain_update(number.to_le_bytes());
        Self(hasher.chain_update(label).finalize().into())
    }

    /// For a part of the thing, such as one layer's view of it.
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

    /// Uniform within plus and minus `bound`.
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
