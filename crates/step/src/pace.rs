use std::collections::VecDeque;

/// How long a device takes for its slots of one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub seconds_per_slot: f64,
    /// Paid once for each forward and backward pass, however many slots it holds.
    pub seconds_per_pass: f64,
    pub slots_per_pass: u32,
}

impl Pace {
    pub fn per_slot(seconds: f64) -> Self {
        Self { seconds_per_slot: seconds, seconds_per_pass: 0.0, slots_per_pass: 1 }
    }

    pub fn seconds(&self, slots: u32) -> f64 {
        let passes = slots.div_ceil(self.slots_per_pass.max(1));
        f64::from(slots) * self.seconds_per_slot + f64::from(passes) * self.seconds_per_pass
    }

    pub fn slowed(self, factor: f64) -> Self {
        Self {
            seconds_per_slot: self.seconds_per_slot * factor,
            seconds_per_pass: self.seconds_per_pass * factor,
            ..self
        }
    }
}

/// Corrects a predicted pace by the median slowdown of recent steps, so that one outlier moves no slot.
#[derive(Clone, Debug)]
pub(crate) struct PaceMeter {
    predicted: Pace,
    slowdowns: VecDeque<f64>,
    jitter: f64,
}

impl PaceMeter {
    const WINDOW: usize = 5;
    /// The first step includes warm-up, so one measurement is not enough.
    const MIN_SAMPLES: usize = 2;
    /// A step that is this many times faster than the median shows a real change, since disturbances only add time. It
    /// takes two in a row to show a slowdown.
    const JUMP: f64 = 1.5;
    /// The jitter averages over about this many steps, and no step adds more than `MAX_DEVIATION` to it.
    const JITTER_STEPS: f64 = 8.0;
    const MAX_DEVIATION: f64 = 0.25;

    pub fn new(predicted: Pace) -> Self {
        Self { predicted, slowdowns: VecDeque::new(), jitter: 0.0 }
    }

    pub fn record(&mut self, slots: u32, seconds: f64) {
        let slowdown = seconds / self.predicted.seconds(slots);
        if !slowdown.is_finite() || slowdown <= 0.0 {
            return;
        }
        if let Some((median, &previous)) = self.median().zip(self.slowdowns.back()) {
            let deviation = (slowdown / median - 1.0).abs().min(Self::MAX_DEVIATION);
            self.jitter += (deviation - self.jitter) / Self::JITTER_STEPS;
            if slowdown < median / Self::JUMP {
                self.slowdowns = [slowdown].into();
            } else if slowdown.min(previous) > median * Self::JUMP {
                self.slowdowns = [previous].into();
            }
        }
        if self.slowdowns.len() == Self::WINDOW {
            self.slowdowns.pop_front();
        }
        self.slowdowns.push_back(slowdown);
    }

    fn median(&self) -> Option<f64> {
        let mut sorted = Vec::from(self.slowdowns.clone());
        sorted.sort_by(f64::total_cmp);
        (sorted.len() >= Self::MIN_SAMPLES).then(|| sorted[(sorted.len() - 1) / 2])
    }

    pub fn pace(&self) -> Pace {
        self.predicted.slowed(self.median().unwrap_or(1.0))
    }

    /// The mean fraction by which a step's time differs from the pace.
    pub fn jitter(&self) -> f64 {
        self.jitter
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_two_slow_steps_in_a_row_to_be_believed_and_one_fast_step() {
        let mut meter = PaceMeter::new(Pace::per_slot(1.0));
        let after = [2.0, 2.0, 2.0, 2.0, 6.0, 2.0, 2.0, 2.0, 2.0, 6.0, 6.0, 6.0, 2.0, 2.0].map(|seconds| {
            meter.record(1, seconds);
            meter.pace().seconds(1)
        });
        assert_eq!(after, [1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 6.0, 6.0, 2.0, 2.0]);
    }
}
