//! The Lion optimizer (Chen et al., 2023).

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::{Optimizer, ParamSlice, Update, flat_chunks};

pub(super) struct Lion {
    /// Each chunk of the parameters, with its momentum.
    chunks: Vec<(ParamSlice, Tensor)>,
    betas: [f64; 2],
}

impl Lion {
    pub fn new(tensors: &[ParamSlice], betas: [f64; 2], device: Device) -> Self {
        let chunks = flat_chunks(tensors)
            .map(|chunk| (chunk.clone(), Tensor::zeros(chunk.shape, (Kind::Float, device))));
        Self { chunks: chunks.collect(), betas }
    }
}

impl Optimizer for Lion {
    fn parts(&self) -> usize {
        self.chunks.len()
    }

    fn ranges(&self, part: usize) -> Option<Vec<Range<i64>>> {
        Some(vec![self.chunks[part].0.range.clone()])
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let (chunk, momentum) = &mut self.chunks[part];
        let (gradient, rate) = (update.gradient(chunk, momentum.device()), update.rates[chunk.group]);
        update.decay_and_subtract(
            chunk,
            rate,
            momentum.lerp(&gradient, 1.0 - self.betas[0]).sign_().g_mul_scalar_(rate),
        );
        let _ = momentum.lerp_(&gradient, 1.0 - self.betas[1]);
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        self.chunks.iter_mut().map(|(_, momentum)| momentum).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        self.chunks
            .iter()
            .map(|(chunk, momentum)| (format!("exp_avg.{}", chunk.range.start), momentum.shallow_clone()))
            .collect()
    }
}
