//! Standardises a VAE's latents as the family's transformer expects them.

use anyhow::Result;
use coord_model::families::flow::vae::{FlowVae, VaeClass};
use tch::{Device, Kind, Tensor};

use crate::families::sd::vae::{Decoder, Encoder};
use crate::latents::{VaeDecoder, VaeEncoder};
use crate::nn::Loader;

pub struct Standardised<V> {
    vae: V,
    /// For each channel, or for each value of a patch.
    mean: Tensor,
    std_dev: Tensor,
    /// The side of that patch.
    patch: i64,
}

impl Standardised<Encoder> {
    pub fn encoder(loader: Loader, config: &FlowVae, tiled: bool) -> Result<Self> {
        Self::new(Encoder::load(loader.clone(), &config.sizes, &config.encoder(), tiled)?, &loader, config)
    }
}

impl Standardised<Decoder> {
    pub fn decoder(loader: Loader, config: &FlowVae, tiled: bool) -> Result<Self> {
        Self::new(Decoder::load(loader.clone(), &config.sizes, &config.decoder(), tiled)?, &loader, config)
    }
}

impl<V> Standardised<V> {
    fn new(vae: V, loader: &Loader, config: &FlowVae) -> Result<Self> {
        let stored = |name| anyhow::Ok(loader.dense(name)?.stored.to_device(Device::Cpu));
        let (statistics, patch) = match &config.class {
            &VaeClass::Flux1 { shift, scale } => ([shift, scale.recip()].map(Tensor::from), 1),
            VaeClass::Qwen { mean, std_dev } => ([mean, std_dev].map(|values| Tensor::from_slice(values)), 1),
            &VaeClass::Flux2 { eps } => {
                ([stored("bn.running_mean.weight")?, (stored("bn.running_var.weight")? + eps).sqrt()], 2)
            }
        };
        let [mean, std_dev] = statistics.map(|values| values.to_kind(Kind::Float).view([1, -1, 1, 1]));
        Ok(Self { vae, mean, std_dev, patch })
    }

    fn by_patch(&self, latents: &Tensor, change: impl Fn(Tensor) -> Tensor) -> Tensor {
        change(latents.to_device(Device::Cpu).pixel_unshuffle(self.patch)).pixel_shuffle(self.patch)
    }
}

impl VaeEncoder for Standardised<Encoder> {
    /// FLUX.2 was trained on the mode of its VAE's distribution, and the others on samples from it.
    fn encode(&self, pixels: &Tensor) -> [Tensor; 2] {
        let [mean, std_dev] = self.vae.encode(pixels);
        let std_dev = if self.patch > 1 { std_dev.zeros_like() } else { std_dev / &self.std_dev };
        [self.by_patch(&mean, |latents| (latents - &self.mean) / &self.std_dev), std_dev]
    }
}

impl VaeDecoder for Standardised<Decoder> {
    fn decode(&self, latents: &Tensor) -> Tensor {
        self.vae.decode(&self.by_patch(latents, |latents| latents * &self.std_dev + &self.mean))
    }
}
