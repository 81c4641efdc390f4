//! Prodigy (Mishchenko and Defazio, 2023) and D-Adaptation's Adam (Defazio and Mishchenko, 2023), as in prodigyopt and
//! dadaptation. Both are Adam with a step size `d`, which estimates the distance to the solution.

use coord_job::settings::{self, OptimizerOptions};
use tch::{Device, Tensor};

use super::adamw::{MOMENT_NAMES, adamw_step};
use super::moment::Moment;
use super::step_size::{Estimate, Estimator, Rule};
use super::{Optimizer, ParamSlice, Update, flat_chunks};
use crate::torch::AdamWSettings;

/// Raised to this power the betas are zero, which turns AdamW's own bias correction off.
const NO_BIAS_CORRECTION: f64 = 1e9;

pub(super) struct DistanceAdapted {
    chunks: Vec<(ParamSlice, [Moment; 2])>,
    rule: Rule,
    estimator: Estimator,
    /// The estimate for the update in progress. `None` if that update changes nothing.
    estimate: Option<Estimate>,
}

impl DistanceAdapted {
    pub fn new(
        kind: settings::Optimizer,
        options: &OptimizerOptions,
        tensors: &[ParamSlice],
        device: Device,
    ) -> Self {
        let chunks =
            flat_chunks(tensors).map(|chunk| (chunk.clone(), Moment::pair(false, chunk.shape[0], device)));
        let rule = Rule::new(kind, options);
        Self {
            chunks: chunks.collect(),
            rule,
            estimator: Estimator::new(rule, tensors, device),
            estimate: None,
        }
    }
}

impl Optimizer for DistanceAdapted {
    /// One part estimates `d`, and one more updates each chunk.
    fn parts(&self) -> usize {
        1 + self.chunks.len()
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        if part == 0 {
            // The first step of a warm-up does not count.
            let has_nonzero_rate = update.rates.iter().any(|&rate| rate > 0.0);
            self.estimate = has_nonzero_rate.then(|| self.estimator.estimate(update)).flatten();
            return;
        }
        let ((chunk, moments), Rule { betas: [first, second, _], eps, .. }) =
            (&mut self.chunks[part - 1], self.rule);
        let Some(Estimate { d, next_d, sizes }) =
            self.estimate.as_ref().filter(|own| own.sizes[chunk.group] > 0.0)
        else {
            return;
        };
        let ([coupled, weight_decay], device) = (self.rule.decays(update.weight_decay), moments[0].device());
        let (size, update) = (sizes[chunk.group], &Update { weight_decay, ..*update });
        // Prodigy's moments are those of `d` times the gradient.
        let scale = if self.rule.is_prodigy { *d } else { 1.0 };
        let mut gradient =
            Update { gradient_scale: scale * update.gradient_scale, ..*update }.gradient(chunk, device);
        if coupled != 0.0 {
            gradient += update.values(chunk, device) * (scale * coupled);
        }
        if self.rule.is_prodigy {
            let settings =
                AdamWSettings { rate: size, betas: [first, second], weight_decay, eps: next_d * eps };
            return adamw_step(update, chunk, moments, gradient, NO_BIAS_CORRECTION, &settings);
        }
        // D-Adaptation has the step size within its first moment.
        let (next_mean, mean) = moments[0].lerp(&(&gradient * size), 1.0 - first);
        let (next_square, square) = moments[1].lerp(&gradient.square_(), 1.0 - second);
        let denominator = square.sqrt_out(&gradient).g_add_scalar_(eps);
        update.decay_and_subtract(chunk, size, mean.div_out(&gradient, &denominator));
        *moments = [next_mean, next_square];
    }

    fn sample(&self, flat: &Tensor) -> Option<Tensor> {
        Some(self.estimator.sample(flat))
    }

    fn rate_factor(&self, _step: u32) -> f64 {
        self.estimate.as_ref().map_or(0.0, |estimate| estimate.d)
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        let moments = self.chunks.iter_mut().flat_map(|(_, moments)| moments).flat_map(Moment::tensors);
        moments.map(|(_, tensor)| tensor).chain([self.estimator.buffer()]).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        let mut named = self.estimator.state();
        for (chunk, moments) in &mut self.chunks {
            let tensors =
                moments.iter_mut().flat_map(Moment::tensors).map(|(_, tensor)| tensor.shallow_clone());
            named.extend(
                MOMENT_NAMES.map(|name| format!("{name}.{}", chunk.range.start)).into_iter().zip(tensors),
            );
        }
        named
    }
}
