//! Optimizers over the flat parameter buffer, using only operations that every vendor supports.

mod adafactor;
mod adamw;
mod came;
mod distance;
mod ema;
mod factored;
mod lion;
mod moment;
mod rounding;
mod schedule_free;
mod step_size;

use std::ops::Range;

use coord_job::settings::{self, OptimizerOptions};
use coord_model::resources::OPTIMIZER_CHUNK;
pub use ema::Ema;
pub use rounding::StochasticRounding;
use tch::{Device, Kind, Tensor};

use crate::torch::upload;

/// One tensor in the flat buffer.
#[derive(Clone, Debug)]
pub struct ParamSlice {
    pub range: Range<i64>,
    pub shape: Vec<i64>,
    /// The index of its learning rate in [`Update::rates`].
    pub group: usize,
}

impl ParamSlice {
    fn of(&self, flat: &Tensor) -> Tensor {
        flat.part(&self.range).view(&self.shape[..])
    }
}

/// Values in the layout of the flat buffer, which need not all exist at once.
pub trait Flat {
    fn part(&self, range: &Range<i64>) -> Tensor;
}

impl Flat for Tensor {
    fn part(&self, range: &Range<i64>) -> Tensor {
        self.slice(0, range.start, range.end, 1)
    }
}

pub struct Update<'a> {
    /// Counted from 1.
    pub step: u32,
    pub rates: &'a [f64],
    pub weight_decay: f64,
    pub parameters: &'a Tensor,
    /// Needed if the parameters are bf16.
    pub rounding: Option<&'a StochasticRounding>,
    pub grad_sum: &'a dyn Flat,
    /// [`Optimizer::sample`] of `grad_sum`, if it is on the host already.
    pub sample: Option<&'a Tensor>,
    /// With `sample`, what each tensor has been multiplied by since the last update. It is empty if nothing does that.
    pub rescaled: &'a [f32],
    /// The factor that turns `grad_sum` into the clipped mean gradient.
    pub gradient_scale: f64,
}

impl Update<'_> {
    /// The clipped mean gradient of `slice`, as a copy that the caller may modify.
    fn gradient(&self, slice: &ParamSlice, device: Device) -> Tensor {
        transfer(&self.grad_sum.part(&slice.range).view(&slice.shape[..]), device) * self.gradient_scale
    }

    /// The values of `slice` in fp32. They may be the parameters themselves, so the caller must not modify them.
    fn values(&self, slice: &ParamSlice, device: Device) -> Tensor {
        transfer(&slice.of(self.parameters), device).to_kind(Kind::Float)
    }

    /// Applies weight decay at learning rate `rate`, and subtracts `delta`.
    fn decay_and_subtract(&self, slice: &ParamSlice, rate: f64, delta: Tensor) {
        self.subtract_from_each(std::slice::from_ref(slice), rate, &delta.view([1, -1]));
    }

    /// The same for slices of one size, with a row of `deltas` for each. Several must be bf16, which are copied anyway.
    fn subtract_from_each(&self, slices: &[ParamSlice], rate: f64, deltas: &Tensor) {
        let stored = Vec::from_iter(slices.iter().map(|slice| self.parameters.part(&slice.range)));
        let rows = if let [only] = &stored[..] { only.unsqueeze(0) } else { Tensor::stack(&stored, 0) };
        let (mut values, deltas) = (rows.to_kind(Kind::Float), transfer(deltas, self.parameters.device()));
        if self.weight_decay != 0.0 {
            values *= 1.0 - rate * self.weight_decay;
        }
        values -= deltas;
        if let Some(rounding) = self.rounding {
            for ((slice, row), stored) in slices.iter().zip(values.unbind(0)).zip(stored) {
                rounding.store(self.step, slice.range.start, &row, &stored);
            }
        }
    }
}

fn transfer(tensor: &Tensor, device: Device) -> Tensor {
    if device.is_cuda() { upload(tensor, device) } else { tensor.to_device(device) }
}

pub trait Optimizer {
    /// The number of parts of an update. They run in order.
    fn parts(&self) -> usize;

    /// The values that a part reads and updates. `None` if it depends on others too.
    fn ranges(&self, _part: usize) -> Option<Vec<Range<i64>>> {
        None
    }

    /// Allocates all that it needs before it changes anything, so it can be repeated if memory runs out.
    fn update_part(&mut self, part: usize, update: &Update);

    /// Runs the parts from `done` on, and increments `done` after each.
    fn resume(&mut self, update: &Update, done: &mut usize) {
        while *done < self.parts() {
            self.update_part(*done, update);
            *done += 1;
        }
    }

    fn update(&mut self, update: &Update) {
        self.resume(update, &mut 0);
    }

    /// The values of a flat buffer that an update reads on the host. They are left on the buffer's device.
    fn sample(&self, _flat: &Tensor) -> Option<Tensor> {
        None
    }

    /// What it multiplied the learning rate by in the last update, whose number is `step`.
    fn rate_factor(&self, _step: u32) -> f64 {
        1.0
    }

    /// Replaces the weights that are trained with those that are meant to be used, if they differ.
    fn write_average(&self, _parameters: &Tensor) {}

    /// The state tensors that are on the optimizer's device.
    fn buffers(&mut self) -> Vec<&mut Tensor>;

    /// Views of its whole state. The names are part of the checkpoint format.
    fn state(&mut self) -> Vec<(String, Tensor)>;
}

/// The state may be on another device than the parameters.
pub fn new(
    kind: settings::Optimizer,
    options: &OptimizerOptions,
    tensors: &[ParamSlice],
    device: Device,
) -> Box<dyn Optimizer> {
    use settings::Optimizer::*;
    let (betas @ [first, second, _], eps) = (options.betas(kind), options.eps());
    match kind {
        Adamw | Adamw8bit => {
            Box::new(adamw::AdamW::new(tensors, kind == Adamw8bit, [first, second], eps, device))
        }
        Adafactor => Box::new(adafactor::Adafactor::new(tensors, options, device)),
        Prodigy | Dadaptadam => Box::new(distance::DistanceAdapted::new(kind, options, tensors, device)),
        Lion => Box::new(lion::Lion::new(tensors, [first, second], device)),
        Came => Box::new(came::Came::new(tensors, betas, device)),
        Adamwschedulefree => {
            Box::new(schedule_free::ScheduleFree::new(tensors, [first, second], eps, device))
        }
    }
}

/// Splits each group into flat chunks that are updated one at a time, which bounds temporary memory. A chunk's state is
/// named by its offset, so the chunk size is part of the checkpoint format.
fn flat_chunks(tensors: &[ParamSlice]) -> impl Iterator<Item = ParamSlice> {
    tensors.chunk_by(|a, b| a.group == b.group).flat_map(|group| {
        let (first, end) = (&group[0], group[group.len() - 1].range.end);
        (first.range.start..end).step_by(OPTIMIZER_CHUNK as usize).map(move |start| {
            let end = end.min(start + OPTIMIZER_CHUNK as i64);
            ParamSlice { range: start..end, shape: vec![end - start], group: first.group }
        })
    })
}

/// The factor that clips a gradient of this norm to `max_norm`, as in PyTorch's `clip_grad_norm_`.
pub fn clip_factor(norm: f64, max_norm: f64) -> f64 {
    if max_norm > 0.0 { (max_norm / (norm + 1e-6)).min(1.0) } else { 1.0 }
}
