//! diffusers' `UNet2DConditionModel`.

use anyhow::Result;
use coord_model::families::sd::config::UnetConfig;
use tch::{Kind, Tensor};

use super::stage::{Padding, Stages, UnetConditioning};
use super::text::{CONTEXT, POOLED};
use crate::family::{Conditioning, Denoiser, NoisyBatch};
use crate::nn::layers::{GroupNormConfig, Linear, sinusoidal_embedding};
use crate::nn::loader::{Loader, Placement};
use crate::nn::runner::BlockRunner;

pub struct Unet {
    placement: Placement,
    time_embedding: TimestepEmbedding,
    /// SDXL only: embeds the pooled text embedding and the size conditioning.
    add_embedding: Option<TimestepEmbedding>,
    stages: Stages,
}

struct TimestepEmbedding {
    features: u32,
    linear_1: Linear,
    linear_2: Linear,
    trains: bool,
}

impl TimestepEmbedding {
    fn load(loader: Loader, features: u32) -> Result<Self> {
        let (linear_1, linear_2) =
            (Linear::load(loader.child("linear_1"))?, Linear::load(loader.child("linear_2"))?);
        Ok(Self { features, linear_1, linear_2, trains: loader.trains() })
    }

    fn features(&self, values: &[f32], batch: usize) -> Tensor {
        sinusoidal_embedding(values, self.features).view([batch as i64, -1])
    }

    fn forward(&self, features: &Tensor) -> Tensor {
        self.linear_2.forward(&self.linear_1.forward(features).silu())
    }
}

impl Unet {
    pub fn load(loader: Loader, config: &UnetConfig) -> Result<Self> {
        let norm_config = GroupNormConfig { groups: config.norm_num_groups, eps: config.norm_eps };
        let added = |features| TimestepEmbedding::load(loader.child("add_embedding"), features);
        Ok(Self {
            placement: loader.placement,
            time_embedding: TimestepEmbedding::load(loader.child("time_embedding"), config.time_features())?,
            add_embedding: config.addition_time_embed_dim.map(added).transpose()?,
            stages: Stages::load(&loader, &config.blocks(), norm_config, Padding::Symmetric)?,
        })
    }
}

impl Denoiser for Unet {
    fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        NoisyBatch { latents, timesteps, sizes, .. }: NoisyBatch,
        text: &Conditioning,
    ) -> Tensor {
        let embedding = &self.time_embedding;
        let features = self.placement.put(&embedding.features(timesteps, timesteps.len()));
        let time = match self.add_embedding.as_ref().zip(text.get(POOLED)) {
            None => {
                runner.block(embedding.trains, [&features], |[features]| embedding.forward(features).silu())
            }
            Some((added, pooled)) => {
                let sizes: Vec<_> = sizes.iter().flat_map(|size| size.0).collect();
                let sizes = self.placement.put(&added.features(&sizes, timesteps.len()));
                runner.block(embedding.trains, [&features, pooled, &sizes], |[features, pooled, sizes]| {
                    (embedding.forward(features) + added.forward(&Tensor::cat(&[pooled, sizes], 1))).silu()
                })
            }
        };
        let conditioning = UnetConditioning { time: &time, context: &text[CONTEXT] };
        self.stages.forward(runner, self.placement.put(latents), Some(conditioning)).to_kind(Kind::Float)
    }
}
