//! The figures that are kept for every step of a job.

use coord_proto::v1::LossHistory;

/// A figure is NaN if it was lost with a coordinator or a worker, or if the release that took the step did not record it.
#[derive(Clone, Copy)]
pub(super) struct StepFigures {
    pub loss: f32,
    pub learning_rate: f32,
    pub gradient_norm: f32,
}

impl StepFigures {
    pub const UNKNOWN: Self = Self { loss: f32::NAN, learning_rate: f32::NAN, gradient_norm: f32::NAN };

    pub fn from_page(page: LossHistory) -> impl Iterator<Item = Self> {
        let at = |list: &[f32], step: usize| list.get(step).copied().unwrap_or(f32::NAN);
        (0..page.loss.len()).map(move |step| Self {
            loss: page.loss[step],
            learning_rate: at(&page.learning_rate, step),
            gradient_norm: at(&page.gradient_norm, step),
        })
    }

    pub fn to_page(steps: &[Self]) -> LossHistory {
        LossHistory {
            loss: steps.iter().map(|step| step.loss).collect(),
            learning_rate: steps.iter().map(|step| step.learning_rate).collect(),
            gradient_norm: steps.iter().map(|step| step.gradient_norm).collect(),
        }
    }
}
