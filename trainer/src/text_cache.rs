//! Text embeddings of frozen text encoders. Each prompt is encoded once for the whole cluster and stored as a blob,
//! so the encoders are never in memory beside the denoiser.

use std::collections::HashMap;
use std::io::Cursor;

use anyhow::{Context, Result};
use coord_blobs::Blob;
use coord_model::trainable::TrainableSpec;
use tch::{Device, Tensor};

use crate::families;
use crate::family::{Conditioning, TextEncoder};
use crate::job::Job;
use crate::nn::{Loader, Placement, Plain};
use crate::tensor_file::{Entry, TensorFile, serialize};
use crate::watchdog;

/// The base model's text encoders. They compute in fp32, because devices of every precision share the result.
pub struct PromptEncoder(Box<dyn TextEncoder>);

impl PromptEncoder {
    pub fn load(job: &Job, device: Device) -> Result<Self> {
        let train = &job.manifest.settings.train;
        // Converting each weight as it is used takes no more memory than the files do.
        let placement =
            Placement { rounding: train.frozen_weights, narrow_weights: true, ..Placement::plain(device) };
        let loaders = |component| Loader::new(&job.model, component, placement);
        families::of(&job.model)?.text_encoder(&job.model, &loaders, train).map(Self)
    }

    /// The bytes of a prompt's blob. Prompts are encoded singly, since a batch would change their rounding.
    pub fn encode(&self, job: &Job, prompt: &str) -> Result<Vec<u8>> {
        let embeddings = self.0.encode(&mut Plain, &[&job.tokens(prompt, &TrainableSpec::Nothing)?], true);
        watchdog::mark_progress();
        serialize(
            embeddings.iter().map(|(name, tensor)| Entry::of(name, tensor)).collect(),
            &Default::default(),
        )
    }
}

/// Text embeddings in host memory and in the compute type, by their prompts' tokens.
pub struct TextCache {
    embeddings: HashMap<Vec<u32>, Conditioning>,
    placement: Placement,
}

impl TextCache {
    /// A prompt without a blob is encoded here. The encoders are dropped again before this returns.
    pub fn load(job: &Job, prompts: &[(String, Option<Blob>)], placement: Placement) -> Result<Self> {
        let (mut embeddings, mut encoder) = (HashMap::new(), None);
        for (prompt, blob) in prompts {
            let bytes = match (blob, &encoder) {
                (Some(blob), _) => job.blobs.read(blob)?,
                (None, Some(encoder)) => PromptEncoder::encode(encoder, job, prompt)?,
                (None, None) => {
                    encoder.insert(PromptEncoder::load(job, placement.device)?).encode(job, prompt)?
                }
            };
            let file = TensorFile::open(Cursor::new(bytes))?;
            let read =
                |name: String| file.tensor(&name).map(|tensor| (name, tensor.to_kind(placement.compute)));
            let tensors = file.names().into_iter().map(read).collect::<Result<_>>()?;
            embeddings.insert(job.tokens(prompt, &TrainableSpec::Nothing)?, tensors);
        }
        Ok(Self { embeddings, placement })
    }

    /// The embeddings of a batch, on the device.
    pub fn get(&self, prompts: &[&[u32]]) -> Result<Conditioning> {
        let found: Option<Vec<_>> = prompts.iter().map(|&ids| self.embeddings.get(ids)).collect();
        let found = found.context("a prompt is missing from the text cache")?;
        let batch = |name: &String| {
            let parts = Vec::from_iter(found.iter().map(|tensors| &tensors[name]));
            (name.clone(), self.placement.put(&Tensor::cat(&parts, 0)))
        };
        Ok(found.first().iter().flat_map(|first| first.keys()).map(batch).collect())
    }
}
