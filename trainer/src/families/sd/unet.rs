use anyhow::Result;
use coord_model::families::sd::config::UnetConfig;
use tch::{Device, Kind, Tensor};

use super::stage::{Padding, Stages, UnetInputs};
use super::text::{CONTEXT, POOLED};
use crate::family::{Conditioning, Denoiser, NoisyBatch};
use crate::nn::layers::{Grouping, Linear};
use crate::nn::loader::{Loader, Placement};
use crate::nn::runner::BlockRunner;

pub struct Unet {
    placement: Placement,
    time_embedding: Embedding,
    /// SDXL's, of the pooled prompt and the image's extent.
    add_embedding: Option<Embedding>,
    stages: Stages,
}

struct Embedding {
    frequencies: Tensor,
    linear_1: Linear,
    linear_2: Linear,
    trains: bool,
}

impl Embedding {
    fn load(at: Loader, features: u32) -> Result<Self> {
        let half = i64::from(features / 2);
        let exponents = Tensor::arange(half, (Kind::Float, Device::Cpu)) * -(10_000f64.ln()) / half as f64;
        let (linear_1, linear_2) = (Linear::load(at.at("linear_1"))?, Linear::load(at.at("linear_2"))?);
        Ok(Self { frequencies: exponents.exp(), linear_1, linear_2, trains: at.trains() })
    }

    /// On the host and in fp32: angles of up to 1000 radians leave no digits to spare.
    fn features(&self, numbers: &[f32], batch: usize) -> Tensor {
        let angles = Tensor::from_slice(numbers).outer(&self.frequencies);
        Tensor::cat(&[angles.cos(), angles.sin()], 1).view([batch as i64, -1])
    }

    fn forward(&self, features: &Tensor) -> Tensor {
        self.linear_2.forward(&self.linear_1.forward(features).silu())
    }
}

impl Unet {
    pub fn load(at: Loader, config: &UnetConfig) -> Result<Self> {
        let grouping = Grouping { groups: config.norm_num_groups, eps: config.norm_eps };
        let added = |features| Embedding::load(at.at("add_embedding"), features);
        Ok(Self {
            placement: at.placement,
            time_embedding: Embedding::load(at.at("time_embedding"), config.time_features())?,
            add_embedding: config.addition_time_embed_dim.map(added).transpose()?,
            stages: Stages::load(&at, &config.blocks(), grouping, Padding::AllRound)?,
        })
    }
}

impl Denoiser for Unet {
    fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        NoisyBatch { latents, timesteps, sizes }: NoisyBatch,
        text: &Conditioning,
    ) -> Tensor {
        let own = &self.time_embedding;
        let features = self.placement.put(&own.features(timesteps, timesteps.len()));
        let time = match self.add_embedding.as_ref().zip(text.get(POOLED)) {
            None => runner.block(own.trains, [&features], |[features]| own.forward(features).silu()),
            Some((added, pooled)) => {
                let sizes: Vec<_> = sizes.iter().flat_map(|size| size.0).collect();
                let sizes = self.placement.put(&added.features(&sizes, timesteps.len()));
                runner.block(own.trains, [&features, pooled, &sizes], |[features, pooled, sizes]| {
                    (own.forward(features) + added.forward(&Tensor::cat(&[pooled, sizes], 1))).silu()
                })
            }
        };
        let given = UnetInputs { time: &time, context: &text[CONTEXT] };
        self.stages.forward(runner, self.placement.put(latents), Some(given)).to_kind(Kind::Float)
    }
}
