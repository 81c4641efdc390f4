//! diffusers' `UNet2DConditionModel`.

use anyhow::Result;
use coord_model::families::sd::config::UnetConfig;
use tch::{Kind, Tensor};

use super::stage::{Padding, Stages, UnetConditioning};
use super::text::{CONTEXT, POOLED};
use crate::family::{Conditioning, Denoiser, Named, NoisyBatch, named};
use crate::nn::layers::{GroupNormConfig, Linear, sinusoidal_embedding};
use crate::nn::loader::{Loader, Placement};
use crate::nn::runner::BlockRunner;

const LATENTS: &str = "latents";
const TIME: &str = "time";
const SIZES: &str = "sizes";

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
    fn inputs(&self, NoisyBatch { latents, timesteps, sizes, .. }: NoisyBatch, _: &Named) -> Named {
        let sizes = Vec::from_iter(sizes.iter().flat_map(|size| size.0));
        let sizes = self.add_embedding.iter().map(|added| (SIZES, added.features(&sizes, timesteps.len())));
        let time = self.time_embedding.features(timesteps, timesteps.len());
        let all = sizes.chain([(TIME, time), (LATENTS, latents.shallow_clone())]);
        named(all.map(|(name, tensor)| (name, self.placement.put(&tensor))))
    }

    fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        inputs: &Named,
        text: &Conditioning,
    ) -> Tensor {
        let (embedding, features) = (&self.time_embedding, &inputs[TIME]);
        let time = match self.add_embedding.as_ref().zip(text.get(POOLED)) {
            None => {
                runner.block(embedding.trains, [features], |[features]| embedding.forward(features).silu())
            }
            Some((added, pooled)) => runner.block(
                embedding.trains,
                [features, pooled, &inputs[SIZES]],
                |[features, pooled, sizes]| {
                    (embedding.forward(features) + added.forward(&Tensor::cat(&[pooled, sizes], 1))).silu()
                },
            ),
        };
        let conditioning = UnetConditioning { time: &time, context: &text[CONTEXT] };
        self.stages.forward(runner, inputs[LATENTS].shallow_clone(), Some(conditioning)).to_kind(Kind::Float)
    }
}
