//! The training state: parameters and optimizer. It is the same on every member, and is what a checkpoint holds.

use anyhow::{Result, ensure};
use coord_job::Manifest;
use coord_model::Model;
use coord_model::trainable::TrainableSpec;
use tch::{Device, Tensor};

use crate::job::JobError;
use crate::optimizer::{self, Optimizer, ParamSlice, Update, clip_factor};
use crate::parameters::Parameters;
use crate::torch::with_host_floats;
use crate::weight_files::dims;

pub struct State {
    /// The last step that was applied.
    pub step: u32,
    /// The number of optimizer steps. Under `sync = "local"` it counts only this member's.
    pub(crate) updates: u32,
    pub parameters: Parameters,
    pub(crate) optimizer: Box<dyn Optimizer>,
}

impl State {
    pub fn new(
        manifest: &Manifest,
        model: &Model,
        trainable: TrainableSpec,
        device: Device,
        optimizer_device: Device,
    ) -> Result<Self> {
        let parameters = Parameters::new(model, trainable, &manifest.settings, device)?;
        let slices = parameters.ranges().map(|(parameter, range)| {
            let (is_text, is_boosted) = parameter.group();
            ParamSlice {
                range,
                shape: dims(&parameter.shape),
                group: 2 * usize::from(is_text) + usize::from(is_boosted),
            }
        });
        let optimizer =
            optimizer::new(manifest.settings.train.optimizer, &Vec::from_iter(slices), optimizer_device);
        Ok(Self { step: 0, updates: 0, parameters, optimizer })
    }

    pub fn move_optimizer(&mut self, device: Device) {
        self.optimizer.buffers().into_iter().for_each(|tensor| *tensor = tensor.to_device(device));
    }

    /// The gradient values that the optimizer reads on the host, if any.
    pub fn sample(&self, grad: &Tensor) -> Option<Tensor> {
        self.optimizer.sample(grad)
    }

    /// Divides the summed gradient by the batch size, clips it and steps the optimizer. If memory runs out, call it
    /// again with the same `grad`, and it resumes where it stopped.
    pub fn update(&mut self, manifest: &Manifest, step: u32, grad: &mut ReducedGrad) -> Result<()> {
        let (settings, train) = (&manifest.settings, &manifest.settings.train);
        let batch = f64::from(train.batch.get());
        let norm = grad.norm()? / batch;
        ensure!(
            norm.is_finite(),
            JobError(format!("the gradient of step {step} overflowed; lower `learning_rate`"))
        );
        let [main, text] = [Some(&settings.rate()), train.text_rate()]
            .map(|rate| rate.map_or(0.0, |rate| train.scheduled(rate, step, manifest.steps())));
        let boost = settings.lora.plus_ratio.get();
        let update = Update {
            step: self.updates + 1,
            rates: [main, main * boost, text, text * boost],
            weight_decay: settings.weight_decay(),
            parameters: &self.parameters.values,
            grad_sum: &grad.values,
            sample: grad.sample.as_ref(),
            gradient_scale: clip_factor(norm, train.max_grad_norm.get()) / batch,
        };
        self.optimizer.resume(&update, &mut grad.parts_applied);
        self.updates += 1;
        Ok(())
    }
}

/// A step's gradient, summed over the whole batch, with what the host has already read of it. Under `sync = "local"` it
/// holds a round's weight delta.
pub struct ReducedGrad {
    pub values: Tensor,
    pub norm: Option<f64>,
    /// [`State::sample`], on the host.
    pub sample: Option<Tensor>,
    parts_applied: usize,
}

impl ReducedGrad {
    pub fn new(values: Tensor, norm: Option<f64>) -> Self {
        Self { values, norm, sample: None, parts_applied: 0 }
    }

    fn norm(&mut self) -> Result<f64> {
        let known = self.norm.map_or_else(|| norm(&self.values).map(|norm| norm.double_value(&[])), Ok)?;
        Ok(*self.norm.insert(known))
    }
}

/// The L2 norm. On the host it is summed in a fixed order, so every member that holds the gradient there clips by
/// exactly the same factor, whatever its vendor and thread count.
pub fn norm(grad: &Tensor) -> Result<Tensor> {
    if grad.device() != Device::Cpu {
        return Ok(grad.norm());
    }
    with_host_floats(&mut grad.shallow_clone(), |values| {
        let mut lanes = [0f64; 8];
        for chunk in values.chunks(lanes.len()) {
            lanes
                .iter_mut()
                .zip(chunk)
                .for_each(|(lane, &value)| *lane += f64::from(value) * f64::from(value));
        }
        Tensor::from(lanes.iter().sum::<f64>().sqrt())
    })
}
