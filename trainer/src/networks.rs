//! A family's networks with a job's parameters in place, and the loss between them and their lessons.

use std::rc::Rc;

use anyhow::Result;
use coord_job::settings::{LossKind, Settings};
use coord_model::Model;
use tch::{Kind, Reduction, Tensor};

use crate::family::{Family, GenerationInputs, StableDiffusion, TextCache, TrainingSample};
use crate::nn::{BlockRunner, Dropout, Placement};
use crate::parameters::Parameters;
use crate::torch::{attempt, upload};
use crate::working_copy::WorkingCopy;

pub struct Networks {
    pub family: Box<dyn Family>,
    working_copy: Option<WorkingCopy>,
    dropout: Rc<Dropout>,
    loss: LossKind,
}

impl Networks {
    pub fn load(
        model: &Model,
        settings: &Settings,
        placement: Placement,
        parameters: &Parameters,
        prompts: (Option<&[Vec<u32>]>, &TextCache),
    ) -> Result<Self> {
        let dropout = Rc::new(Dropout::new(&settings.lora, placement));
        let working_copy =
            placement.working_copy.then(|| WorkingCopy::new(parameters, placement.compute)).transpose()?;
        working_copy.iter().for_each(WorkingCopy::refresh);
        let parameters = working_copy.as_ref().map_or(parameters, |copy| &copy.parameters);
        let family =
            Box::new(StableDiffusion::load(model, settings, placement, (parameters, &dropout), prompts)?);
        Ok(Self { family, working_copy, dropout, loss: settings.loss.kind })
    }

    /// Adds `scale` times the lessons' gradients to the parameters' sum, and returns their loss.
    pub fn learn(
        &self,
        samples: &[TrainingSample],
        gradient_checkpointing: bool,
        scale: f64,
    ) -> Result<Tensor> {
        let mut runner = BlockRunner::new(gradient_checkpointing);
        let value = attempt(|| {
            self.working_copy.iter().for_each(WorkingCopy::refresh);
            self.dropout.begin_pass(&Vec::from_iter(samples.iter().map(|sample| sample.randomness)));
            let loss = loss(self.loss, &self.family.predict(&mut runner, samples)?, samples);
            let value = loss.detach();
            runner.backward(if scale == 1.0 { loss } else { loss * scale })?;
            self.working_copy.iter().for_each(WorkingCopy::add_gradients_to_master);
            Ok(value)
        });
        self.dropout.end_pass();
        value
    }

    /// The sum of the lessons' mean squared errors.
    pub fn evaluate(&self, samples: &[TrainingSample]) -> Result<f64> {
        let _no_grad = tch::no_grad_guard();
        self.working_copy.iter().for_each(WorkingCopy::refresh);
        Ok(loss(LossKind::L2, &self.family.predict(&mut BlockRunner::new(false), samples)?, samples)
            .double_value(&[]))
    }

    /// The latents of a new image.
    pub fn draw(&self, inputs: &GenerationInputs) -> Result<Tensor> {
        self.working_copy.iter().for_each(WorkingCopy::refresh);
        self.family.draw(inputs)
    }
}

/// The weighted sum of each lesson's mean loss. The robust kinds are kohya's.
fn loss(kind: LossKind, predicted: &Tensor, samples: &[TrainingSample]) -> Tensor {
    let device = predicted.device();
    let joined = |part: &dyn Fn(&TrainingSample) -> Tensor| {
        upload(&Tensor::cat(&Vec::from_iter(samples.iter().map(part)), 0), device)
    };
    let numbers = |number: fn(&TrainingSample) -> f64| {
        upload(
            &Tensor::from_slice(&Vec::from_iter(samples.iter().map(|sample| number(sample) as f32))),
            device,
        )
    };
    let mut errors = predicted.mse_loss(&joined(&|sample| sample.target.shallow_clone()), Reduction::None);
    if kind != LossKind::L2 {
        let huber_c = numbers(|sample| sample.huber_c).view([-1, 1, 1, 1]);
        errors = ((errors + huber_c.square()).sqrt() - &huber_c) * 2.0;
        errors = if kind == LossKind::Huber { errors * huber_c } else { errors };
    }
    if samples.iter().any(|sample| sample.mask.is_some()) {
        let whole = |sample: &TrainingSample| sample.target.narrow(1, 0, 1).ones_like();
        errors *= joined(&|sample| sample.mask.as_ref().map_or_else(|| whole(sample), Tensor::shallow_clone));
    }
    errors.mean_dim(&[1, 2, 3][..], false, Kind::Float).dot(&numbers(|sample| sample.weight))
}
