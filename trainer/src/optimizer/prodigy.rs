//! As prodigyopt's Prodigy with decoupled decay, bias correction and the warm-up safeguard.
//!
//! Its step size `d` steers every weight, so all members must find exactly the same one, although
//! their vendors round the weights differently. Each therefore finds it from a shadow: the same
//! optimizer on the host, over a sample of the weights, in arithmetic that is the same everywhere.

use tch::{Device, Kind, Tensor};

use super::adamw::{BETAS, EPS};
use super::{Optimizer, Stretch, Update, pieces};
use crate::torch::with_host_floats;

const FIRST_D: f64 = 1e-6;
/// Above this many weights the sample is every eleventh, as prodigyopt's `slice_p` recommends.
const SAMPLED_ABOVE: i64 = 1 << 20;
const STRIDE: usize = 11;

pub(super) struct Prodigy {
    pieces: Vec<(Stretch, [Tensor; 2])>,
    /// The sample's positions in the flat buffer, and how many of them each run of one group has.
    positions: Tensor,
    groups: Vec<(usize, usize)>,
    /// For each: its first value, how far it has moved back from that, its two moments, and Prodigy's `s`.
    shadow: Tensor,
    /// `d`, the numerator of its estimate, and the two betas raised to the number of steps taken.
    scalars: Tensor,
}

impl Prodigy {
    pub fn new(tensors: &[Stretch], device: Device) -> Self {
        let stride =
            if tensors.last().is_some_and(|last| last.range.end > SAMPLED_ABOVE) { STRIDE } else { 1 };
        let sample = |tensor: &Stretch| tensor.range.clone().step_by(stride);
        let positions: Vec<_> = tensors.iter().flat_map(sample).collect();
        let moments = |piece: Stretch| {
            (piece.clone(), [(); 2].map(|()| Tensor::zeros(&piece.shape, (Kind::Float, device))))
        };
        Self {
            pieces: pieces(tensors).map(moments).collect(),
            groups: tensors.iter().map(|tensor| (tensor.group, sample(tensor).count())).collect(),
            shadow: Tensor::zeros([positions.len() as i64, 5], (Kind::Float, Device::Cpu)),
            positions: Tensor::from_slice(&positions),
            scalars: Tensor::from_slice(&[FIRST_D, 0.0, 1.0, 1.0]),
        }
    }

    fn sample(&self, flat: &Tensor) -> Tensor {
        flat.index_select(0, &self.positions.to_device(flat.device())).to_device(Device::Cpu)
    }

    /// Takes the shadow's step. Returns the old `d`, the new one, and each group's step size.
    fn estimate(&mut self, update: &Update) -> Option<(f64, f64, [f64; 4])> {
        let [d, numerator, first, second] = [0, 1, 2, 3].map(|at| self.scalars.double_value(&[at]));
        if first == 1.0 {
            self.shadow.select(1, 0).copy_(&self.sample(update.parameters));
        }
        let (powers, memory) = ([first * BETAS[0], second * BETAS[1]], BETAS[1].sqrt());
        let sizes = update.rates.map(|rate| d * rate * (1.0 - powers[1]).sqrt() / (1.0 - powers[0]));
        let gradients = Vec::<f32>::try_from(self.sample(update.total)).ok()?;
        let groups = || self.groups.iter().flat_map(|&(group, count)| std::iter::repeat_n(group, count));
        let advance = |shadow: &mut [f32]| {
            let (shadow, mut numerator, mut denominator) =
                (shadow.as_chunks_mut().0, memory * numerator, 0.0);
            for (([_, back, mean, square, s], &total), group) in
                shadow.iter_mut().zip(&gradients).zip(groups())
            {
                let gradient = f64::from(total) * update.gradient_scale;
                let blend =
                    |old: &mut f32, kept: f64, added: f64| *old = (kept * f64::from(*old) + added) as f32;
                numerator += d / FIRST_D * sizes[group] * gradient * f64::from(*back);
                blend(mean, BETAS[0], (1.0 - BETAS[0]) * d * gradient);
                blend(square, BETAS[1], (1.0 - BETAS[1]) * d * d * gradient * gradient);
                blend(s, memory, d / FIRST_D * d * gradient);
                denominator += f64::from(s.abs());
            }
            let next = if denominator > 0.0 { d.max(numerator / denominator) } else { d };
            for ([start, back, mean, square, _], group) in shadow.iter_mut().zip(groups()) {
                let decay = update.weight_decay * (f64::from(*start) - f64::from(*back));
                *back += (sizes[group]
                    * (decay + f64::from(*mean) / (f64::from(*square).sqrt() + next * EPS)))
                    as f32;
            }
            (next, numerator)
        };
        let (next, numerator) = with_host_floats(&mut self.shadow.shallow_clone(), advance).ok()?;
        self.scalars.copy_(&Tensor::from_slice(&[next, numerator, powers[0], powers[1]]));
        Some((d, next, sizes))
    }
}

impl Optimizer for Prodigy {
    fn update(&mut self, update: &Update) {
        // The first step of a warm-up does not count.
        let is_moving = update.rates.iter().any(|&rate| rate > 0.0);
        let Some((d, next, sizes)) = is_moving.then(|| self.estimate(update)).flatten() else { return };
        for (piece, [mean, square]) in &mut self.pieces {
            let mut gradient = update.gradient(piece, mean.device()).g_mul_scalar_(d);
            let mean = mean.lerp_(&gradient, 1.0 - BETAS[0]);
            let denominator =
                square.lerp_(&gradient.square_(), 1.0 - BETAS[1]).sqrt().g_add_scalar_(next * EPS);
            update.step_by(piece, sizes[piece.group], (mean / denominator).g_mul_scalar_(sizes[piece.group]));
        }
    }

    fn tensors(&mut self) -> Vec<(String, &mut Tensor)> {
        let each = self.pieces.iter_mut().flat_map(|(piece, [mean, square])| {
            [("exp_avg", mean), ("exp_avg_sq", square)]
                .map(|(name, moment)| (format!("{name}.{}", piece.range.start), moment))
        });
        each.collect()
    }

    fn host_tensors(&self) -> Vec<(String, &Tensor)> {
        vec![("shadow".into(), &self.shadow), ("scalars".into(), &self.scalars)]
    }
}
