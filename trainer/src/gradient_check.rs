//! Checks a joining worker against a member by having both compute the same slot. This catches bad GPU memory, a wrong
//! kernel or a damaged model file before the worker's gradients are used.

use anyhow::Result;
use coord_proto::worker::ReferenceGradient;
use coord_step::{Sketch, Slot, Step};
use tch::{Device, Kind, Tensor};

use crate::engine::TrainEngine;
use crate::torch::with_host_floats;

/// The allowed relative errors of the loss and the gradient: first with both workers in fp32, then otherwise.
const TOLERANCE: [(f64, f64); 2] = [(1e-3, 1e-2), (0.1, 0.5)];

pub fn sketch(values: &Tensor) -> Result<Sketch> {
    with_host_floats(&mut values.to_device(Device::Cpu).to_kind(Kind::Float), |values| Sketch::of(values))
}

/// Computes the first slot of the next step. The gradient must be zero, and is zeroed again afterwards.
pub fn reference(engine: &mut TrainEngine) -> Result<ReferenceGradient> {
    let loss = engine.compute_all(Step(engine.state.step).next(), &[Slot(0)])?;
    let gradient = Some(sketch(&engine.grad())?.into());
    engine.clear();
    Ok(ReferenceGradient { loss, gradient, in_fp32: engine.precision() == Kind::Float })
}

/// Describes how `own` differs from `theirs`, if rounding cannot explain it.
pub fn mismatch(theirs: ReferenceGradient, own: ReferenceGradient) -> Option<String> {
    let allowed = TOLERANCE[usize::from(!(theirs.in_fp32 && own.in_fp32))];
    let loss = (own.loss / theirs.loss - 1.0).abs();
    let [theirs, own] = [theirs, own].map(|reference| Sketch::from(reference.gradient.unwrap_or_default()));
    let gradient = theirs.distance(&own);
    (loss > allowed.0 || gradient > allowed.1).then(|| {
        format!(
            "its result for a sample differs from another worker's: the loss is off by {:.1}% and the \
             gradient by {:.1}%. Undo any overclock, update its driver, or empty its agent's cache",
            100.0 * loss,
            100.0 * gradient
        )
    })
}
