//! The training state: parameters and optimizer. It is the same on every member, and is what a checkpoint holds.

use anyhow::{Result, ensure};
use coord_job::Manifest;
use coord_model::Model;
use coord_model::trainable::TrainableSpec;
use coord_proto::worker::MemoryPlan;
use tch::{Device, Kind, Tensor};

use crate::job::JobError;
use crate::optimizer::{self, Flat, Optimizer, ParamSlice, StochasticRounding, Update, clip_factor};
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
    rounding: Option<StochasticRounding>,
}

impl State {
    pub fn new(
        manifest: &Manifest,
        model: &Model,
        trainable: TrainableSpec,
        device: Device,
        plan: MemoryPlan,
    ) -> Result<Self> {
        let mut parameters = Parameters::new(model, trainable, &manifest.settings, device)?;
        if !plan.blockwise_update {
            parameters.allocate_gradient(Kind::Float)?;
        }
        let slices = parameters.ranges().map(|(parameter, range)| {
            let (is_text, is_boosted) = parameter.group();
            ParamSlice {
                range,
                shape: dims(&parameter.shape),
                group: 2 * usize::from(is_text) + usize::from(is_boosted),
            }
        });
        let (train, optimizer_device) =
            (&manifest.settings.train, if plan.host_optimizer { Device::Cpu } else { device });
        let optimizer = optimizer::new(train.optimizer, &Vec::from_iter(slices), optimizer_device);
        let rounding =
            (parameters.values.kind() == Kind::BFloat16).then(|| StochasticRounding::new(train.seed, device));
        Ok(Self { step: 0, updates: 0, parameters, optimizer, rounding })
    }

    /// Frees what `plan` does not keep on the device.
    pub fn shrink_to(&mut self, plan: MemoryPlan) -> Result<()> {
        if plan.host_optimizer {
            self.optimizer.buffers().into_iter().for_each(|tensor| *tensor = tensor.to_device(Device::Cpu));
        }
        if plan.blockwise_update { self.parameters.free_gradient() } else { Ok(()) }
    }

    /// The gradient values that the optimizer reads on the host, if any.
    pub fn sample(&self, grad: &Tensor) -> Option<Tensor> {
        self.optimizer.sample(grad)
    }

    /// Divides the summed gradient by the batch size, clips it and steps the optimizer. If memory runs out, call it
    /// again with the same `grad`, and it resumes where it stopped.
    pub fn update(&mut self, manifest: &Manifest, step: u32, grad: &mut ReducedGrad) -> Result<()> {
        let norm = grad.norm()?;
        let (update, optimizer, _) = self.begin_update(manifest, step, norm, &grad.values)?;
        optimizer.resume(&Update { sample: grad.sample.as_ref(), ..update }, &mut grad.parts_applied);
        self.updates += 1;
        Ok(())
    }

    /// `norm` is that of `grad_sum`. The caller runs the optimizer's parts, and then counts the update.
    pub(crate) fn begin_update<'a>(
        &'a mut self,
        manifest: &Manifest,
        step: u32,
        norm: f64,
        grad_sum: &'a dyn Flat,
    ) -> Result<(Update<'a>, &'a mut dyn Optimizer, &'a Parameters)> {
        let (settings, train) = (&manifest.settings, &manifest.settings.train);
        let batch = f64::from(train.batch.get());
        let norm = norm / batch;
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
            rounding: self.rounding.as_ref(),
            grad_sum,
            sample: None,
            gradient_scale: clip_factor(norm, train.max_grad_norm.get()) / batch,
        };
        Ok((update, &mut *self.optimizer, &self.parameters))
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
