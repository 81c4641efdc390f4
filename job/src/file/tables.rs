//! job.toml's layout.

use std::path::PathBuf;

use coord_model::config::Prediction;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{DataSource, PriorSource, ValidationSource};
use crate::Buckets;
use crate::settings::{
    Checkpoint, Cluster, Embedding, Hypernetwork, JobName, Lora, Loss, Method, Output, Samples, Train,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Tables {
    pub name: Option<JobName>,
    pub method: Method,
    pub model: Option<ModelTable>,
    pub data: Vec<DataSource>,
    pub prior: Option<PriorSource>,
    pub validation: Option<ValidationSource>,
    pub buckets: Option<Buckets>,
    pub lora: Lora,
    pub embedding: Embedding,
    pub hypernetwork: Hypernetwork,
    pub train: Train,
    pub loss: Loss,
    pub samples: Samples,
    pub output: Output,
    pub checkpoint: Checkpoint,
    pub cluster: Cluster,
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub sweep: toml::Table,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ModelTable {
    pub base: String,
    pub revision: Option<String>,
    pub vae: Option<String>,
    pub start: Option<PathBuf>,
    pub prediction: Option<Prediction>,
    pub zero_terminal_snr: Option<bool>,
}
