//! A job's manifest and model, and the errors that attribute a failure to the job or the device.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coord_blobs::{Blob, BlobFolder};
use coord_job::{ImageRecord, Manifest};
use coord_model::Model;
use coord_model::trainable::TrainableSpec;
use coord_proto::worker::fault;

/// A failure that would occur on any device.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct JobError(pub String);

/// A wrong result that another device might get right.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct DeviceError(pub fault::Kind, pub String);

/// A job whose manifest and model are in the agent's cache.
pub struct Job {
    pub id: String,
    pub manifest: Manifest,
    pub model: Model,
    pub blobs: BlobFolder,
}

impl Job {
    pub fn open(id: String, manifest: &Blob, blobs: BlobFolder) -> Result<Self> {
        let manifest = Manifest::from_json(&blobs.read(manifest)?)?;
        let model = Model::open(&manifest.model.files_in(&blobs))?;
        Ok(Self { id, manifest, model, blobs })
    }

    /// The same job on other model files.
    pub fn with_model(&self, files: BTreeMap<String, Blob>) -> Result<Self> {
        let mut manifest = self.manifest.clone();
        manifest.model.files = files;
        let model = Model::open(&manifest.model.files_in(&self.blobs))?;
        Ok(Self { id: self.id.clone(), manifest, model, blobs: self.blobs.clone() })
    }

    pub fn tokens(&self, prompt: &str, trainable: &TrainableSpec) -> Result<Vec<u32>> {
        Ok(self.model.tokenizer.encode(prompt, self.manifest.tokenize_options(trainable))?.ids)
    }

    pub fn image(&self, position: usize) -> Result<&ImageRecord> {
        self.manifest.image(position).context("the job has no such image")
    }
}
