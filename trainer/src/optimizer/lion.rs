use tch::{Device, Kind, Tensor};

use super::{Optimizer, ParamSlice, Update, pieces};

const BETAS: [f64; 2] = [0.9, 0.99];

/// Each piece with its momentum.
pub(super) struct Lion(Vec<(ParamSlice, Tensor)>);

impl Lion {
    pub fn new(tensors: &[ParamSlice], device: Device) -> Self {
        Self(
            pieces(tensors)
                .map(|piece| (piece.clone(), Tensor::zeros(piece.shape, (Kind::Float, device))))
                .collect(),
        )
    }
}

impl Optimizer for Lion {
    fn parts(&self) -> usize {
        self.0.len()
    }

    fn update_part(&mut self, part: usize, update: &Update) {
        let (piece, momentum) = &mut self.0[part];
        let (gradient, rate) = (update.gradient(piece, momentum.device()), update.rates[piece.group]);
        update.step_by(piece, rate, momentum.lerp(&gradient, 1.0 - BETAS[0]).sign_().g_mul_scalar_(rate));
        let _ = momentum.lerp_(&gradient, 1.0 - BETAS[1]);
    }

    fn buffers(&mut self) -> Vec<&mut Tensor> {
        self.0.iter_mut().map(|(_, momentum)| momentum).collect()
    }

    fn state(&mut self) -> Vec<(String, Tensor)> {
        self.0
            .iter()
            .map(|(piece, momentum)| (format!("exp_avg.{}", piece.range.start), momentum.shallow_clone()))
            .collect()
    }
}
