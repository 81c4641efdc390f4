//! Stable Diffusion 1.x, 2.x and SDXL: CLIP, a UNet, a KL autoencoder and discrete-time diffusion. The modules' field
//! names are the names of their weights in diffusers.

pub(crate) mod clip;
mod diffusion;
mod full_model;
mod resnet;
mod sampler;
mod stage;
mod text;
mod tiles;
mod transformer;
mod unet;
pub(crate) mod vae;

use anyhow::{Context, Result};
use coord_job::settings::{Loss, Train};
use coord_model::families::sd::Architecture;
use coord_model::{Component, Model};
pub use diffusion::{Diffusion, RandomInputs};
pub use sampler::denoise;
use tch::Kind;

use crate::family::{Denoiser, Family, Loaders, Objective, TextEncoder};
use crate::latents::{VaeDecoder, VaeEncoder};
use crate::nn::Loader;
use crate::parameters::Parameters;
use crate::tensor_file::{Content, FileMetadata};

pub struct StableDiffusion;

pub fn architecture(model: &Model) -> Result<&Architecture> {
    model.spec_as().context("the model is not Stable Diffusion")
}

impl Family for StableDiffusion {
    fn owns(&self, model: &Model) -> bool {
        architecture(model).is_ok()
    }

    fn text_encoder(&self, model: &Model, loaders: Loaders, train: &Train) -> Result<Box<dyn TextEncoder>> {
        let eos_token = model.tokenizer.end_token();
        Ok(Box::new(text::ClipEncoders::load(architecture(model)?, eos_token, train, loaders)?))
    }

    fn denoiser(&self, model: &Model, loaders: Loaders) -> Result<Box<dyn Denoiser>> {
        Ok(Box::new(unet::Unet::load(loaders(Component::Unet), &architecture(model)?.unet)?))
    }

    fn vae_encoder(&self, model: &Model, loader: Loader, tiled: bool) -> Result<Box<dyn VaeEncoder>> {
        let config = &architecture(model)?.vae;
        Ok(Box::new(vae::Encoder::load(loader, config, &config.encoder(), tiled)?))
    }

    fn vae_decoder(&self, model: &Model, loader: Loader, tiled: bool) -> Result<Box<dyn VaeDecoder>> {
        let config = &architecture(model)?.vae;
        Ok(Box::new(vae::Decoder::load(loader, config, &config.decoder(), tiled)?))
    }

    fn objective(&self, model: &Model, loss: &Loss) -> Result<Box<dyn Objective>> {
        Ok(Box::new(Diffusion::new(&architecture(model)?.noise, loss)))
    }

    fn single_file<'a>(
        &self,
        model: &'a Model,
        parameters: &'a Parameters,
        kind: Kind,
        labels: FileMetadata,
    ) -> Result<Content<'a>> {
        full_model::single_file(model, parameters, kind, labels)
    }

    fn diffusers_folder<'a>(
        &self,
        model: &'a Model,
        parameters: &'a Parameters,
        kind: Kind,
    ) -> Result<Vec<(String, Content<'a>)>> {
        full_model::folder(model, parameters, kind)
    }
}
