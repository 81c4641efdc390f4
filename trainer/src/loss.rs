//! The loss of a pass. The Huber and smooth L1 losses follow kohya's trainer.

use coord_job::settings::LossKind;
use tch::{Device, Kind, Reduction, Tensor};

use crate::family::{Named, TrainingSample, named};
use crate::torch::upload;

const TARGET: &str = "target";
const WEIGHTS: &str = "weights";
const HUBER_C: &str = "huber_c";
const MASK: &str = "mask";

/// What [`loss`] needs of the samples.
pub fn inputs(kind: LossKind, samples: &[TrainingSample], device: Device) -> Named {
    let concatenated =
        |part: fn(&TrainingSample) -> Tensor| Tensor::cat(&Vec::from_iter(samples.iter().map(part)), 0);
    let scalars = |number: fn(&TrainingSample) -> f64| {
        Tensor::from_slice(&Vec::from_iter(samples.iter().map(|sample| number(sample) as f32)))
    };
    let mut inputs = vec![
        (TARGET, concatenated(|sample| sample.target.shallow_clone())),
        (WEIGHTS, scalars(|sample| sample.weight)),
    ];
    if kind != LossKind::L2 {
        inputs.push((HUBER_C, scalars(|sample| sample.huber_c).view([-1, 1, 1, 1])));
    }
    if samples.iter().any(|sample| sample.mask.is_some()) {
        let mask = |sample: &TrainingSample| {
            sample
                .mask
                .as_ref()
                .map_or_else(|| sample.target.narrow(1, 0, 1).ones_like(), Tensor::shallow_clone)
        };
        inputs.push((MASK, concatenated(mask)));
    }
    named(inputs.into_iter().map(|(name, tensor)| (name, upload(&tensor, device))))
}

/// The weighted sum of each sample's mean loss.
pub fn loss(kind: LossKind, predicted: &Tensor, inputs: &Named) -> Tensor {
    let mut errors = predicted.mse_loss(&inputs[TARGET], Reduction::None);
    if kind != LossKind::L2 {
        let huber_c = &inputs[HUBER_C];
        errors = ((errors + huber_c.square()).sqrt() - huber_c) * 2.0;
        errors = if kind == LossKind::Huber { errors * huber_c } else { errors };
    }
    if let Some(mask) = inputs.get(MASK) {
        errors *= mask;
    }
    errors.mean_dim(&[1, 2, 3][..], false, Kind::Float).dot(&inputs[WEIGHTS])
}
