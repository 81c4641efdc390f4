/// fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far.
/// Each worker finds its own scale, and divides it out before its sum meets another.
#[derive(Debug)]
pub struct LossScale {
    scale: f64,
    overflows: u32,
    calm_steps: u32,
}

impl LossScale {
    // Powers of two, so that scaling rounds nothing.
    const START: f64 = 65536.0;
    const BACK_OFF: f64 = 32.0;
    const TRIES: u32 = 3;
    const CALM_STEPS: u32 = 500;

    pub fn new() -> Self {
        Self { scale: Self::START, overflows: 0, calm_steps: 0 }
    }

    pub fn get(&self) -> f64 {
        self.scale
    }

    /// Lowers the scale, and says whether this step has a try left.
    pub fn overflowed(&mut self) -> bool {
        self.scale /= Self::BACK_OFF;
        self.calm_steps = 0;
        self.overflows += 1;
        self.overflows <= Self::TRIES
    }

    pub fn step_ended(&mut self) {
        self.overflows = 0;
        self.calm_steps += 1;
        if self.calm_steps.is_multiple_of(Self::CALM_STEPS) {
            self.scale = (2.0 * self.scale).min(Self::START);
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
        (0..LossScale::CALM_STEPS).for_each(|_| scale.step_ended());
        assert_eq!(scale.get(), 2.0 * lowest);
        assert!(scale.overflowed());
    }
}
