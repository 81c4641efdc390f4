//! Flow-matching transformers: Z-Image, FLUX.2 klein, FLUX.1, Qwen-Image, Krea 2 and Anima.

mod full_model;
mod objective;
mod text;
mod transformer;
mod vae;

use anyhow::{Context, Result};
use coord_job::settings::{Loss, Train};
use coord_model::families::flow::FlowModel;
use coord_model::{Component, Model};
pub use objective::{RandomInputs, RectifiedFlow};
use tch::Kind;
pub use text::T5;

use crate::family::{Denoiser, Family, Loaders, Objective, TextEncoder};
use crate::latents::{VaeDecoder, VaeEncoder};
use crate::nn::Loader;
use crate::parameters::Parameters;
use crate::tensor_file::{Content, FileMetadata};

pub struct FlowMatching;

pub fn architecture(model: &Model) -> Result<&FlowModel> {
    model.spec_as().context("the model is not a flow-matching transformer")
}

impl Family for FlowMatching {
    fn owns(&self, model: &Model) -> bool {
        architecture(model).is_ok()
    }

    fn text_encoder(&self, model: &Model, loaders: Loaders, _: &Train) -> Result<Box<dyn TextEncoder>> {
        text::load(model, architecture(model)?, loaders)
    }

    fn denoiser(&self, model: &Model, loaders: Loaders) -> Result<Box<dyn Denoiser>> {
        transformer::load(loaders(Component::Transformer), &architecture(model)?.transformer)
    }

    fn vae_encoder(&self, model: &Model, loader: Loader, tiled: bool) -> Result<Box<dyn VaeEncoder>> {
        Ok(Box::new(vae::Standardised::encoder(loader, &architecture(model)?.vae, tiled)?))
    }

    fn vae_decoder(&self, model: &Model, loader: Loader, tiled: bool) -> Result<Box<dyn VaeDecoder>> {
        Ok(Box::new(vae::Standardised::decoder(loader, &architecture(model)?.vae, tiled)?))
    }

    fn objective(&self, model: &Model, loss: &Loss) -> Result<Box<dyn Objective>> {
        Ok(Box::new(RectifiedFlow::new(architecture(model)?, loss)))
    }

    fn single_file<'a>(
        &self,
        model: &'a Model,
        parameters: &'a Parameters,
        kind: Kind,
        metadata: FileMetadata,
    ) -> Result<Content<'a>> {
        full_model::single_file(model, parameters, kind, metadata)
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
