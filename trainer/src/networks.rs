//! The frozen networks with their adapters in place.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use coord_model::needs::MAX_CACHED_PROMPTS;
use coord_model::{Model, Network};
use tch::{Device, Tensor};

use crate::diffusion::{self, Lesson, Schedule};
use crate::lora::Adapters;
use crate::nn::{Loader, Placement, Tape, TextEncoder, Unet};

enum Text {
    Live(Box<TextEncoder>),
    /// In host memory.
    Cached(HashMap<Vec<u32>, Tensor>),
}

pub struct Networks {
    placement: Placement,
    unet: Unet,
    text: Text,
}

impl Networks {
    /// `prompts` are all that will be asked for. A frozen text encoder is let go once it has seen them.
    pub fn load(
        model: &Model,
        placement: Placement,
        adapters: &Adapters,
        prompts: &HashSet<Vec<u32>>,
    ) -> Result<Self> {
        let encoder = Loader::new(&model.text_encoder, placement, Some(adapters));
        let encoder = TextEncoder::load(encoder, &model.architecture.text)?;
        let text = if adapters.range(Network::TextEncoder).is_empty() && prompts.len() <= MAX_CACHED_PROMPTS {
            let states = move |ids: &Vec<u32>| {
                (ids.clone(), encoder.forward(&mut Tape::new(false), &[ids]).to_device(Device::Cpu))
            };
            Text::Cached(prompts.iter().map(states).collect())
        } else {
            Text::Live(encoder.into())
        };
        let unet = Unet::load(Loader::new(&model.unet, placement, Some(adapters)), &model.architecture.unet)?;
        Ok(Self { placement, unet, text })
    }

    pub fn text_states<'a>(&'a self, tape: &mut Tape<'a>, prompts: &[&[u32]]) -> Result<Tensor> {
        match &self.text {
            Text::Live(encoder) => Ok(encoder.forward(tape, prompts)),
            Text::Cached(states) => {
                let states: Option<Vec<_>> = prompts.iter().map(|&ids| states.get(ids)).collect();
                Ok(self.placement.put(&Tensor::cat(&states.context("a prompt was not announced")?, 0)))
            }
        }
    }

    /// The UNet's answers to lessons of one size.
    pub fn predict<'a>(&'a self, tape: &mut Tape<'a>, lessons: &[Lesson]) -> Result<Tensor> {
        let prompts: Vec<_> = lessons.iter().map(|lesson| &lesson.prompt[..]).collect();
        let timesteps: Vec<_> = lessons.iter().map(|lesson| lesson.timestep).collect();
        let noisy = Tensor::cat(&lessons.iter().map(|lesson| &lesson.noisy).collect::<Vec<_>>(), 0);
        let context = self.text_states(tape, &prompts)?;
        Ok(self.unet.forward(tape, &noisy, &timesteps, &context))
    }

    /// Adds `scale` times the lessons' gradients to the adapters' sum, and returns their loss.
    pub fn learn(&self, lessons: &[Lesson], recompute: bool, scale: f64) -> Result<Tensor> {
        let mut tape = Tape::new(recompute);
        let loss = diffusion::loss(&self.predict(&mut tape, lessons)?, lessons);
        let value = loss.detach();
        tape.backward(loss * scale);
        Ok(value)
    }

    /// Denoises `noise` with classifier-free guidance from `[negative, prompt]`.
    pub fn draw(
        &self,
        schedule: &Schedule,
        noise: &Tensor,
        prompts: [&[u32]; 2],
        steps: u32,
        guidance: f64,
    ) -> Result<Tensor> {
        let _no_grad = tch::no_grad_guard();
        let context = self.text_states(&mut Tape::new(false), &prompts)?;
        Ok(schedule.denoise(noise.to_device(self.placement.device), steps, |latents, timestep| {
            let both = latents.repeat([2, 1, 1, 1]);
            let answers =
                self.unet.forward(&mut Tape::new(false), &both, &[timestep; 2], &context).chunk(2, 0);
            answers[0].lerp(&answers[1], guidance)
        }))
    }
}
