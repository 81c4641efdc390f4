//! Prodigy (Mishchenko and Defazio, 2023), as in prodigyopt with decoupled decay, bias correction and warm-up
//! safeguard.
//!
//! The step size `d` affects every weight, so all members must compute exactly the same one, although vendors round the
//! weights differently. Each therefore computes it from a shadow copy: the same optimizer on the host, over a sample of
//! the weights, in arithmetic that is identical everywhere.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use rayon::prelude::*;
use tch::{Device, Kind, Tensor};

use super::adamw::{BETAS, EPS, MOMENT_NAMES, adamw_step};
use super::moment::Moment;
use super::{Optimizer, ParamSlice, Update, flat_chunks, transfer};
use crate::torch::{AdamWSettings, host_floats};

const INITIAL_D: f64 = 1e-6;
/// Above this many weights the sample is every eleventh, as prodigyopt's `slice_p` recommends.
const SAMPLED_ABOVE: i64 = 1 << 20;
const STRIDE: usize = 11;
/// Threads sum the sample in chunks of this size, so the result does not depend on how many there are.
const CHUNK: usize = 1 << 15;
/// Raised to this power the betas are zero, which turns AdamW's own bias correction off.
const NO_BIAS_CORRECTION: f64 = 1e9;

pub(super) struct Prodigy {
    chunks: Vec<(ParamSlice, [Moment; 2])>,
    /// The sample's positions in the flat buffer: on the host, and on the optimizer's device.
    positions: [Tensor; 2],
    /// The learning rate group of each sampled weight.
    groups: Arc<[u8]>,
    /// For each sampled weight: its initial value, that minus its current value, its two moments, and Prodigy's `s`.
    shadow: Tensor,
    /// Closes when another thread has finished the shadow's last step.
    shadow_done: Option<Receiver<()>>,
    /// `d`, the numerator of its estimate, and the two betas raised to the number of steps taken.
    scalars: Tensor,
    /// The estimate for the update in progress. `None` if that update changes nothing.
    estimate: Option<Estimate>,
}

#[derive(Clone)]
struct Estimate {
    d: f64,
    next_d: f64,
    /// Each group's step size.
    sizes: Arc<[f64]>,
}

impl Prodigy {
    pub fn new(tensors: &[ParamSlice], device: Device) -> Self {
        let stride =
            if tensors.last().is_some_and(|last| last.range.end > SAMPLED_ABOVE) { STRIDE } else { 1 };
        let sample = |tensor: &ParamSlice| tensor.range.clone().step_by(stride);
        let positions = Tensor::from_slice(&Vec::from_iter(tensors.iter().flat_map(sample)));
        Self {
            chunks: flat_chunks(tensors)
                .map(|chunk| (chunk.clone(), Moment::pair(false, chunk.shape[0], device)))
                .collect(),
            groups: tensors.iter().flat_map(|tensor| sample(tensor).map(|_| tensor.group as u8)).collect(),
            shadow: Tensor::zeros([positions.size()[0], 5], (Kind::Float, Device::Cpu)),
            shadow_done: None,
            positions: [positions.shallow_clone(), positions.to_device(device)],
            scalars: Tensor::from_slice(&[INITIAL_D, 0.0, 1.0, 1.0]),
            estimate: None,
        }
    }

    fn wait_for_shadow(&mut self) {
        let _ = self.shadow_done.take().map(|busy| busy.recv());
    }

