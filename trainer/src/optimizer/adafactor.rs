//! Adafactor (Shazeer and Stern, 2018), as in transformers. Unlike there, a relative step multiplies the learning rate.

use std::ops::Range;

use coord_job::settings::OptimizerOptions;
use tch::{Device, Tensor};

use super::factored::{Batch, Means, root_mean_squares};
use super::{Optimizer, ParamSlice, Update};

const DECAY: f64 = -0.8;
/// The least that `scale_parameter` multiplies by, so that a tensor can leave zero.
const MIN_SCALE: f64 = 1e-3;

pub(super) struct Adafactor {
    /// Each batch, with the mean of its squared gradient.
    batches: Vec<(Batch, Means)>,
    options: OptimizerOptions,
}

impl Adafactor {
    pub fn new(tensors: &[ParamSlice], options: &OptimizerOptions, device: Device) -> Self {
        let with_means = |batch: Batch| {
            let means = batch.zero_means(device);
            (batch, means)
        };
        Self { batches: Batch::all(tensors).into_iter().map(with_means).collect(), options: options.clone() }
    }
}

impl Optimizer for Adafactor {
    fn parts(&self) -> usize {
        self.batches.len()
    }

    fn ranges(&self, part: usize) -> Option<Vec<Range<i64>>> {
        Some(self.batches[part].0.ranges())
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let (batch, means) = &self.batches[part];
        let rate = update.rates[batch.group()] * self.rate_factor(update.step);
        let (mut rows, means) = batch.normalized_gradient(update, means, f64::from(update.step).powf(DECAY));
        if self.options.scale_parameter {
            // Each tensor has its own rate, which its weight decay must use too.
            let mut values = batch.rows(update.parameters, rows.device());
            let scales = root_mean_squares(&values).clamp_min_(MIN_SCALE);
            rows += values.g_mul_scalar_(update.weight_decay);
            drop(values);
            batch.subtract(&Update { weight_decay: 0.0, ..*update }, rate, rows.g_mul_(&scales));
        } else {
            batch.subtract(update, rate, rows);
        }
        self.batches[part].1 = means;
    }

    fn rate_factor(&self, step: u32) -> f64 {
        let largest = if self.options.warmup_init { 1e-6 * f64::from(step) } else { 1e-2 };
        if self.options.relative_step { largest.min(f64::from(step).sqrt().recip()) } else { 1.0 }
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        self.batches.iter_mut().flat_map(|(_, means)| &mut means.0).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        self.batches.iter().flat_map(|(batch, means)| batch.named("exp_avg_sq", &means.0)).collect()
    }
}
