use anyhow::Result;
use coord_model::families::sd::blocks::Block;
use coord_model::families::sd::config::VaeConfig;
use tch::{Device, Tensor};

use super::stage::{Padding, Stages};
use super::tiles::in_tiles;
use crate::latents::{VaeDecoder, VaeEncoder};
use crate::nn::layers::Grouping;
use crate::nn::loader::{Loader, Placement};
use crate::nn::runner::Plain;

struct Half {
    placement: Placement,
    stages: Stages,
    scaling: f64,
    shrink: i64,
    tiled: bool,
}

impl Half {
    fn load(at: Loader, config: &VaeConfig, blocks: &[Block], tiled: bool) -> Result<Self> {
        let grouping = Grouping { groups: config.norm_num_groups, eps: 1e-6 };
        let stages = Stages::load(&at, blocks, grouping, Padding::RightAndBelow)?;
        Ok(Self {
            placement: at.placement,
            stages,
            tiled,
            scaling: config.scaling_factor,
            shrink: config.shrink().into(),
        })
    }

    /// `scales` are the input's and the output's cells along a side of one latent.
    fn forward(&self, input: &Tensor, scales: [i64; 2]) -> Tensor {
        let whole = |input: &Tensor| {
            self.stages.forward(&mut Plain, self.placement.put(input), None).to_device(Device::Cpu)
        };
        if self.tiled { in_tiles(input, scales, whole) } else { whole(input) }
    }
}

pub struct Encoder(Half);

impl Encoder {
    pub fn load(at: Loader, config: &VaeConfig, tiled: bool) -> Result<Self> {
        Half::load(at, config, &config.encoder(), tiled).map(Self)
    }
}

impl VaeEncoder for Encoder {
    fn encode(&self, pixels: &Tensor) -> [Tensor; 2] {
        let moments = self.0.forward(pixels, [self.0.shrink, 1]).chunk(2, 1);
        let deviation = (moments[1].clamp(-30.0, 20.0) / 2.0).exp();
        [&moments[0] * self.0.scaling, deviation * self.0.scaling]
    }
}

pub struct Decoder(Half);

impl Decoder {
    pub fn load(at: Loader, config: &VaeConfig, tiled: bool) -> Result<Self> {
        Half::load(at, config, &config.decoder(), tiled).map(Self)
    }
}

impl VaeDecoder for Decoder {
    fn decode(&self, latents: &Tensor) -> Tensor {
        self.0.forward(&(latents / self.0.scaling), [1, self.0.shrink])
    }
}
