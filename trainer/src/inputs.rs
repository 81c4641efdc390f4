//! Builds training samples: latents, noise and tokens. They depend only on the job, the step and the slot, so they can
//! be prefetched a step ahead.

use std::sync::Arc;

use anyhow::{Context, Result};
use coord_blobs::Blob;
use coord_job::Example;
use coord_model::trainable::TrainableSpec;

use crate::families;
use crate::family::TrainingSample;
use crate::job::Job;
use crate::latents::Latent;
use crate::prefetch::Prefetcher;

pub type Inputs = Prefetcher<Example, TrainingSample>;

/// `latents` are in the order of the manifest's images.
pub fn inputs(
    job: Arc<Job>,
    trainable: TrainableSpec,
    latents: Vec<Blob>,
    is_prefetched: bool,
) -> Result<Inputs> {
    let objective = families::of(&job.model)?.objective(&job.model, &job.manifest.settings.loss)?;
    Ok(Prefetcher::new(is_prefetched, move |example: &Example| {
        let latent = latents.get(example.image).context("an image has not been encoded")?;
        let latent = Latent::read_one(&job.blobs.read(latent)?, example.randomness)?;
        let image = job.image(example.image)?;
        let prompt = job.manifest.augmentation(image).prompt(&image.caption, example.randomness);
        Ok(objective.sample(example, &latent, job.tokens(&prompt, &trainable)?))
    }))
}
