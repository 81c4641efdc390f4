//! Learning rate schedules, which match those of diffusers and PyTorch.

use std::f64::consts::PI;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::numbers::RawValue;
use super::{Conflict, Count, MAX_STEPS, NonNegative, Optimizer, Probability, Train, ValueError};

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
    Rex,
}

/// The number in a text such as `10%`.
fn percentage(value: &RawValue) -> Option<f64> {
    let RawValue::Text(text) = value else { return None };
    text.trim().strip_suffix('%')?.trim().parse().ok().filter(|percent| (0.0..=100.0).contains(percent))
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
        let fraction = percentage(&value).filter(|&percent| percent < 100.0).map(|percent| percent / 100.0);
        fraction.or(value.number()).filter(is_valid).map(Self).ok_or(ValueError::Span)
    }
}

/// The lowest learning rate of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue", into = "RawValue")]
pub enum Floor {
    Rate(f64),
    Percent(f64),
}

impl TryFrom<RawValue> for Floor {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        let percent = percentage(&value).map(Self::Percent);
        percent
            .or(NonNegative::try_from(value).ok().map(|rate| Self::Rate(rate.get())))
            .ok_or(ValueError::Floor)
    }
}

impl From<Floor> for RawValue {
    fn from(floor: Floor) -> Self {
        match floor {
            Floor::Rate(rate) => Self::Float(rate),
            Floor::Percent(percent) => Self::Text(format!("{percent}%")),
        }
    }
}

impl Train {
    /// What the schedule makes of `rate` in `step`, counted from 1, in a job of `steps`.
    pub fn scheduled(&self, rate: f64, step: u32, steps: u32) -> f64 {
        let (done, warmup) = (step.saturating_sub(1), self.warmup.steps(steps));
        if done < warmup {
            // The warm-up of diffusers starts at zero, and that of the schedulefree package one step later.
            let done = done + u32::from(self.optimizer == Optimizer::Adamwschedulefree);
            return rate * f64::from(done) / f64::from(warmup);
        }
        let length = self.period.map_or(steps.saturating_sub(warmup).max(1), Count::get);
        let progress = f64::from(done - warmup) / f64::from(length);
        let cycles = f64::from(self.cycles.get()) * progress;
        let (within_cycle, decay) =
            (cycles.fract(), self.cycle_decay.map_or(1.0, NonNegative::get).powf(cycles.floor()));
        let cosine = |progress: f64| (1.0 + (PI * progress).cos()) / 2.0;
        let (peak, fraction) = match self.schedule {
            Schedule::Constant => return rate,
            Schedule::Linear => (rate, (1.0 - progress).max(0.0)),
            Schedule::Cosine => (rate, cosine(progress)),
            Schedule::Restarts => (rate * decay, cosine(within_cycle)),
            Schedule::Polynomial => (rate, (1.0 - progress).max(0.0).powf(self.power.get())),
            // Chen et al., "REX: Revisiting Budgeted Training with an Improved Schedule", 2022.
            Schedule::Rex => (
                rate * decay,
                (1.0 - within_cycle) / (1.0 - self.rex_d.map_or(0.9, Probability::get) * within_cycle),
            ),
        };
        let floor = match self.min_learning_rate {
            Some(Floor::Rate(floor)) => floor,
            Some(Floor::Percent(percent)) => rate * percent / 100.0,
            None => f64::from(self.schedule == Schedule::Polynomial) * FINAL_RATE,
        };
        let floor = floor.min(rate);
        floor + (peak - floor).max(0.0) * fraction
    }

    pub(super) fn schedule_conflicts(&self) -> Vec<Conflict> {
        let is_constant = self.schedule == Schedule::Constant;
        let is_schedule_free = self.optimizer == Optimizer::Adamwschedulefree;
        vec![
            (
                self.period.is_some() && is_constant,
                "period",
                "`period` needs a `schedule` that falls, such as \"cosine\"",
            ),
            (
                self.period.is_some() && self.cycles.get() > 1,
                "period",
                "give either `period` or `cycles`, not both",
            ),
            (
                self.min_learning_rate.is_some() && is_constant,
                "min_learning_rate",
                "`min_learning_rate` needs a `schedule` that falls, such as \"cosine\"",
            ),
            (
                self.cycle_decay.is_some() && !matches!(self.schedule, Schedule::Restarts | Schedule::Rex),
                "cycle_decay",
                "`cycle_decay` needs schedule = \"restarts\" or \"rex\"",
            ),
            (
                self.cycle_decay.is_some_and(|decay| decay.get() > 1.0),
                "cycle_decay",
                "`cycle_decay` must be at most 1",
            ),
            (
                self.rex_d.is_some() && self.schedule != Schedule::Rex,
                "rex_d",
                "`rex_d` needs schedule = \"rex\"",
            ),
            (
                is_schedule_free && !is_constant,
                "schedule",
                "schedule-free AdamW takes only a `warmup`; remove `schedule`",
            ),
            (
                is_schedule_free && self.ema_decay().is_some(),
                "ema",
                "schedule-free AdamW averages the weights itself; remove `ema`",
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rates(train: Value, rate: f64) -> Vec<f64> {
        let train: Train = serde_json::from_value(train).unwrap();
        (1..=6).map(|step| train.scheduled(rate, step, 6)).collect()
    }

    #[test]
    fn cycles_decay_down_to_the_floor_which_never_raises_a_rate() {
        let train =
            json!({"schedule": "rex", "rex_d": 0, "period": 2, "cycle_decay": 0.25, "min_learning_rate": 1});
        assert_eq!(rates(train.clone(), 8.0), [8.0, 4.5, 2.0, 1.5, 1.0, 1.0]);
        assert_eq!(rates(train, 0.0), [0.0; 6]);
        let linear = json!({"schedule": "linear", "period": 2, "min_learning_rate": "25 %"});
        assert_eq!(rates(linear, 8.0), [8.0, 5.0, 2.0, 2.0, 2.0, 2.0]);
    }
}
