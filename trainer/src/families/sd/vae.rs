//! The encoder and the decoder of diffusers' `AutoencoderKL`.

use anyhow::Result;
use coord_model::families::sd::blocks::Block;
use coord_model::families::sd::config::VaeConfig;
use tch::{Device, Tensor};

use super::stage::{Padding, Stages};
use super::tiles::run_tiled;
use crate::latents::{VaeDecoder, VaeEncoder};
use crate::nn::layers::GroupNormConfig;
use crate::nn::loader::{Loader, Placement};
use crate::nn::runner::Plain;

struct VaeStages {
    placement: Placement,
    stages: Stages,
    scaling_factor: f64,
    scale_factor: i64,
    tiled: bool,
}

impl VaeStages {
    fn load(loader: Loader, config: &VaeConfig, blocks: &[Block], tiled: bool) -> Result<Self> {
        let norm_config = GroupNormConfig { groups: config.norm_num_groups, eps: 1e-6 };
        let stages = Stages::load(&loader, blocks, norm_config, Padding::BottomRight)?;
        Ok(Self {
            placement: loader.placement,
            stages,
            tiled,
            scaling_factor: config.scaling_factor,
            scale_factor: config.scale_factor().into(),
        })
    }

    /// `scales` are the input's and the output's pixels per latent pixel, along each dimension.
    fn forward(&self, input: &Tensor, scales: [i64; 2]) -> Tensor {
        let untiled = |input: &Tensor| {
            self.stages.forward(&mut Plain, self.placement.put(input), None).to_device(Device::Cpu)
        };
        if self.tiled { run_tiled(input, scales, untiled) } else { untiled(input) }
    }
}

pub struct Encoder(VaeStages);

impl Encoder {
    pub fn load(loader: Loader, config: &VaeConfig, blocks: &[Block], tiled: bool) -> Result<Self> {
        VaeStages::load(loader, config, blocks, tiled).map(Self)
    }
}

impl VaeEncoder for Encoder {
    fn encode(&self, pixels: &Tensor) -> [Tensor; 2] {
        let moments = self.0.forward(pixels, [self.0.scale_factor, 1]).chunk(2, 1);
        let std = (moments[1].clamp(-30.0, 20.0) / 2.0).exp();
        [&moments[0] * self.0.scaling_factor, std * self.0.scaling_factor]
    }
}

pub struct Decoder(VaeStages);

impl Decoder {
    pub fn load(loader: Loader, config: &VaeConfig, blocks: &[Block], tiled: bool) -> Result<Self> {
        VaeStages::load(loader, config, blocks, tiled).map(Self)
    }
}

impl VaeDecoder for Decoder {
    fn decode(&self, latents: &Tensor) -> Tensor {
        self.0.forward(&(latents / self.0.scaling_factor), [1, self.0.scale_factor])
    }
}
