//! CAME (Luo et al., "Confidence-guided Adaptive Memory Efficient Optimization", 2023), as in came-pytorch: Adafactor with
//! momentum, which is trusted less where the updates stray from it.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::factored::{Batch, Means};
use super::{Optimizer, ParamSlice, Update};

const RESIDUAL_EPS: f64 = 1e-16;

pub(super) struct Came {
    batches: Vec<(Batch, Averages)>,
    betas: [f64; 3],
}

struct Averages {
    squares: Means,
    momentum: Tensor,
    /// The mean squared difference between an update and the momentum. Vectors do not use it.
    residuals: Means,
}

impl Came {
    pub fn new(tensors: &[ParamSlice], betas: [f64; 3], device: Device) -> Self {
        let with_averages = |batch: Batch| {
            let momentum = Tensor::zeros(batch.shape(), (Kind::Float, device));
            let averages =
                Averages { squares: batch.zero_means(device), momentum, residuals: batch.zero_means(device) };
            (batch, averages)
        };
        Self { batches: Batch::all(tensors).into_iter().map(with_averages).collect(), betas }
    }
}

impl Optimizer for Came {
    fn parts(&self) -> usize {
        self.batches.len()
    }

    fn ranges(&self, part: usize) -> Option<Vec<Range<i64>>> {
        Some(self.batches[part].0.ranges())
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let ((batch, old), weights) = (&mut self.batches[part], self.betas.map(|beta| 1.0 - beta));
        let (rows, squares) = batch.normalized_gradient(update, &old.squares, weights[1]);
        let mut shaped = rows.view_as(&old.momentum);
        let momentum = old.momentum.lerp(&shaped, weights[0]);
        // The update's memory is reused for the residuals, and then for the step.
        let residuals =
            old.residuals.lerp(&shaped.g_sub_(&momentum).square_().g_add_scalar_(RESIDUAL_EPS), weights[2]);
        shaped.copy_(&momentum);
        if residuals.is_factored() {
            residuals.divide_by_root(&mut shaped);
        }
        batch.subtract(update, update.rates[batch.group()], rows);
        *old = Averages { squares, momentum, residuals };
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        let all = self.batches.iter_mut().flat_map(|(_, Averages { squares, momentum, residuals })| {
            squares.0.iter_mut().chain(&mut residuals.0).chain([momentum])
        });
        all.collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        let named = |(batch, own): &(Batch, Averages)| {
            [
                ("exp_avg_sq", &own.squares.0[..]),
                ("exp_avg_res", &own.residuals.0),
                ("exp_avg", std::slice::from_ref(&own.momentum)),
            ]
            .map(|(name, tensors)| batch.named(name, tensors))
        };
        self.batches.iter().flat_map(named).flatten().collect()
    }
}
