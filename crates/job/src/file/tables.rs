//! job.toml's layout.

use std::path::PathBuf;

use coord_model::config::Prediction;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{DataSource, PriorSource, ValidationSource};
use crate::Buckets;
use crate::settings::{
    Checkpoint, Cluster, Embedding, Hypernetwork, JobName, Lora, Loss, Method, OneOrMore, OptimizerOptions,
    Output, Samples, Train, any_case,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Tables {
    /// Names the result files.
    /// Default: the file's stem.
    pub name: Option<JobName>,
    /// What is trained: `"lora"`, `"full"` (all weights; also `"dreambooth"`), `"embedding"` or
    /// `"hypernetwork"`.
    #[serde(deserialize_with = "any_case")]
    pub method: Method,
    /// The base model. See [Models](models.md).
    pub model: Option<ModelTable>,
    /// One table for each folder of training images. See [Datasets](datasets.md).
    pub data: Vec<DataSource>,
    /// With this table, each image is trained together with a class image: DreamBooth's prior preservation.
    pub prior: Option<PriorSource>,
    /// With this table, every saved model gets a loss on held-out images, at four fixed levels of noise.
    pub validation: Option<ValidationSource>,
    /// With this table, even an empty one, each image keeps about its own aspect ratio.
    pub buckets: Option<Buckets>,
    /// For `method = "lora"`.
    pub lora: Lora,
    /// For `method = "embedding"`, which is textual inversion.
    pub embedding: Embedding,
    /// For `method = "hypernetwork"`, as A1111 defines it.
    pub hypernetwork: Hypernetwork,
    /// The length of the job, the optimizer and the precision.
    pub train: Train,
    /// Arguments of the optimizer that `[train]` names. See [Optimizers](optimizers.md).
    pub optimizer: OptimizerOptions,
    /// How the error of a prediction is weighted.
    pub loss: Loss,
    /// Sample images, generated at `resolution`. A prompt starts from the same noise every time. A sample
    /// that fails is only a warning.
    pub samples: Samples,
    /// The trained model's files. See [Results](results.md#the-results-folder).
    pub output: Output,
    /// State for resuming. A job that succeeds keeps only its last checkpoint.
    pub checkpoint: Checkpoint,
    /// Which devices train the job. See [Scheduling](cluster.md#scheduling).
    pub cluster: Cluster,
    /// Lists of values to try. See [Sweeps](results.md#sweeps).
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub sweep: toml::Table,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ModelTable {
    /// A hub id, a diffusers folder, or a `.safetensors`, `.gguf` or `.ckpt` file.
    pub base: String,
    /// A branch, tag or commit on the hub.
    /// Default: `"main"`.
    pub revision: Option<String>,
    /// The text encoder of a [flow-matching model](flow-models.md#naming-a-model): a file, a folder or a hub id, or a
    /// list of them.
    /// Default: the base's own.
    pub text_encoder: Option<OneOrMore>,
    /// Its tokenizers: a `tokenizer.json`, a folder or a hub id, or a list of them.
    /// Default: the base's own, or fetched from the hub.
    pub tokenizer: Option<OneOrMore>,
    /// Another VAE: a hub id, a folder or a file.
    /// Default: the base's own.
    pub vae: Option<String>,
    /// A LoRA, embedding or hypernetwork to continue from.
    pub start: Option<PathBuf>,
    /// `"epsilon"` or `"v"`.
    /// Default: the base's own.
    #[serde(default, deserialize_with = "any_case")]
    pub prediction: Option<Prediction>,
    /// Rescale the noise schedule so that it ends in pure noise.
    /// Default: the base's own.
    pub zero_terminal_snr: Option<bool>,
    /// Whether a flow-matching model is [distilled](flow-models.md#distilled-models) to generate in a few steps.
    /// Default: as its configs or its file's name say.
    pub distilled: Option<bool>,
    /// A frozen LoRA that is in place while a distilled model trains, and not in samples or the result: a file, here
    /// or on the hub.
    pub assistant: Option<String>,
}
