//! The tables of job.toml that reach the trainers. Every value is checked as it is read, so that
//! an error carries its line, and a manifest from the network gets the same checks.

mod choice;
mod cluster;
mod error;
mod flow;
mod interval;
mod learning_rate;
mod lora;
mod loss;
mod method;
mod name;
mod numbers;
mod one_or_more;
mod optimizer;
mod samples;
mod schedule;
mod size;
mod train;

pub(crate) use choice::any_case;
pub use cluster::{Cluster, SyncMode, Vendor, Workers};
use coord_model::parameters::{Rate, RateSource};
pub use error::ValueError;
pub use flow::{Shift, TimestepSampling};
pub use interval::Interval;
pub use learning_rate::LearningRate;
pub use lora::{LayerOverride, Lora, Targets};
pub use loss::{HuberSchedule, Loss, LossKind};
pub use method::{Embedding, Hypernetwork, Method};
pub use name::JobName;
pub use numbers::{Bytes, Count, NonNegative, Probability, Signed};
pub(crate) use one_or_more::OneOrMore;
pub use optimizer::{Optimizer, OptimizerOptions};
pub use samples::{GenerationConfig, SamplePrompt, Sampler, Samples, parse_strength};
pub use schedule::{Floor, Schedule, Span};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use size::Size;
pub use train::{FrozenWeights, MaxTokens, Precision, Train, TrainedWeights};

pub const MAX_STEPS: u32 = 10_000_000;
const DEFAULT_STEPS: u32 = 800;

/// Whether a key contradicts the others, the key, and the message for it.
type Conflict = (bool, &'static str, &'static str);

/// A manifest leaves out the keys that earlier releases lack while they have their defaults, so that those can read it.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "any_case")]
    pub method: Method,
    pub lora: Lora,
    pub embedding: Embedding,
    pub hypernetwork: Hypernetwork,
    pub train: Train,
    #[serde(skip_serializing_if = "is_default")]
    pub optimizer: OptimizerOptions,
    pub loss: Loss,
    pub samples: Samples,
    pub output: Output,
    pub checkpoint: Checkpoint,
    pub cluster: Cluster,
}

impl Settings {
    pub fn rate(&self) -> LearningRate {
        let default = match self.method {
            Method::Lora => 1e-4,
            Method::Full => 2e-6,
            Method::Embedding => 5e-3,
            Method::Hypernetwork => 1e-5,
        };
        let default = match self.train.optimizer {
            // These find the rate themselves, and this only scales it.
            optimizer if optimizer.estimates_rate() || self.optimizer.relative_step => 1.0,
            // Each of Lion's updates is as large as Adam's largest.
            Optimizer::Lion => default / 5.0,
            _ => default,
        };
        self.train.learning_rate.clone().unwrap_or(LearningRate::constant(default))
    }

    /// The learning rate of a group of parameters in `step`, counted from 1, of a job of `steps`.
    pub fn rate_of(&self, Rate { source, factor, plus_ratio }: Rate, step: u32, steps: u32) -> f64 {
        let (train, main) = (&self.train, self.rate());
        let rate = match source {
            RateSource::Main => Some(&main),
            _ if train.has_stopped_text(step, steps) => None,
            RateSource::Text => train.text_rate(),
            RateSource::SecondText => train.second_text_rate(),
        };
        rate.map_or(0.0, |rate| train.scheduled(rate.at(step) * factor * plus_ratio, step, steps))
    }

    pub fn weight_decay(&self) -> f64 {
        self.train
            .weight_decay
            .map_or(if self.method == Method::Embedding { 0.0 } else { 0.01 }, NonNegative::get)
    }

    /// The job's length, given the slots in an epoch. A list of rates that runs out ends it, as in A1111.
    pub fn total_steps(&self, epoch_slots: u64) -> u64 {
        let Train { steps, epochs, batch, .. } = self.train;
        let by_epochs = |epochs: Count<1, MAX_STEPS>| {
            epoch_slots.saturating_mul(epochs.get().into()).div_ceil(batch.get().into())
        };
        let asked = epochs.map(by_epochs).unwrap_or(steps.map_or(DEFAULT_STEPS, Count::get).into());
        self.rate().last_step().map_or(asked, |last| asked.min(last.into()))
    }

