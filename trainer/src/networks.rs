//! A family's networks with a job's parameters in place: the training pass, its loss, and image generation.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::Result;
use coord_job::settings::{GenerationConfig, LossKind, NonNegative, Settings};
use coord_model::Model;
use coord_model::trainable::TrainableSpec;
use tch::{Device, Tensor};

use crate::buckets::{Bucket, Reporting, Uses};
use crate::families;
use crate::family::{
    Conditioning, Denoiser, Guidance, Named, NoisyBatch, Objective, TextEncoder, TrainingSample,
};
use crate::latents::SizeConditioning;
use crate::loss::{self, loss};
use crate::nn::adapter::Strength;
use crate::nn::assistant::Assistant;
use crate::nn::{BlockRunner, Checkpointed, Dropout, Loader, Placement, Plain};
use crate::parameters::Parameters;
use crate::streaming::WeightStream;
use crate::text_cache::TextCache;
use crate::torch::{catch_panic, upload};
use crate::working_copy::WorkingCopy;

/// All that a training pass reads of its samples, on the device.
pub struct PassInputs {
    text: Named,
    denoiser: Named,
    loss: Named,
    dropout: Option<[Tensor; 2]>,
    /// The factor on the gradients, unless it is 1.
    scale: Option<Tensor>,
}

impl PassInputs {
    /// Each tensor with its name, in an order that depends only on the names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let named = [&self.text, &self.denoiser, &self.loss].into_iter().flatten();
        let others = self
            .dropout
            .iter()
            .flatten()
            .map(|one| ("dropout", one))
            .chain(self.scale.iter().map(|one| ("scale", one)));
        named.map(|(name, tensor)| (name.as_str(), tensor)).chain(others)
    }
}

pub struct Networks {
    text: Box<dyn TextEncoder>,
    denoiser: Box<dyn Denoiser>,
    objective: Box<dyn Objective>,
    working_copy: Option<Rc<WorkingCopy>>,
    uses: Rc<Uses>,
    pub(crate) dropout: Rc<Dropout>,
    /// Set once the job has passed `stop_text_encoder`.
    pub is_text_frozen: Cell<bool>,
    assistant: Assistant,
    strength: Strength,
    loss: LossKind,
    /// The guidance input during training, for a model that has one.
    guidance: f32,
    device: Device,
    offloads_activations: bool,
}

/// All that is needed to generate one image.
pub struct GenerationInputs<'a> {
    pub generation: &'a GenerationConfig,
    /// The tokens of the negative prompt, and of the prompt.
    pub prompts: [&'a [u32]; 2],
    /// For an inpainting model, the mask and latents of an image that is masked entirely.
    pub blank: Option<&'a Tensor>,
    /// As in [`Objective::generate`], but on the host.
    pub noise: &'a dyn Fn(u32) -> Tensor,
}

impl Networks {
    /// Without a `cache`, the text encoders are loaded and run in every pass.
    pub fn load(
        model: &Model,
        settings: &Settings,
        placement: Placement,
        parameters: &Parameters,
        cache: Option<TextCache>,
        stream: Option<Rc<WeightStream>>,
    ) -> Result<Self> {
        let (family, dropout) = (families::of(model)?, Rc::new(Dropout::new(&settings.lora, placement)));
        let working_copy = placement
            .working_copy
            .then(|| WorkingCopy::new(parameters, placement.compute).map(Rc::new))
            .transpose()?;
        working_copy.iter().for_each(|copy| copy.refresh());
        let (master, parameters) =
            (parameters, working_copy.as_ref().map_or(parameters, |copy| &copy.parameters));
        let uses = Rc::new(Uses::new(master, parameters));
        let assistant = if parameters.trainable == TrainableSpec::Nothing {
            Assistant::default()
        } else {
            Assistant::read(model)?
        };
        let strength = Strength::default();
        let loaders = |component| {
            Loader::new(model, component, placement)
                .training(parameters, &dropout)
                .assisted(&assistant)
                .scaled(&strength)
                .streamed(stream.as_ref())
        };
        let text: Box<dyn TextEncoder> = match cache {
            Some(cache) => Box::new(cache),
            None => family.text_encoder(model, &loaders, &settings.train)?,
        };
        let (denoiser, objective) =
            (family.denoiser(model, &loaders)?, family.objective(model, &settings.loss)?);
        Ok(Self {
            text,
            denoiser,
            objective,
            working_copy,
            uses,
            dropout,
            is_text_frozen: Cell::new(false),
            assistant,
            strength,
            loss: settings.loss.kind,
            guidance: settings.loss.guidance.map_or(1.0, NonNegative::get) as f32,
            device: placement.device,
            offloads_activations: placement.offloaded_activations,
        })
    }