    /// Finds the next `d`. The rest of the shadow's step runs on other threads, while the next gradient is computed.
    fn estimate(&mut self, update: &Update) -> Option<Estimate> {
        self.wait_for_shadow();
        let [d, numerator, first, second] = [0, 1, 2, 3].map(|at| self.scalars.double_value(&[at]));
        let on_host = |flat: &Tensor| self.sample(flat).map(|sample| sample.to_device(Device::Cpu));
        if first == 1.0 {
            self.shadow.select(1, 0).copy_(&on_host(update.parameters)?);
        }
        let whole = update.grad_sum.part(&(0..update.parameters.size()[0]));
        let mut grad_sums = update.sample.map(Tensor::shallow_clone).or_else(|| on_host(&whole))?;
        let (powers, beta3) = ([first * BETAS[0], second * BETAS[1]], BETAS[1].sqrt());
        let sizes: Arc<[f64]> =
            update.rates.iter().map(|rate| d * rate * (1.0 - powers[1]).sqrt() / (1.0 - powers[0])).collect();

        let (mut shadow, groups) = (self.shadow.shallow_clone(), self.groups.clone());
        let (scale, decay) = (update.gradient_scale, update.weight_decay);
        let [added, denominator] = sum_over_sample(
            &mut shadow,
            &mut grad_sums,
            &groups,
            |[_, displacement, _, _, s], grad_sum, group| {
                let gradient = grad_sum * scale;
                blend(s, beta3, d / INITIAL_D * d * gradient);
                [d / INITIAL_D * sizes[group] * gradient * f64::from(*displacement), f64::from(s.abs())]
            },
        )?;
        let numerator = beta3 * numerator + added;
        let next_d = if denominator > 0.0 { d.max(numerator / denominator) } else { d };
        self.scalars.copy_(&Tensor::from_slice(&[next_d, numerator, powers[0], powers[1]]));

        let estimate = Estimate { d, next_d, sizes: sizes.clone() };
        let (busy, receiver) = channel::<()>();
        self.shadow_done = Some(receiver);
        rayon::spawn(move || {
            sum_over_sample(
                &mut shadow,
                &mut grad_sums,
                &groups,
                |[start, displacement, mean, square, _], grad_sum, group| {
                    let gradient = grad_sum * scale;
                    blend(mean, BETAS[0], (1.0 - BETAS[0]) * d * gradient);
                    blend(square, BETAS[1], (1.0 - BETAS[1]) * d * d * gradient * gradient);
                    let step = f64::from(*mean) / (f64::from(*square).sqrt() + next_d * EPS);
                    *displacement += (sizes[group]
                        * (decay * (f64::from(*start) - f64::from(*displacement)) + step))
                        as f32;
                    [0.0; 2]
                },
            );
            drop(busy);
        });
        Some(estimate)
    }
}

fn blend(old: &mut f32, kept: f64, added: f64) {
    *old = (kept * f64::from(*old) + added) as f32;
}

/// Calls `work` with each sampled weight's shadow, gradient sum and group, and adds the results in a fixed order.
fn sum_over_sample(
    shadow: &mut Tensor,
    grad_sums: &mut Tensor,
    groups: &[u8],
    work: impl Fn(&mut [f32; 5], f64, usize) -> [f64; 2] + Sync,
) -> Option<[f64; 2]> {
    let add = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
    let (shadow, grad_sums) = (host_floats(shadow).ok()?.as_chunks_mut().0, host_floats(grad_sums).ok()?);
    let chunks = shadow.par_chunks_mut(CHUNK).zip(grad_sums.par_chunks(CHUNK)).zip(groups.par_chunks(CHUNK));
    let sums = chunks.map(|((shadow, grad_sums), groups)| {
        let each = shadow.iter_mut().zip(grad_sums).zip(groups);
        each.map(|((shadow, &grad_sum), &group)| work(shadow, grad_sum.into(), group.into()))
            .fold([0.0; 2], add)
    });
    Some(sums.collect::<Vec<_>>().into_iter().fold([0.0; 2], add))
}

impl Optimizer for Prodigy {
    /// One part estimates `d`, and one more updates each chunk.
    fn parts(&self) -> usize {
        1 + self.chunks.len()
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        if part == 0 {
            // The first step of a warm-up does not count.
            let has_nonzero_rate = update.rates.iter().any(|&rate| rate > 0.0);
            self.estimate = has_nonzero_rate.then(|| self.estimate(update)).flatten();
        } else if let Some(Estimate { d, next_d, sizes }) = self.estimate.clone() {
            // Given `d`, the step is AdamW's on `d` times the gradient.
            let (chunk, moments) = &mut self.chunks[part - 1];
            let gradient = Update { gradient_scale: d * update.gradient_scale, ..*update }
                .gradient(chunk, moments[0].device());
            let settings = AdamWSettings {
                rate: sizes[chunk.group],
                betas: BETAS,
                weight_decay: update.weight_decay,
                eps: next_d * EPS,
            };
            adamw_step(update, chunk, moments, gradient, NO_BIAS_CORRECTION, &settings);
        }
    }

    fn sample(&self, flat: &Tensor) -> Option<Tensor> {
        let positions = &self.positions[usize::from(flat.device().is_cuda())];
        Some(flat.index_select(0, &transfer(positions, flat.device())))
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        let moments = self.chunks.iter_mut().flat_map(|(_, moments)| moments).flat_map(Moment::tensors);
        moments.map(|(_, tensor)| tensor).chain([&mut self.positions[1]]).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        self.wait_for_shadow();
        let mut named = vec![
            ("shadow".into(), self.shadow.shallow_clone()),
            ("scalars".into(), self.scalars.shallow_clone()),
        ];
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
