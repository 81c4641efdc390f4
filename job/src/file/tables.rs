//! job.toml's layout, with the tables that name files on the user's machine.

use std::path::PathBuf;

use coord_model::config::Prediction;
use serde::Deserialize;

use crate::settings::{
    Checkpoint, Cluster, Count, Embedding, Hypernetwork, JobName, Lora, Loss, Method, NonNegative, Output,
    Samples, Train,
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Tables {
    pub name: Option<JobName>,
    pub method: Method,
    pub model: Option<ModelTable>,
    pub data: Vec<DataSource>,
    pub prior: Option<PriorSource>,
    pub validation: Option<ValidationSource>,
    pub lora: Lora,
    pub embedding: Embedding,
    pub hypernetwork: Hypernetwork,
    pub train: Train,
    pub loss: Loss,
    pub samples: Samples,
    pub output: Output,
    pub checkpoint: Checkpoint,
    pub cluster: Cluster,
    pub sweep: toml::Table,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ModelTable {
    pub base: String,
    pub revision: Option<String>,
    pub vae: Option<String>,
    pub start: Option<PathBuf>,
    pub prediction: Option<Prediction>,
    pub zero_terminal_snr: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataSource {
    pub images: PathBuf,
    pub prompt: Option<String>,
    #[serde(default = "Count::of::<1>")]
    pub repeats: Count<1, 10_000>,
    pub mask: Option<Mask>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum Mask {
    Alpha,
    /// It has a picture with the same stem for each.
    Folder(PathBuf),
}

impl From<String> for Mask {
    fn from(text: String) -> Self {
        if text == "alpha" { Self::Alpha } else { Self::Folder(text.into()) }
    }
}

impl Mask {
    pub(super) fn folder(&mut self) -> Option<&mut PathBuf> {
        if let Self::Folder(folder) = self { Some(folder) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PriorSource {
    pub images: Option<PathBuf>,
    pub prompt: Option<String>,
    /// How many to draw, or the most to take from the folder.
    pub count: Option<Count<1, 1_000_000>>,
    pub weight: Option<NonNegative>,
    pub steps: Option<Count<1, 1000>>,
    pub guidance: Option<NonNegative>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ValidationSource {
    pub images: PathBuf,
    pub prompt: Option<String>,
}