    /// The samples must have one size, and their prompts one context length.
    fn inputs(&self, samples: &[TrainingSample], dropout: Option<[Tensor; 2]>) -> Result<PassInputs> {
        // Under dropout, each image has its own masks in the text encoder too.
        let text = self
            .text
            .inputs(&Vec::from_iter(samples.iter().map(|sample| &sample.prompt[..])), dropout.is_none())?;
        let latents = &Tensor::cat(&Vec::from_iter(samples.iter().map(|sample| &sample.input)), 0);
        let (timesteps, sizes): (Vec<_>, Vec<_>) =
            samples.iter().map(|sample| (sample.timestep, sample.size_conditioning)).unzip();
        let batch = NoisyBatch { latents, timesteps: &timesteps, sizes: &sizes, guidance: self.guidance };
        let (denoiser, loss) =
            (self.denoiser.inputs(batch, &text), loss::inputs(self.loss, samples, self.device));
        Ok(PassInputs { text, denoiser, loss, dropout, scale: None })
    }

    /// The inputs of a pass that accumulates `scale` times the samples' gradients.
    pub fn training_inputs(&self, samples: &[TrainingSample], scale: f64) -> Result<PassInputs> {
        let dropout = self.dropout.inputs(&Vec::from_iter(samples.iter().map(|sample| sample.randomness)));
        let scale = (scale != 1.0).then(|| upload(&Tensor::from(scale as f32), self.device));
        Ok(PassInputs { scale, ..self.inputs(samples, dropout)? })
    }

