//! AdamW (Loshchilov and Hutter, 2019), with fp32 or 8-bit moments.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::moment::Moment;
use super::{Optimizer, ParamSlice, Update, flat_chunks};
use crate::torch::{AdamWSettings, fused_adamw};

pub(super) const MOMENT_NAMES: [&str; 2] = ["exp_avg", "exp_avg_sq"];

pub(super) struct AdamW {
    /// Each chunk of the parameters, with its first and second moments.
    chunks: Vec<(ParamSlice, [Moment; 2])>,
    betas: [f64; 2],
    eps: f64,
}

impl AdamW {
    pub fn new(tensors: &[ParamSlice], is_8bit: bool, betas: [f64; 2], eps: f64, device: Device) -> Self {
        let chunks =
            flat_chunks(tensors).map(|chunk| (chunk.clone(), Moment::pair(is_8bit, chunk.shape[0], device)));
        Self { chunks: chunks.collect(), betas, eps }
    }
}

impl Optimizer for AdamW {
    fn parts(&self) -> usize {
        self.chunks.len()
    }

    fn ranges(&self, part: usize) -> Option<Vec<Range<i64>>> {
        Some(vec![self.chunks[part].0.range.clone()])
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let (chunk, moments) = &mut self.chunks[part];
        let settings = AdamWSettings {
            rate: update.rates[chunk.group],
            betas: self.betas,
            weight_decay: update.weight_decay,
            eps: self.eps,
        };
        let gradient = update.gradient(chunk, moments[0].device());
        adamw_step(update, chunk, moments, gradient, update.step.into(), &settings);
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        self.chunks
            .iter_mut()
            .flat_map(|(_, moments)| moments)
            .flat_map(Moment::tensors)
            .map(|(_, tensor)| tensor)
            .collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        let mut tensors = Vec::new();
        for (chunk, moments) in &mut self.chunks {
            for (name, moment) in MOMENT_NAMES.into_iter().zip(moments) {
                let named = |(part, tensor): (_, &mut Tensor)| {
                    (format!("{name}.{}.{part}", chunk.range.start), tensor.shallow_clone())
                };
                tensors.extend(moment.tensors().map(named));
            }
        }
        tensors
    }
}

/// Updates one chunk. `step` is the exponent of the betas in the bias correction.
pub(super) fn adamw_step(
    update: &Update,
    chunk: &ParamSlice,
    moments: &mut [Moment; 2],
    mut gradient: Tensor,
    step: f64,
    settings: &AdamWSettings,
) {
    // The fused kernel rounds in another order, which stochastic rounding would magnify into drift between workers.
    if let [Moment::Full(mean), Moment::Full(square)] = &*moments
        && update.rounding.is_none()
        && mean.device() == update.parameters.device()
    {
        let step = Tensor::full([], step, (Kind::Float, mean.device()));
        return fused_adamw([&chunk.of(update.parameters), &gradient, mean, square, &step], settings);
    }
    let corrections = settings.betas.map(|beta| 1.0 - beta.powf(step));
    let (next_mean, mean) = moments[0].lerp(&gradient, 1.0 - settings.betas[0]);
    let (next_square, square) = moments[1].lerp(&gradient.square_(), 1.0 - settings.betas[1]);
    // The gradient's memory is reused for the denominator, and then for the update.
    let mut denominator = square.sqrt_out(&gradient);
    denominator /= corrections[1].sqrt();
    denominator += settings.eps;
    let delta = mean.div_out(&gradient, &denominator).g_mul_scalar_(settings.rate / corrections[0]);
    update.decay_and_subtract(chunk, settings.rate, delta);
    *moments = [next_mean, next_square];
}
