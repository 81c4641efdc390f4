//! The Lion optimizer (Chen et al., 2023).

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::{Optimizer, ParamSlice, Update, flat_chunks};

const BETAS: [f64; 2] = [0.9, 0.99];

/// Each chunk of the parameters, with its momentum.
pub(super) struct Lion(Vec<(ParamSlice, Tensor)>);

impl Lion {
    pub fn new(tensors: &[ParamSlice], device: Device) -> Self {
        Self(
            flat_chunks(tensors)
                .map(|chunk| (chunk.clone(), Tensor::zeros(chunk.shape, (Kind::Float, device))))
                .collect(),
        )
    }
}

impl Optimizer for Lion {
    fn parts(&self) -> usize {
        self.0.len()
    }

    fn ranges(&self, part: usize) -> Option<Vec<Range<i64>>> {
        Some(vec![self.0[part].0.range.clone()])
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let (chunk, momentum) = &mut self.0[part];
        let (gradient, rate) = (update.gradient(chunk, momentum.device()), update.rates[chunk.group]);
        update.decay_and_subtract(
            chunk,
            rate,
            momentum.lerp(&gradient, 1.0 - BETAS[0]).sign_().g_mul_scalar_(rate),
        );
        let _ = momentum.lerp_(&gradient, 1.0 - BETAS[1]);
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        self.0.iter_mut().map(|(_, momentum)| momentum).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        self.0
            .iter()
            .map(|(chunk, momentum)| (format!("exp_avg.{}", chunk.range.start), momentum.shallow_clone()))
            .collect()
    }
}
