//! Estimates the step size `d` of Prodigy and D-Adaptation.
//!
//! It affects every weight, so all members must compute exactly the same one, although vendors round the weights
//! differently. Each therefore computes it from a shadow copy: the same optimizer on the host, over a sample of the
//! weights, in arithmetic that is identical everywhere.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use coord_job::settings::{self, NonNegative, OptimizerOptions};
use rayon::prelude::*;
use tch::{Device, Kind, Tensor};

use super::{ParamSlice, Update, transfer};
use crate::torch::host_floats;

/// Above this many weights the sample is every eleventh, as prodigyopt's `slice_p` recommends.
const SAMPLED_ABOVE: i64 = 1 << 20;
const STRIDE: usize = 11;
/// Threads sum the sample in chunks of this size, so the result does not depend on how many there are.
const CHUNK: usize = 1 << 15;

/// The optimizer's arguments.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub is_prodigy: bool,
    pub betas: [f64; 3],
    pub eps: f64,
    d0: f64,
    d_coef: f64,
    growth_rate: Option<f64>,
    decouples: bool,
    corrects_bias: bool,
    safeguards_warmup: bool,
}

/// A sampled weight's initial value, that minus its current value, its two moments, and the algorithm's `s`.
type Shadow = [f32; 5];

#[derive(Clone)]
pub(super) struct Estimate {
    pub d: f64,
    pub next_d: f64,
    /// Each group's step size.
    pub sizes: Arc<[f64]>,
}

fn blend(old: &mut f32, kept: f64, added: f64) {
    *old = (kept * f64::from(*old) + added) as f32;
}

fn weight([start, displacement, ..]: &Shadow) -> f64 {
    f64::from(*start) - f64::from(*displacement)
}

impl Rule {
    pub fn new(kind: settings::Optimizer, options: &OptimizerOptions) -> Self {
        let is_prodigy = kind == settings::Optimizer::Prodigy;
        Self {
            is_prodigy,
            betas: options.betas(kind),
            eps: options.eps(),
            d0: options.d0.map_or(1e-6, NonNegative::get),
            d_coef: options.d_coef.map_or(1.0, NonNegative::get),
            growth_rate: options.growth_rate.map(NonNegative::get),
            decouples: options.decouple.unwrap_or(true),
            corrects_bias: options.use_bias_correction.unwrap_or(is_prodigy),
            safeguards_warmup: options.safeguard_warmup.unwrap_or(true),
        }
    }

    /// The weight decay that is added to the gradient, and that which is applied directly. One is zero.
    pub fn decays(self, decay: f64) -> [f64; 2] {
        if self.decouples { [0.0, decay] } else { [decay, 0.0] }
    }

    /// Updates a weight's `s`. Returns its terms of the estimate's numerator and denominator.
    fn observe(
        self,
        [_, displacement, _, square, s]: &mut Shadow,
        gradient: f64,
        d: f64,
        size: f64,
    ) -> [f64; 2] {
        let beta = self.betas[2];
        if self.is_prodigy {
            blend(s, beta, d / self.d0 * if self.safeguards_warmup { d } else { size } * gradient);
            return [d / self.d0 * size * gradient * f64::from(*displacement), f64::from(s.abs())];
        }
        let added = (1.0 - beta) * size * gradient * f64::from(*s) / (f64::from(*square).sqrt() + self.eps);
        blend(s, beta, (1.0 - beta) * size * gradient);
        [added, (1.0 - beta) * f64::from(s.abs())]
    }

    /// Updates a weight and its moments as the device does.
    fn step(self, shadow: &mut Shadow, gradient: f64, estimate: &Estimate, size: f64, decay: f64) {
        let (&Estimate { d, next_d, .. }, [first, second, _], value) = (estimate, self.betas, weight(shadow));
        let [_, displacement, mean, square, _] = shadow;
        *displacement += if self.is_prodigy {
            blend(mean, first, (1.0 - first) * d * gradient);
            blend(square, second, (1.0 - second) * d * d * gradient * gradient);
            size * (decay * value + f64::from(*mean) / (f64::from(*square).sqrt() + next_d * self.eps))
        } else {
            blend(mean, first, (1.0 - first) * size * gradient);
            blend(square, second, (1.0 - second) * gradient * gradient);
            size * decay * value + f64::from(*mean) / (f64::from(*square).sqrt() + self.eps)
        } as f32;
    }

