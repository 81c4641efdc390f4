//! The training state: parameters and optimizer. It is the same on every member, and is what a checkpoint holds.

use anyhow::{Result, ensure};
use coord_job::Manifest;
use coord_model::Model;
use coord_model::parameters::{Rate, RateSource};
use coord_model::trainable::TrainableSpec;
use coord_proto::worker::MemoryPlan;
use tch::{Device, Kind, Tensor};

use crate::initial_values::initialize;
use crate::job::JobError;
use crate::max_norm::MaxNorm;
use crate::optimizer::{self, Ema, Flat, Optimizer, ParamSlice, StochasticRounding, Update, clip_factor};
use crate::parameters::Parameters;
use crate::torch::with_host_floats;
use crate::weight_files::dims;

pub struct State {
    /// The last step that was applied.
    pub step: u32,
    /// The number of optimizer steps. Under `sync = "local"` it counts only this member's.
    pub(crate) updates: u32,
    pub parameters: Parameters,
    /// Each group of parameters, and its learning rate in the update in progress.
    groups: Vec<Rate>,
    rates: Vec<f64>,
    /// A factor on every rate, for `sync = "local"`.
    pub(crate) rate_scale: f64,
    pub(crate) optimizer: Box<dyn Optimizer>,
    max_norm: Option<MaxNorm>,
    ema: Option<Ema>,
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
        let mut parameters = Parameters::new(model, trainable, &manifest.settings, device);
        initialize(&parameters, model, &manifest.settings)?;
        if !plan.blockwise_update {
            parameters.allocate_gradient(Kind::Float)?;
        }
        let mut groups = Vec::new();
        let slices = Vec::from_iter(parameters.ranges().map(|(parameter, range)| {
            groups.extend(Some(parameter.rate).filter(|rate| groups.last() != Some(rate)));
            ParamSlice { range, shape: dims(&parameter.shape), group: groups.len() - 1 }
        }));
        let max_norm = manifest.settings.lora.max_norm().map(|limit| MaxNorm::new(limit, &parameters));
        let (train, optimizer_device) =
            (&manifest.settings.train, if plan.host_optimizer { Device::Cpu } else { device });
        let optimizer =
            optimizer::new(train.optimizer, &manifest.settings.optimizer, &slices, optimizer_device);
        let ema = train.ema_decay().map(|decay| Ema::new(decay, &slices, optimizer_device));
        let rounding =
            (parameters.values.kind() == Kind::BFloat16).then(|| StochasticRounding::new(train.seed, device));
        Ok(Self {
            step: 0,
            updates: 0,
            parameters,
            rates: Vec::new(),
            rate_scale: 1.0,
            groups,
            optimizer,
            max_norm,
            ema,
            rounding,
        })
    }

    /// Frees what `plan` does not keep on the device.
    pub fn shrink_to(&mut self, plan: MemoryPlan) -> Result<()> {
        if plan.host_optimizer {
            self.optimizer
                .buffers()
                .into_iter()
                .chain(self.ema.iter_mut().flat_map(Ema::buffers))
                .for_each(|tensor| *tensor = tensor.to_device(Device::Cpu));
        }
        if plan.blockwise_update { self.parameters.free_gradient() } else { Ok(()) }
    }

    /// All of the state but the parameters, under the names that checkpoints use.
    pub(crate) fn named_tensors(&mut self) -> Vec<(String, Tensor)> {
        let factors =
            self.max_norm.iter().map(|own| ("max_norm.factors".into(), own.factors.shallow_clone()));
        self.optimizer
            .state()
            .into_iter()
            .chain(factors)
            .chain(self.ema.iter().flat_map(Ema::state))
            .collect()
    }

    /// What the optimizer reads on the host, if anything: some of the gradient, and then the last step's max-norm factors.
    pub fn sample(&self, grad: &Tensor) -> Option<Tensor> {
        let with_factors =
            |sample, own: &MaxNorm| Tensor::cat(&[sample, own.factors.to_device(grad.device())], 0);
        Some(self.max_norm.iter().fold(self.optimizer.sample(grad)?, with_factors))
    }

    /// Divides the summed gradient by the batch size, clips it and steps the optimizer. If memory runs out, call it
    /// again with the same `grad`, and it resumes where it stopped.
    pub fn update(&mut self, manifest: &Manifest, step: u32, grad: &mut ReducedGrad) -> Result<()> {
        let norm = grad.norm()?;
        grad.sample = grad.sample.take().or_else(|| Some(self.sample(&grad.values)?.to_device(Device::Cpu)));
        let (mut sample, mut rescaled) = (grad.sample.as_ref().map(Tensor::shallow_clone), Vec::new());
        if let Some((sample, max_norm)) = sample.as_mut().zip(self.max_norm.as_ref()) {
            let gradients = sample.size()[0] - max_norm.factors.size()[0];
            rescaled = max_norm.by_parameter(&Vec::try_from(sample.slice(0, gradients, None, 1))?);
            *sample = sample.narrow(0, 0, gradients);
        }
        let (update, optimizer, _) = self.begin_update(manifest, step, norm, &grad.values)?;
        optimizer.resume(
            &Update { sample: sample.as_ref(), rescaled: &rescaled, ..update },
            &mut grad.parts_applied,
        );
        self.finish_update(&mut grad.finishing_parts_applied);
        Ok(())
    }

    /// Limits the adapters' norms, updates the average, and counts the update. It starts at part `done`, and increments
    /// that after each.
    pub(crate) fn finish_update(&mut self, done: &mut usize) {
        let limited = self.max_norm.as_ref().map_or(0, MaxNorm::parts);
        while *done < limited + self.ema.as_ref().map_or(0, Ema::parts) {
            match done.checked_sub(limited).zip(self.ema.as_mut()) {
                Some((part, ema)) => ema.update_part(part, self.updates + 1, &self.parameters.values),
                None => self.max_norm.iter().for_each(|max_norm| max_norm.apply_part(*done)),
            }
            *done += 1;
        }
        self.updates += 1;
    }

    /// The learning rate of the update that has just been applied as `step`: the denoiser's, unless only text encoders train.
    pub(crate) fn applied_rate(&self, manifest: &Manifest, step: u32) -> f64 {
        let (settings, steps) = (&manifest.settings, manifest.steps());
        let is_trained = |source: &RateSource| *source != RateSource::Main || !settings.rate().is_zero();
        let source =
            self.groups.iter().map(|group| group.source).find(is_trained).unwrap_or(RateSource::Main);
        settings.rate_of(Rate { source, factor: 1.0, plus_ratio: 1.0 }, step, steps)
            * self.optimizer.rate_factor(self.updates)
    }

    /// Overwrites the weights with the average that the job exports, if it has one.
    pub fn write_average(&self) {
        self.optimizer.write_average(&self.parameters.values);
        self.ema
            .iter()
            .filter(|_| self.updates > 0)
            .for_each(|ema| ema.write_average(&self.parameters.values));
    }

    /// `norm` is that of `grad_sum`. The caller runs the optimizer's parts, and then [`Self::finish_update`].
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
        let steps = manifest.steps();
        self.rates =
            self.groups.iter().map(|&group| self.rate_scale * settings.rate_of(group, step, steps)).collect();
        let update = Update {
            step: self.updates + 1,
            rates: &self.rates,
            weight_decay: settings.weight_decay(),
            parameters: &self.parameters.values,
            rounding: self.rounding.as_ref(),
            grad_sum,
            sample: None,
            rescaled: &[],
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
    finishing_parts_applied: usize,
}

impl ReducedGrad {
    pub fn new(values: Tensor, norm: Option<f64>) -> Self {
        Self { values, norm, sample: None, parts_applied: 0, finishing_parts_applied: 0 }
    }

    pub(crate) fn norm(&mut self) -> Result<f64> {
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
