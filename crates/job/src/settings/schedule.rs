//! Learning rate schedules, which match those of diffusers.

use std::f64::consts::PI;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::numbers::RawValue;
use super::{MAX_STEPS, Train, ValueError};

/// The rate at which `polynomial` ends.
const FINAL_RATE: f64 = 1e-7;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    #[serde(alias = "constant_with_warmup")]
    Constant,
    Linear,
    Cosine,
    #[serde(alias = "cosine_with_restarts")]
    Restarts,
    Polynomial,
}

/// A number of steps or, below 1, a fraction of the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct Span(f64);

impl Span {
    pub fn steps(self, of: u32) -> u32 {
        (if self.0 < 1.0 { self.0 * f64::from(of) } else { self.0 }) as u32
    }
}

impl TryFrom<RawValue> for Span {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        let is_valid = |&number: &f64| {
            (0.0..=MAX_STEPS.into()).contains(&number) && (number < 1.0 || number.fract() == 0.0)
        };
        value.number().filter(is_valid).map(Self).ok_or(ValueError::Span)
    }
}

impl Train {
    /// What the schedule makes of `rate` in `step`, counted from 1, in a job of `steps`.
    pub fn scheduled(&self, rate: f64, step: u32, steps: u32) -> f64 {
        let (done, warmup) = (step.saturating_sub(1), self.warmup.steps(steps));
        if done < warmup {
            return rate * f64::from(done) / f64::from(warmup);
        }
        let progress = f64::from(done - warmup) / f64::from(steps.saturating_sub(warmup).max(1));
        let cosine = |progress: f64| rate * (1.0 + (PI * progress).cos()) / 2.0;
        match self.schedule {
            Schedule::Constant => rate,
            Schedule::Linear => rate * (1.0 - progress),
            Schedule::Cosine => cosine(progress),
            Schedule::Restarts => cosine((f64::from(self.cycles.get()) * progress).fract()),
            Schedule::Polynomial => {
                let least = FINAL_RATE.min(rate);
                least + (rate - least) * (1.0 - progress).powf(self.power.get())
            }
        }
    }
}
