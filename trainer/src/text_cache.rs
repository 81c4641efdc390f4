//! Text embeddings of frozen text encoders. Each prompt is encoded once for the whole cluster and stored as a blob,
//! so the encoders are never in memory beside the denoiser.

use std::collections::HashMap;
use std::io::Cursor;

use anyhow::{Context, Result};
use coord_blobs::{Blob, BlobFolder};
use coord_model::resources::KEPT_TEXT_BYTES;
use coord_model::trainable::TrainableSpec;
use tch::{Device, Kind, Tensor};

use crate::families;
use crate::family::{Conditioning, Named, TextEncoder, shallow_clones};
use crate::job::Job;
use crate::nn::{Loader, Placement};
use crate::tensor_file::{Entry, TensorFile, serialize};
use crate::watchdog;

/// The base model's text encoders. They compute in fp32, because devices of every precision share the result.
pub struct PromptEncoder(Box<dyn TextEncoder>);

impl PromptEncoder {
    pub fn load(job: &Job, device: Device, resident_text_bytes: u64) -> Result<Self> {
        let train = &job.manifest.settings.train;
        // Converting each weight as it is used takes no more memory than the files do.
        let placement = Placement {
            rounding: train.frozen_weights,
            narrow_weights: true,
            resident_text_bytes,
            ..Placement::plain(device)
        };
        let loaders = |component| Loader::new(&job.model, component, placement);
        families::of(&job.model)?.text_encoder(&job.model, &loaders, train).map(Self)
    }

    /// The bytes of a prompt's blob. Prompts are encoded singly, since a batch would change their rounding.
    pub fn encode(&self, job: &Job, prompt: &str) -> Result<Vec<u8>> {
        let embeddings = self.0.encode(&job.tokens(prompt, &TrainableSpec::Nothing)?)?;
        watchdog::mark_progress();
        let is_rounded = job.manifest.settings.train.caches_text_in_bf16(&*job.model.spec);
        let kind = if is_rounded { Kind::BFloat16 } else { Kind::Float };
        serialize(
            embeddings.iter().map(|(name, tensor)| Entry { kind, ..Entry::of(name, tensor) }).collect(),
            &Default::default(),
        )
    }
}

enum Cached {
    /// In host memory, and in the compute type.
    Kept(Conditioning),
    OnDisk(Blob),
}

/// Text embeddings by their prompts' tokens.
pub struct TextCache {
    embeddings: HashMap<Vec<u32>, Cached>,
    blobs: BlobFolder,
    placement: Placement,
}

fn parse(bytes: Vec<u8>, kind: Kind) -> Result<Conditioning> {
    let file = TensorFile::open(Cursor::new(bytes))?;
    file.names()
        .into_iter()
        .map(|name| file.tensor(&name).map(|tensor| (name, tensor.to_kind(kind))))
        .collect()
}

impl TextCache {
    /// A prompt without a blob is encoded here. The encoders are dropped again before this returns.
    pub fn load(job: &Job, prompts: &[(String, Option<Blob>)], placement: Placement) -> Result<Self> {
        let (mut embeddings, mut encoder) = (HashMap::new(), None);
        let mut room = if job.model.spec.flow_matching().is_some() { KEPT_TEXT_BYTES } else { u64::MAX };
        for (prompt, blob) in prompts {
            let ids = job.tokens(prompt, &TrainableSpec::Nothing)?;
            let bytes = match (blob, &encoder) {
                (Some(blob), _) if blob.size > room => {
                    embeddings.insert(ids, Cached::OnDisk(*blob));
                    continue;
                }
                (Some(blob), _) => job.blobs.read(blob)?,
                (None, Some(encoder)) => PromptEncoder::encode(encoder, job, prompt)?,
                (None, None) => encoder
                    .insert(PromptEncoder::load(job, placement.device, placement.resident_text_bytes)?)
                    .encode(job, prompt)?,
            };
            let tensors = parse(bytes, placement.compute)?;
            let values: usize = tensors.values().map(Tensor::numel).sum();
            room = room.saturating_sub((values * placement.compute.elt_size_in_bytes()) as u64);
            embeddings.insert(ids, Cached::Kept(tensors));
        }
        Ok(Self { embeddings, blobs: job.blobs.clone(), placement })
    }

    fn on_host(&self, ids: &[u32]) -> Result<Conditioning> {
        match self.embeddings.get(ids).context("a prompt is missing from the text cache")? {
            Cached::Kept(tensors) => Ok(shallow_clones(tensors)),
            Cached::OnDisk(blob) => parse(self.blobs.read(blob)?, self.placement.compute),
        }
    }
}

impl TextEncoder for TextCache {
    fn inputs(&self, prompts: &[&[u32]], _: bool) -> Result<Named> {
        let found = prompts.iter().map(|ids| self.on_host(ids)).collect::<Result<Vec<_>>>()?;
        let batch = |name: &String| {
            let parts = Vec::from_iter(found.iter().map(|tensors| &tensors[name]));
            (name.clone(), self.placement.put(&Tensor::cat(&parts, 0)))
        };
        Ok(found.first().iter().flat_map(|first| first.keys()).map(batch).collect())
    }
}
