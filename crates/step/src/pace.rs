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
}

impl PaceMeter {
    const WINDOW: usize = 5;
    /// The first step includes warm-up, so one measurement is not enough.
    const MIN_SAMPLES: usize = 2;

    pub fn new(predicted: Pace) -> Self {
        Self { predicted, slowdowns: VecDeque::new() }
    }

    pub fn record(&mut self, slots: u32, seconds: f64) {
        let slowdown = seconds / self.predicted.seconds(slots);
        if slowdown.is_finite() && slowdown > 0.0 {
            if self.slowdowns.len() == Self::WINDOW {
                self.slowdowns.pop_front();
            }
            self.slowdowns.push_back(slowdown);
        }
    }

    pub fn pace(&self) -> Pace {
        if self.slowdowns.len() < Self::MIN_SAMPLES {
            return self.predicted;
        }
        let mut sorted = Vec::from(self.slowdowns.clone());
        sorted.sort_by(f64::total_cmp);
        self.predicted.slowed(sorted[(sorted.len() - 1) / 2])
    }
}
