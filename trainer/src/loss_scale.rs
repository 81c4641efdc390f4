/// Dynamic loss scaling. fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far.
/// Each worker finds its own scale, and unscales its gradient before the all-reduce.
#[derive(Debug)]
pub struct LossScale {
    scale: f64,
    overflows: u32,
    stable_steps: u32,
}

impl LossScale {
    // Powers of two, so that scaling rounds nothing.
    const INITIAL: f64 = 65536.0;
    const BACKOFF_FACTOR: f64 = 32.0;
    const MAX_RETRIES: u32 = 3;
    const GROWTH_INTERVAL: u32 = 500;

    pub fn new() -> Self {
        Self { scale: Self::INITIAL, overflows: 0, stable_steps: 0 }
    }

    pub fn get(&self) -> f64 {
        self.scale
    }

    /// Lowers the scale, and returns whether this step may be retried.
    pub fn overflowed(&mut self) -> bool {
        self.scale /= Self::BACKOFF_FACTOR;
        self.stable_steps = 0;
        self.overflows += 1;
        self.overflows <= Self::MAX_RETRIES
    }

    pub fn step_ended(&mut self) {
        self.overflows = 0;
        self.stable_steps += 1;
        if self.stable_steps.is_multiple_of(Self::GROWTH_INTERVAL) {
            self.scale = (2.0 * self.scale).min(Self::INITIAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_redone_three_times_and_the_scale_recovers_slowly() {
        let mut scale = LossScale::new();
        assert_eq!([(); 4].map(|()| scale.overflowed()), [true, true, true, false]);
        let lowest = scale.get();
        (0..LossScale::GROWTH_INTERVAL).for_each(|_| scale.step_ended());
        assert_eq!(scale.get(), 2.0 * lowest);
        assert!(scale.overflowed());
    }
}
