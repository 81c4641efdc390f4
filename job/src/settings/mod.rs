//! The tables of job.toml that reach the trainers. Every value is checked as it is read, so that
//! an error carries its line, and a manifest from the network gets the same checks.

mod interval;
mod learning_rate;
mod name;
mod numbers;
mod size;

pub use interval::Interval;
pub use learning_rate::LearningRate;
pub use name::JobName;
pub use numbers::{Bytes, Count, NonNegative};
use serde::{Deserialize, Serialize};
pub use size::Size;

use numbers::Loose;

pub const MAX_STEPS: u32 = 10_000_000;
const DEFAULT_STEPS: u32 = 800;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub method: Method,
    pub lora: Lora,
    pub train: Train,
    pub samples: Samples,
    pub output: Output,
    pub checkpoint: Checkpoint,
    pub cluster: Cluster,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    #[default]
    Lora,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lora {
    pub rank: Count<1, 1024>,
    pub alpha: Option<NonNegative>,
    pub targets: Targets,
}

impl Default for Lora {
    fn default() -> Self {
        Self { rank: Count::of::<16>(), alpha: None, targets: Targets::Transformer }
    }
}

impl Lora {
    /// Zero means the rank, as it does in kohya's trainer.
    pub fn alpha(&self) -> f64 {
        self.alpha.map(NonNegative::get).filter(|&alpha| alpha > 0.0).unwrap_or(self.rank.get().into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Targets {
    /// Every projection in the transformer blocks: kohya's set.
    Transformer,
    /// Query, key, value and output only: diffusers' set.
    Attention,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Train {
    pub steps: Option<Count<1, MAX_STEPS>>,
    pub epochs: Option<Count<1, MAX_STEPS>>,
    pub batch: Count<1, 4096>,
    pub resolution: Option<Size>,
    pub learning_rate: LearningRate,
    pub text_encoder_learning_rate: Option<LearningRate>,
    pub optimizer: Optimizer,
    pub weight_decay: NonNegative,
    /// Zero turns clipping off.
    pub max_grad_norm: NonNegative,
    pub schedule: Schedule,
    pub precision: Precision,
    pub frozen_weights: FrozenWeights,
    pub tiled_vae: bool,
    pub seed: u64,
}

impl Default for Train {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: None,
            batch: Count::of::<4>(),
            resolution: None,
            learning_rate: LearningRate::constant(1e-4),
            text_encoder_learning_rate: None,
            optimizer: Optimizer::Adamw,
            weight_decay: NonNegative(0.01),
            max_grad_norm: NonNegative(1.0),
            schedule: Schedule::Constant,
            precision: Precision::Auto,
            frozen_weights: FrozenWeights::Saved,
            tiled_vae: false,
            seed: 1,
        }
    }
}

impl Train {
    /// The job's length, given the slots in an epoch. A list of rates that runs out ends it, as in A1111.
    pub fn total_steps(&self, epoch_slots: u64) -> u64 {
        let by_epochs = |epochs: Count<1, MAX_STEPS>| {
            epoch_slots.saturating_mul(epochs.get().into()).div_ceil(self.batch.get().into())
        };
        let asked = self.epochs.map(by_epochs).unwrap_or(self.steps.map_or(DEFAULT_STEPS, Count::get).into());
        self.learning_rate.last_step().map_or(asked, |last| asked.min(last.into()))
    }

    /// The text encoder's rate, if it trains.
    pub fn text_rate(&self) -> Option<&LearningRate> {
        self.text_encoder_learning_rate.as_ref().filter(|rate| !rate.is_zero())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Adamw,
    Adamw8bit,
}

/// What the UNet's and the text encoder's weights are rounded to, on every device alike.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FrozenWeights {
    Saved,
    Fp16,
    Bf16,
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Auto,
    Fp32,
    Bf16,
    Fp16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Samples {
    pub prompts: Vec<String>,
    pub negative_prompt: String,
    pub every: Option<Count<1, MAX_STEPS>>,
    /// Also draw the untrained model's pictures, to compare with.
    pub at_start: bool,
    pub steps: Count<1, 500>,
    pub guidance: NonNegative,
}

impl Default for Samples {
    fn default() -> Self {
        Self {
            prompts: Vec::new(),
            negative_prompt: String::new(),
            every: None,
            at_start: true,
            steps: Count::of::<30>(),
            guidance: NonNegative(7.5),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Output {
    pub every: Option<Count<1, MAX_STEPS>>,
    pub precision: OutputPrecision,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OutputPrecision {
    #[default]
    Fp16,
    Bf16,
    Fp32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpoint {
    pub every: Interval,
    pub keep: Count<1, 1000>,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self { every: Interval::Time(std::time::Duration::from_secs(300)), keep: Count::of::<3>() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    pub workers: Workers,
    pub sync: SyncMode,
    /// Higher goes first.
    pub priority: i32,
    /// Each list that is not empty narrows the devices that may take part.
    pub vendors: Vec<Vendor>,
    pub agents: Vec<String>,
    pub min_memory: Option<Bytes>,
    /// In the currency of the agents' `--price`.
    pub max_cost: Option<NonNegative>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
    Cpu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Loose", into = "Loose")]
pub enum Workers {
    #[default]
    Auto,
    Exactly(Count<1, 1024>),
}

impl TryFrom<Loose> for Workers {
    type Error = String;

    fn try_from(value: Loose) -> Result<Self, String> {
        match value {
            Loose::Text(text) if text == "auto" => Ok(Self::Auto),
            number => number.try_into().map(Self::Exactly).map_err(|error| format!("{error}, or \"auto\"")),
        }
    }
}

impl From<Workers> for Loose {
    fn from(workers: Workers) -> Self {
        match workers {
            Workers::Auto => Self::Text("auto".into()),
            Workers::Exactly(count) => count.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SyncMode {
    #[default]
    Exact,
}
