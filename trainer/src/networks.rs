//! A family's networks with a job's parameters in place, and the loss between them and their lessons.

use std::rc::Rc;

use anyhow::Result;
use coord_job::settings::{LossKind, Settings};
use coord_model::Model;
use tch::{Kind, Reduction, Tensor};

use crate::family::{Family, Lesson, Scene, StableDiffusion, TextCache};
use crate::nn::{Dropout, Placement, Tape};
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
    pub fn learn(&self, lessons: &[Lesson], recompute: bool, scale: f64) -> Result<Tensor> {
        let mut tape = Tape::new(recompute);
        let value = attempt(|| {
            self.working_copy.iter().for_each(WorkingCopy::refresh);
            self.dropout.begin_pass(&Vec::from_iter(lessons.iter().map(|lesson| lesson.randomness)));
            let loss = loss(self.loss, &self.family.predict(&mut tape, lessons)?, lessons);
            let value = loss.detach();
            tape.backward(if scale == 1.0 { loss } else { loss * scale })?;
            self.working_copy.iter().for_each(WorkingCopy::add_gradients_to_master);
            Ok(value)
        });
        self.dropout.end_pass();
        value
    }

    /// The sum of the lessons' mean squared errors.
    pub fn evaluate(&self, lessons: &[Lesson]) -> Result<f64> {
        let _no_grad = tch::no_grad_guard();
        self.working_copy.iter().for_each(WorkingCopy::refresh);
        Ok(loss(LossKind::L2, &self.family.predict(&mut Tape::new(false), lessons)?, lessons)
            .double_value(&[]))
    }

    /// The latents of a new image.
    pub fn draw(&self, scene: &Scene) -> Result<Tensor> {
        self.working_copy.iter().for_each(WorkingCopy::refresh);
        self.family.draw(scene)
    }
}

/// The weighted sum of each lesson's mean loss. The robust kinds are kohya's.
fn loss(kind: LossKind, predicted: &Tensor, lessons: &[Lesson]) -> Tensor {
    let device = predicted.device();
    let joined = |part: &dyn Fn(&Lesson) -> Tensor| {
        upload(&Tensor::cat(&Vec::from_iter(lessons.iter().map(part)), 0), device)
    };
    let numbers = |number: fn(&Lesson) -> f64| {
        upload(
            &Tensor::from_slice(&Vec::from_iter(lessons.iter().map(|lesson| number(lesson) as f32))),
            device,
        )
    };
    let mut errors = predicted.mse_loss(&joined(&|lesson| lesson.target.shallow_clone()), Reduction::None);
    if kind != LossKind::L2 {
        let knees = numbers(|lesson| lesson.knee).view([-1, 1, 1, 1]);
        errors = ((errors + knees.square()).sqrt() - &knees) * 2.0;
        errors = if kind == LossKind::Huber { errors * knees } else { errors };
    }
    if lessons.iter().any(|lesson| lesson.mask.is_some()) {
        let whole = |lesson: &Lesson| lesson.target.narrow(1, 0, 1).ones_like();
        errors *= joined(&|lesson| lesson.mask.as_ref().map_or_else(|| whole(lesson), Tensor::shallow_clone));
    }
    errors.mean_dim(&[1, 2, 3][..], false, Kind::Float).dot(&numbers(|lesson| lesson.weight))
}