    /// The first key that contradicts the others or would have no effect, and the message for it.
    pub(crate) fn conflict(&self) -> Option<(&'static str, &'static str)> {
        let Self { method, train, .. } = self;
        let is_add_on = matches!(method, Method::Embedding | Method::Hypernetwork);
        let conflicts = [
            (
                train.steps.is_some() && train.epochs.is_some(),
                "epochs",
                "give either `steps` or `epochs`, not both",
            ),
            (
                is_add_on && train.trains_text(),
                "text_encoder_",
                "this method leaves the text encoder as it is; remove this line",
            ),
            (
                *method != Method::Lora && self.lora != Lora::default(),
                "[lora",
                "[lora] needs method = \"lora\"",
            ),
            (
                *method != Method::Embedding && self.embedding != Embedding::default(),
                "[embedding",
                "[embedding] needs method = \"embedding\"",
            ),
            (
                *method != Method::Hypernetwork && self.hypernetwork != Hypernetwork::default(),
                "[hypernetwork",
                "[hypernetwork] needs method = \"hypernetwork\"",
            ),
            (
                *method != Method::Full && self.output.format == OutputFormat::Diffusers,
                "format",
                "only method = \"full\" makes a diffusers folder",
            ),
            (
                *method != Method::Full && train.trained_weights != TrainedWeights::Fp32,
                "trained_weights",
                "`trained_weights` needs method = \"full\"; to make the base model smaller, set `frozen_weights`",
            ),
            (
                self.cluster.sync == SyncMode::Local && train.trained_weights != TrainedWeights::Fp32,
                "trained_weights",
                "sync = \"local\" averages the weights in fp32; remove `trained_weights`, or choose another `sync`",
            ),
            (
                self.cluster.sync == SyncMode::Local && train.exports_average(),
                "sync",
                "under sync = \"local\" no worker sees every step, which `ema` and schedule-free AdamW need; choose another `sync`",
            ),
            (
                self.cluster.sync_every.is_some() && self.cluster.sync != SyncMode::Local,
                "sync_every",
                "`sync_every` needs sync = \"local\"",
            ),
            (
                train.stop_text_encoder.is_some() && !train.trains_text(),
                "stop_text_encoder",
                "`stop_text_encoder` needs `text_encoder_learning_rate`",
            ),
        ];
        conflicts
            .into_iter()
            .chain(
                [
                    self.lora.conflicts(),
                    self.loss.conflicts(),
                    train.schedule_conflicts(),
                    self.optimizer.conflicts(train.optimizer),
                ]
                .concat(),
            )
            .find_map(|(applies, key, problem)| applies.then_some((key, problem)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Output {
    /// Also export a model every so many steps.
    pub every: Option<Count<1, MAX_STEPS>>,
    /// Also export a model every so many epochs.
    pub every_epochs: Option<Count<1, MAX_STEPS>>,
    /// `"fp16"`, `"bf16"` or `"fp32"`.
    #[serde(deserialize_with = "any_case")]
    pub precision: OutputPrecision,
    /// `"file"`, or `"diffusers"`, which writes a full model as a folder.
    #[serde(deserialize_with = "any_case")]
    pub format: OutputFormat,
    /// The tool in which a DoRA must give what was trained: `"comfyui"` or `"lycoris"`. See [DoRA](adapters.md#dora).
    /// Default: `"comfyui"`.
    #[serde(deserialize_with = "any_case", skip_serializing_if = "is_default")]
    pub dora_for: DoraReader,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DoraReader {
    #[default]
    Comfyui,
    Lycoris,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OutputFormat {
    #[default]
    File,
    Diffusers,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OutputPrecision {
    #[default]
    Fp16,
    Bf16,
    Fp32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpoint {
    /// A time, or a number of steps.
    pub every: Interval,
    /// How many of the newest checkpoints to keep.
    pub keep: Count<1, 1000>,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self { every: Interval::Time(std::time::Duration::from_secs(300)), keep: Count::of::<3>() }
    }
}
