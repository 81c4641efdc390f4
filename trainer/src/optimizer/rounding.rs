//! Stochastic rounding to bf16 (Zamirai et al., "Revisiting BFloat16 Training", 2020). Rounding to the nearest value
//! would lose every update that is below 0.2% of its weight, which in fine-tuning is nearly all of them.

use coord_job::{Purpose, Randomness};
use tch::{Device, Kind, Tensor};

use crate::torch::upload;

const PIECE_VALUES: i64 = 1 << 21;
const OFFSETS: i64 = 1 << 16;

/// The random bits depend only on the seed, the step and a value's position, so all workers round alike. They are slices
/// of one table, since vendors' generators differ and the host's is too slow for a billion values in each step.
pub struct StochasticRounding {
    seed: u64,
    table: Tensor,
}

impl StochasticRounding {
    pub fn new(seed: u64, device: Device) -> Self {
        // Any `OFFSETS` neighbours in the table are all the low halves, so no position is biased by those it can draw.
        let keys = Randomness::new(seed, "rounding table", 0).integers(Purpose::Rounding);
        let mut shuffled = Vec::from_iter(keys.zip(0..OFFSETS as i32));
        shuffled.sort_unstable();
        let repeated = shuffled.iter().map(|&(_, low_half)| low_half).cycle();
        let low_halves = Vec::from_iter(repeated.take((PIECE_VALUES + OFFSETS) as usize));
        Self { seed, table: upload(&Tensor::from_slice(&low_halves), device) }
    }

    /// Rounds flat fp32 `values` in place, and copies them to `to`, which begins at `first` in the flat buffer. It
    /// allocates nothing. bf16 is the high half of fp32, so a random low half carries into it with the right probability.
    pub fn store(&self, step: u32, first: i64, values: &Tensor, to: &Tensor) {
        let randomness = Randomness::new(self.seed, &format!("rounding from {first}"), step.into());
        for (mut bits, random) in values
            .view_dtype(Kind::Int)
            .split(PIECE_VALUES, 0)
            .into_iter()
            .zip(randomness.integers(Purpose::Rounding))
        {
            bits += self.table.narrow(0, i64::from(random).rem_euclid(OFFSETS), bits.size()[0]);
            let _ = bits.bitwise_and_(-0x10000);
        }
        to.shallow_clone().copy_(values);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_far_below_the_last_bit_add_up_and_are_the_same_each_time() {
        let train = |start: f64| {
            let rounding = StochasticRounding::new(1, Device::Cpu);
            let weights = Tensor::full([20_000], start, (Kind::BFloat16, Device::Cpu));
            (1..=500)
                .for_each(|step| rounding.store(step, 0, &(weights.to_kind(Kind::Float) + 1e-4), &weights));
            weights
        };
        for start in [1.0, -1.5] {
            let moved = train(start).to_kind(Kind::Double) - start;
            assert!((moved.mean(None).double_value(&[]) - 0.05).abs() < 1e-3);
            // Independent steps of 2^-7 give this spread. Random bits that repeated would give a much wider one.
            assert!((moved.std(true).double_value(&[]) / (0.05f64 / 128.0).sqrt() - 1.0).abs() < 0.1);
        }
        assert_eq!(train(1.0), train(1.0));
    }
}