    /// The next `d`, and the highest of Prodigy's estimates so far, which `d` grows towards.
    fn grow(self, [d, highest]: [f64; 2], estimate: f64) -> [f64; 2] {
        let estimate = self.d_coef * estimate;
        let Some(growth) = self.growth_rate else { return [d.max(estimate); 2] };
        if !self.is_prodigy {
            return [d.max(estimate.min(d * growth)); 2];
        }
        // Prodigy does not limit its first growth.
        let (d, highest) = (if d == self.d0 { d.max(estimate) } else { d }, highest.max(estimate));
        [highest.min(d * growth), highest]
    }
}

pub(super) struct Estimator {
    rule: Rule,
    /// The sample's positions in the flat buffer: on the host, and on the optimizer's device.
    positions: [Tensor; 2],
    /// The tensor of each sampled weight, and the learning rate group of each tensor.
    tensors: Arc<[u32]>,
    groups: Vec<usize>,
    /// One [`Shadow`] for each sampled weight.
    shadow: Tensor,
    /// Closes when another thread has finished the shadow's last step.
    shadow_done: Option<Receiver<()>>,
    /// `d`, the numerator of its estimate, and the two betas raised to the number of steps taken.
    scalars: Tensor,
    highest: Tensor,
}

impl Estimator {
    pub fn new(rule: Rule, tensors: &[ParamSlice], device: Device) -> Self {
        let stride =
            if tensors.last().is_some_and(|last| last.range.end > SAMPLED_ABOVE) { STRIDE } else { 1 };
        let sample = |tensor: &ParamSlice| tensor.range.clone().step_by(stride);
        let positions = Tensor::from_slice(&Vec::from_iter(tensors.iter().flat_map(sample)));
        Self {
            rule,
            tensors: tensors
                .iter()
                .zip(0..)
                .flat_map(|(tensor, index)| sample(tensor).map(move |_| index))
                .collect(),
            groups: tensors.iter().map(|tensor| tensor.group).collect(),
            shadow: Tensor::zeros([positions.size()[0], 5], (Kind::Float, Device::Cpu)),
            shadow_done: None,
            positions: [positions.shallow_clone(), positions.to_device(device)],
            scalars: Tensor::from_slice(&[rule.d0, 0.0, 1.0, 1.0]),
            highest: Tensor::from_slice(&[rule.d0]),
        }
    }

    fn wait_for_shadow(&mut self) {
        let _ = self.shadow_done.take().map(|busy| busy.recv());
    }

    pub fn sample(&self, flat: &Tensor) -> Tensor {
        let positions = &self.positions[usize::from(flat.device().is_cuda())];
        flat.index_select(0, &transfer(positions, flat.device()))
    }