    fn forward<'a>(&'a self, runner: &mut dyn BlockRunner<'a>, inputs: &PassInputs) -> Tensor {
        let mut text = self.text.forward(runner, &inputs.text);
        if self.is_text_frozen.get() {
            text.values_mut().for_each(|tensor| *tensor = tensor.detach());
        }
        self.assistant.set_enabled(true);
        self.denoiser.forward(runner, &inputs.denoiser, &text)
    }

    /// The denoiser's predictions, in fp32.
    pub fn predict<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        samples: &[TrainingSample],
    ) -> Result<Tensor> {
        Ok(self.forward(runner, &self.inputs(samples, None)?))
    }

    /// The samples' weighted loss.
    pub fn loss<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        samples: &[TrainingSample],
    ) -> Result<Tensor> {
        let inputs = self.inputs(samples, None)?;
        Ok(loss(self.loss, &self.forward(runner, &inputs), &inputs.loss))
    }

    pub fn checkpointed<'a>(&self) -> Checkpointed<'a> {
        if self.offloads_activations {
            Checkpointed::offloaded_from(self.device)
        } else {
            Checkpointed::default()
        }
    }

    /// Accumulates `scale` times the samples' gradients, and returns their unscaled loss.
    pub fn forward_backward(
        &self,
        samples: &[TrainingSample],
        gradient_checkpointing: bool,
        scale: f64,
    ) -> Result<Tensor> {
        catch_panic(|| self.run_pass(&self.training_inputs(samples, scale)?, gradient_checkpointing))
    }

    /// The device's part of [`Self::forward_backward`].
    pub fn run_pass(&self, inputs: &PassInputs, gradient_checkpointing: bool) -> Result<Tensor> {
        let runner: &mut dyn BlockRunner =
            if gradient_checkpointing { &mut self.checkpointed() } else { &mut Plain };
        catch_panic(|| {
            let loss = self.run_with(runner, inputs)?;
            if let Some(copy) = &self.working_copy {
                copy.add_gradients_to_master(0..copy.parameters.grad.size()[0]);
            }
            Ok(loss)
        })
    }

    /// [`Self::run_pass`], which reports some of the first `buckets`, in order, as soon as their gradients are complete.
    pub fn run_pass_in_buckets(
        &self,
        inputs: &PassInputs,
        gradient_checkpointing: bool,
        buckets: &[Bucket],
        report: impl Fn(&Bucket) + 'static,
    ) -> Result<Tensor> {
        let runner: &mut dyn BlockRunner =
            if gradient_checkpointing { &mut self.checkpointed() } else { &mut Plain };
        let copy = self.working_copy.clone();
        let complete = move |bucket: &Bucket| {
            copy.iter().for_each(|copy| copy.add_gradients_to_master(bucket.values.clone()))
        };
        let complete_rest = complete.clone();
        let mut runner = Reporting::new(runner, self.uses.clone(), buckets, move |bucket| {
            complete(bucket);
            report(bucket);
        });
        catch_panic(|| {
            let loss = self.run_with(&mut runner, inputs)?;
            runner.unreported().iter().for_each(complete_rest);
            Ok(loss)
        })
    }

    /// Leaves the gradients in the working copy, if there is one.
    fn run_with<'a>(&'a self, runner: &mut dyn BlockRunner<'a>, inputs: &PassInputs) -> Result<Tensor> {
        let value = catch_panic(|| {
            self.refresh_working_copy();
            self.dropout
                .begin_pass(inputs.dropout.as_ref().map(|both| both.each_ref().map(Tensor::shallow_clone)));
            let loss = loss(self.loss, &self.forward(runner, inputs), &inputs.loss);
            let value = loss.detach();
            runner.backward(inputs.scale.iter().fold(loss, |loss, scale| loss * scale))?;
            Ok(value)
        });
        self.dropout.end_pass();
        value
    }

    fn refresh_working_copy(&self) {
        self.working_copy.iter().for_each(|copy| copy.refresh());
    }

    /// The sum of the samples' mean squared errors.
    pub fn evaluate(&self, samples: &[TrainingSample]) -> Result<f64> {
        let _no_grad = tch::no_grad_guard();
        self.refresh_working_copy();
        let inputs = self.inputs(samples, None)?;
        Ok(loss(LossKind::L2, &self.forward(&mut Plain, &inputs), &inputs.loss).double_value(&[]))
    }

    /// The latents of a new image.
    pub fn generate(
        &self,
        GenerationInputs { generation, prompts, blank, noise }: &GenerationInputs,
    ) -> Result<Tensor> {
        self.refresh_working_copy();
        let _no_grad = tch::no_grad_guard();
        self.assistant.set_enabled(false);
        let _strength = self.strength.hold(generation.strength);
        let (kind, scale) = (self.objective.guidance(), generation.guidance);
        let prompts = &prompts[usize::from(kind == Guidance::Input || scale == 1.0)..];
        let texts = prompts.iter().map(|&prompt| self.text.encode(prompt)).collect::<Result<Vec<_>>>()?;
        let (passes, guidance) = (batched(texts), generation.guidance_input.unwrap_or(scale) as f32);
        let images = prompts.len() / passes.len();
        let sizes = &vec![SizeConditioning::whole(generation.size); images];
        let predict = |latents: &Tensor, timestep: f32| {
            let with_blank = |blank: &Tensor| Tensor::cat(&[latents, &upload(blank, self.device)], 1);
            let latents =
                &blank.map_or_else(|| latents.shallow_clone(), with_blank).repeat([images as i64, 1, 1, 1]);
            let pass = |text| {
                let batch = NoisyBatch { latents, timesteps: &vec![timestep; images], sizes, guidance };
                self.denoiser.forward(&mut Plain, &self.denoiser.inputs(batch, text), text).split(1, 0)
            };
            guided(kind, scale, passes.iter().flat_map(pass).collect())
        };
        Ok(self.objective.generate(generation, &|number| upload(&noise(number), self.device), &predict))
    }
}

/// Joins two prompts' embeddings into one batch, if they have the same shapes.
fn batched(texts: Vec<Conditioning>) -> Vec<Conditioning> {
    match &texts[..] {
        [first, second] if first.values().map(Tensor::size).eq(second.values().map(Tensor::size)) => {
            vec![
                first
                    .iter()
                    .map(|(name, tensor)| (name.clone(), Tensor::cat(&[tensor, &second[name]], 0)))
                    .collect(),
            ]
        }
        _ => texts,
    }
}

/// `predictions` are that for the negative prompt, if it was run, and that for the prompt.
fn guided(kind: Guidance, scale: f64, mut predictions: Vec<Tensor>) -> Tensor {
    let prompted = predictions.pop().unwrap_or_default();
    let Some(negative) = predictions.pop() else { return prompted };
    let guided = negative.lerp(&prompted, scale);
    if kind != Guidance::NormPreserving {
        return guided;
    }
    let [guided, prompted] = [guided, prompted].map(|latents| latents.pixel_unshuffle(2));
    let norms = |patches: &Tensor| patches.norm_scalaropt_dim(2, [1], true);
    (&guided * (norms(&prompted) / norms(&guided).clamp_min(1e-30))).pixel_shuffle(2)
}
