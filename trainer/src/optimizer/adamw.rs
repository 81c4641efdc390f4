use tch::{Device, Kind, Tensor};

use super::moment::Moment;
use super::{Optimizer, Stretch, Update, pieces};
use crate::torch::{AdamWSettings, fused_adamw};

pub(super) const BETAS: [f64; 2] = [0.9, 0.999];
pub(super) const EPS: f64 = 1e-8;

/// Each piece with the running means of its gradient and of that squared.
pub(super) struct AdamW(Vec<(Stretch, [Moment; 2])>);

impl AdamW {
    pub fn new(tensors: &[Stretch], in_bytes: bool, device: Device) -> Self {
        Self(
            pieces(tensors)
                .map(|piece| (piece.clone(), Moment::pair(in_bytes, piece.shape[0], device)))
                .collect(),
        )
    }
}

impl Optimizer for AdamW {
    fn update(&mut self, update: &Update) {
        let corrections = BETAS.map(|beta| 1.0 - beta.powf(update.step.into()));
        for (piece, [mean, square]) in &mut self.0 {
            let (mut gradient, rate) = (update.gradient(piece, mean.device()), update.rates[piece.group]);
            if let (Moment::Full(mean), Moment::Full(square)) = (&*mean, &*square)
                && mean.device() == update.parameters.device()
            {
                let step = Tensor::full([], i64::from(update.step), (Kind::Float, mean.device()));
                let settings =
                    AdamWSettings { rate, betas: BETAS, weight_decay: update.weight_decay, eps: EPS };
                fused_adamw([&piece.of(update.parameters), &gradient, mean, square, &step], &settings);
                continue;
            }
            let mean = mean.blend(&gradient, 1.0 - BETAS[0]);
            let mut denominator = square.blend(&gradient.square_(), 1.0 - BETAS[1]).sqrt();
            denominator /= corrections[1].sqrt();
            denominator += EPS;
            let mut change = mean / denominator;
            change *= rate / corrections[0];
            update.step_by(piece, rate, change);
        }
    }

    fn tensors(&mut self) -> Vec<(String, &mut Tensor)> {
        let mut tensors = Vec::new();
        for (piece, moments) in &mut self.0 {
            for (name, moment) in ["exp_avg", "exp_avg_sq"].into_iter().zip(moments) {
                tensors.extend(
                    moment
                        .tensors()
                        .map(|(part, tensor)| (format!("{name}.{}.{part}", piece.range.start), tensor)),
                );
            }
        }
        tensors
    }
}
