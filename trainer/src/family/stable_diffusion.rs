//! SD 1, SD 2 and SDXL: CLIP, a UNet, and diffusion.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use coord_job::settings::Settings;
use coord_model::resources::MAX_CACHED_PROMPTS;
use coord_model::{Model, Network};
use tch::Tensor;

use super::{Diffusion, Family, GenerationInputs, TrainingSample, denoise};
use crate::latents::SizeConditioning;
use crate::nn::{BlockRunner, Dropout, Encoded, Loader, Placement, TextEncoders, Unet};
use crate::parameters::Parameters;
use crate::torch::upload;
use crate::watchdog;

const FEW_PROMPTS: usize = 4;

/// What frozen text encoders have made of a job's prompts, in host memory. It outlasts the networks.
#[derive(Clone, Default)]
pub struct TextCache(Rc<RefCell<HashMap<Vec<u32>, Encoded>>>);

enum Text {
    Live(TextEncoders),
    Cached(TextCache),
}

pub struct StableDiffusion {
    placement: Placement,
    diffusion: Diffusion,
    dropout: Rc<Dropout>,
    text: Text,
    unet: Unet,
}

impl StableDiffusion {
    /// `prompts` are all that will be asked for, if that is known. Frozen text encoders are let go
    /// once they have seen them.
    pub fn load(
        model: &Model,
        settings: &Settings,
        placement: Placement,
        (parameters, dropout): (&Parameters, &Rc<Dropout>),
        (prompts, cache): (Option<&[Vec<u32>]>, &TextCache),
    ) -> Result<Self> {
        let loader =
            |network, placement| Loader::new(model, network, placement).training(parameters, dropout);
        let encoders = |placement| {
            TextEncoders::load(model, settings.train.clip_skip.get(), |network| loader(network, placement))
        };
        let text = match prompts
            .filter(|prompts| prompts.len() <= MAX_CACHED_PROMPTS && !parameters.trainable.changes_text())
        {
            None => Text::Live(encoders(placement)?),
            Some(prompts) => {
                let mut known = cache.0.borrow_mut();
                let unknown: Vec<_> = prompts.iter().filter(|&ids| !known.contains_key(ids)).collect();
                if !unknown.is_empty() {
                    // Widening a weight as it is used is quicker than finding room for them all.
                    let narrow_weights = placement.narrow_weights || unknown.len() <= FEW_PROMPTS;
                    let encoders = encoders(Placement { narrow_weights, ..placement })?;
                    for ids in unknown {
                        known.insert(
                            ids.clone(),
                            encoders.forward(&mut BlockRunner::new(false), &[ids], true).to_host(),
                        );
                        watchdog::progressed();
                    }
                }
                Text::Cached(cache.clone())
            }
        };
        let (unet, diffusion) = (
            Unet::load(loader(Network::Unet, placement), &model.architecture.unet)?,
            Diffusion::new(&model.architecture.noise, &settings.loss),
        );
        Ok(Self { placement, diffusion, dropout: dropout.clone(), text, unet })
    }

    fn encode<'a>(&'a self, runner: &mut BlockRunner<'a>, prompts: &[&[u32]]) -> Result<Encoded> {
        match &self.text {
            Text::Live(encoders) => Ok(encoders.forward(runner, prompts, !self.dropout.is_active())),
            Text::Cached(cache) => {
                let known = cache.0.borrow();
                let encoded: Option<Vec<_>> = prompts.iter().map(|&ids| known.get(ids)).collect();
                Ok(Encoded::join(&encoded.context("a prompt was not announced")?, self.placement))
            }
        }
    }
}

impl Family for StableDiffusion {
    fn predict<'a>(&'a self, runner: &mut BlockRunner<'a>, samples: &[TrainingSample]) -> Result<Tensor> {
        let text = self.encode(runner, &Vec::from_iter(samples.iter().map(|sample| &sample.prompt[..])))?;
        let input = Tensor::cat(&Vec::from_iter(samples.iter().map(|sample| &sample.input)), 0);
        let (timesteps, size_conditionings): (Vec<_>, Vec<_>) =
            samples.iter().map(|sample| (sample.timestep, sample.size_conditioning.0)).unzip();
        Ok(self.unet.forward(runner, &input, &timesteps, &text, size_conditionings.as_flattened()))
    }

    fn draw(
        &self,
        GenerationInputs { generation, prompts, blank, noise }: &GenerationInputs,
    ) -> Result<Tensor> {
        let (_no_grad, device) = (tch::no_grad_guard(), self.placement.device);
        let text = self.encode(&mut BlockRunner::new(false), prompts)?;
        let size_conditionings = [SizeConditioning::whole(generation.size).0; 2];
        let predict = |latents: &Tensor, timestep: u32| {
            let with_blank = |blank: &Tensor| Tensor::cat(&[latents, &upload(blank, device)], 1);
            let both = blank.map_or_else(|| latents.shallow_clone(), with_blank).repeat([2, 1, 1, 1]);
            let answers = self
                .unet
                .forward(
                    &mut BlockRunner::new(false),
                    &both,
                    &[timestep as f32; 2],
                    &text,
                    size_conditionings.as_flattened(),
                )
                .chunk(2, 0);
            answers[0].lerp(&answers[1], generation.guidance)
        };
        Ok(denoise(
            &self.diffusion,
            generation.sampler,
            generation.steps,
            |number| upload(&noise(number), device),
            predict,
        ))
    }
}
