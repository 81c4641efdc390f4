//! Runs the VAE: encodes images to latents, and decodes generated latents to images.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_job::settings::{GenerationConfig, Size};
use coord_job::{Purpose, Randomness};
use coord_model::Component;
use image::RgbImage;
use tch::{Device, Kind, Tensor};

use super::images::{DecodedView, decode_views};
use crate::engine::TrainEngine;
use crate::families;
use crate::family::normal;
use crate::job::Job;
use crate::latents::{Latent, SizeConditioning, VaeEncoder, inpainting_input, pixels};
use crate::networks::GenerationInputs;
use crate::nn::{AttentionKernel, Loader, Placement};
use crate::prefetch::Prefetcher;
use crate::watchdog::timed;

pub struct ImageCodec {
    job: Arc<Job>,
    device: Device,
    images: Prefetcher<usize, Vec<DecodedView>>,
    encoder: Option<Box<dyn VaeEncoder>>,
    blanks: HashMap<Size, Tensor>,
}

impl ImageCodec {
    pub fn new(job: Arc<Job>, device: Device) -> Self {
        let own = job.clone();
        let images = Prefetcher::new(device.is_cuda(), move |&position| decode_views(&own, position));
        Self { job, device, images, encoder: None, blanks: HashMap::new() }
    }

    /// Always in fp32: latents are shared between devices, and VAEs overflow in fp16.
    fn vae(&self) -> Loader<'_> {
        // The VAE has one head of size 512. Radeons' fused kernels stop at 256, and libtorch would then materialize the
        // attention matrix: gigabytes at 1024 px.
        let attention = if self.device.is_cuda() { AttentionKernel::Chunked } else { AttentionKernel::Fused };
        Loader::new(&self.job.model, Component::Vae, Placement { attention, ..Placement::plain(self.device) })
    }

    fn encoder(&mut self) -> Result<&dyn VaeEncoder> {
        let encoder = match self.encoder.take() {
            Some(encoder) => encoder,
            None => families::of(&self.job.model)?.vae_encoder(
                &self.job.model,
                self.vae(),
                self.job.manifest.settings.train.tiled_vae,
            )?,
        };
        Ok(&**self.encoder.insert(encoder))
    }

    pub fn unload(&mut self) {
        self.encoder = None;
    }

    /// Returns a latent for each crop or flip. The images at `upcoming` are decoded meanwhile.
    pub fn encode_file(&mut self, position: usize, upcoming: &[usize]) -> Result<Vec<Latent>> {
        self.images.expect(&[&[position], upcoming].concat());
        let views = self.images.take(&position)?;
        let encode = |DecodedView { image, mask, size_conditioning }| {
            let mut latent = self.encode(&image, size_conditioning)?;
            mask.inspect(|mask| latent.set_mask(mask));
            Ok(latent)
        };
        views.into_iter().map(encode).collect()
    }

    pub fn encode(&mut self, image: &RgbImage, size_conditioning: SizeConditioning) -> Result<Latent> {
        let is_inpainting = self.job.model.spec.is_inpainting();
        let (encoder, pixels) = (self.encoder()?, pixels(image));
        timed(image.dimensions(), || {
            let mut latent = Latent::encode(encoder, &pixels, size_conditioning)?;
            if is_inpainting {
                latent.add_inpainting_inputs(
                    encoder,
                    &pixels,
                    Randomness::new(0, &coord_blobs::Digest::of(image.as_raw()).to_string(), 0),
                );
            }
            Ok(latent)
        })
    }

    /// The inpainting input of a fully masked image, from which an inpainting model generates.
    fn blank(&mut self, engine: &mut TrainEngine, size: Size) -> Result<Option<Tensor>> {
        if self.job.model.spec.is_inpainting() && !self.blanks.contains_key(&size) {
            engine.unload_for_vae()?;
            let mask = Tensor::ones([1, 1, size.height.into(), size.width.into()], tch::kind::FLOAT_CPU);
            let blank = inpainting_input(self.encoder()?, &mask.repeat([1, 3, 1, 1]), &mask);
            self.blanks.insert(size, blank);
        }
        self.unload();
        Ok(self.blanks.get(&size).map(Tensor::shallow_clone))
    }

    pub fn generate(&mut self, engine: &mut TrainEngine, generation: &GenerationConfig) -> Result<RgbImage> {
        let (job, size) = (self.job.clone(), generation.size);
        let [channels, height, width] = job.model.spec.latent_shape((size.width, size.height));
        let shape = [1, channels, height, width].map(i64::from);
        let randomness = Randomness::new(generation.seed.unwrap_or_default(), "sample", 0);
        let noise = |number: u32| {
            normal(
                if number == 0 { randomness } else { randomness.within(&number.to_string()) },
                Purpose::Sample,
                &shape,
            )
        };
        let blank = self.blank(engine, size)?;
        let [negative, prompt] =
            [engine.tokens(&generation.negative_prompt)?, engine.tokens(&generation.prompt)?];
        let inputs = GenerationInputs {
            generation,
            prompts: [&negative, &prompt],
            blank: blank.as_ref(),
            noise: &noise,
        };
        let latents = engine.networks()?.generate(&inputs)?;
        anyhow::ensure!(latents.isfinite().all().int64_value(&[]) == 1, "its latents are not finite");

        engine.unload_for_vae()?;
        let pixels = families::of(&job.model)?
            .vae_decoder(&job.model, self.vae(), job.manifest.settings.train.tiled_vae)?
            .decode(&latents);
        let bytes = ((pixels + 1.0) * 127.5).round().clamp(0, 255).to_kind(Kind::Uint8).permute([0, 2, 3, 1]);
        RgbImage::from_raw(size.width, size.height, bytes.flatten(0, -1).try_into()?)
            .context("the VAE decoded an image of the wrong size")
    }
}