    /// Finds the next `d`. The rest of the shadow's step runs on other threads, while the next gradient is computed.
    pub fn estimate(&mut self, update: &Update) -> Option<Estimate> {
        self.wait_for_shadow();
        let (rule, [d, numerator, first, second]) =
            (self.rule, [0, 1, 2, 3].map(|at| self.scalars.double_value(&[at])));
        let on_host = |flat: &Tensor| self.sample(flat).to_device(Device::Cpu);
        let is_first = first == 1.0;
        if is_first {
            self.shadow.select(1, 0).copy_(&on_host(update.parameters));
        }
        let whole = update.grad_sum.part(&(0..update.parameters.size()[0]));
        let mut grad_sums = update.sample.map_or_else(|| on_host(&whole), Tensor::shallow_clone);
        let powers = [first * rule.betas[0], second * rule.betas[1]];
        let size = |rate: &f64| {
            if rule.corrects_bias {
                d * rate * (1.0 - powers[1]).sqrt() / (1.0 - powers[0])
            } else {
                d * rate
            }
        };
        let sizes: Arc<[f64]> = update.rates.iter().map(size).collect();
        let tensor_sizes = Vec::from_iter(self.groups.iter().map(|&group| sizes[group]));

        let (mut shadow, tensors) = (self.shadow.shallow_clone(), self.tensors.clone());
        let (scale, [coupled, decay]) = (update.gradient_scale, rule.decays(update.weight_decay));
        let gradient = move |shadow: &Shadow, grad_sum: f64| grad_sum * scale + coupled * weight(shadow);
        let rescaled = if is_first { &[] } else { update.rescaled };
        let [added, denominator] =
            sum_over_sample(&mut shadow, &mut grad_sums, &tensors, |shadow, grad_sum, tensor| {
                if let Some(&factor) = rescaled.get(tensor) {
                    shadow[1] += ((1.0 - f64::from(factor)) * weight(shadow)) as f32;
                }
                let (size, gradient) = (tensor_sizes[tensor], gradient(shadow, grad_sum));
                if size > 0.0 { rule.observe(shadow, gradient, d, size) } else { [0.0; 2] }
            })?;
        let (numerator, known) = (rule.betas[2] * numerator + added, [d, self.highest.double_value(&[0])]);
        let [next_d, highest] =
            if denominator > 0.0 { rule.grow(known, numerator / denominator) } else { known };
        self.scalars.copy_(&Tensor::from_slice(&[next_d, numerator, powers[0], powers[1]]));
        let _ = self.highest.fill_(highest);

        let (estimate, (busy, receiver)) = (Estimate { d, next_d, sizes }, channel::<()>());
        self.shadow_done = Some(receiver);
        let result = estimate.clone();
        rayon::spawn(move || {
            sum_over_sample(&mut shadow, &mut grad_sums, &tensors, |shadow, grad_sum, tensor| {
                let (size, gradient) = (tensor_sizes[tensor], gradient(shadow, grad_sum));
                if size > 0.0 {
                    rule.step(shadow, gradient, &estimate, size, decay);
                }
                [0.0; 2]
            });
            drop(busy);
        });
        Some(result)
    }

    /// Its one tensor on the optimizer's device.
    pub fn buffer(&mut self) -> &mut Tensor {
        &mut self.positions[1]
    }

    pub fn state(&mut self) -> Vec<(String, Tensor)> {
        self.wait_for_shadow();
        // Without a limit on its growth, `d` is the highest estimate, and checkpoints hold it once.
        let highest = self.rule.growth_rate.map(|_| ("d_max", &self.highest));
        let named = [("shadow", &self.shadow), ("scalars", &self.scalars)].into_iter().chain(highest);
        named.map(|(name, tensor)| (name.into(), tensor.shallow_clone())).collect()
    }
}

/// Calls `work` with each sampled weight's shadow, gradient sum and tensor, and adds the results in a fixed order.
fn sum_over_sample(
    shadow: &mut Tensor,
    grad_sums: &mut Tensor,
    tensors: &[u32],
    work: impl Fn(&mut Shadow, f64, usize) -> [f64; 2] + Sync,
) -> Option<[f64; 2]> {
    let add = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
    let (shadow, grad_sums) = (host_floats(shadow).ok()?.as_chunks_mut().0, host_floats(grad_sums).ok()?);
    let chunks = shadow.par_chunks_mut(CHUNK).zip(grad_sums.par_chunks(CHUNK)).zip(tensors.par_chunks(CHUNK));
    let sums = chunks.map(|((shadow, grad_sums), tensors)| {
        let each = shadow.iter_mut().zip(grad_sums).zip(tensors);
        each.map(|((shadow, &grad_sum), &tensor)| work(shadow, grad_sum.into(), tensor as usize))
            .fold([0.0; 2], add)
    });
    Some(sums.collect::<Vec<_>>().into_iter().fold([0.0; 2], add))
}
