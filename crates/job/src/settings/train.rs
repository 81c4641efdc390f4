pub use coord_model::FrozenWeights;
use coord_model::ModelSpec;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::numbers::{RawValue, quoted_or_plain_integer};
use super::{
    Count, Floor, LearningRate, MAX_STEPS, NonNegative, Optimizer, Probability, Schedule, Size, Span,
    ValueError, any_case, is_default,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Train {
    /// The length of the job, in optimizer steps.
    /// Default: 800.
    pub steps: Option<Count<1, MAX_STEPS>>,
    /// The length in epochs, instead of `steps`. It is rounded up to whole steps.
    pub epochs: Option<Count<1, MAX_STEPS>>,
    /// Images in a step, over all devices together, not counting class images.
    pub batch: Count<1, 4096>,
    /// A multiple of 8 (16 for flow matching), or `[width, height]`.
    /// Default: the model's own.
    pub resolution: Option<Size>,
    /// A number, or A1111's list such as `"0.01:100, 0.005:1000"`. If the list runs out, the job ends there.
    /// Default: LoRA 1e-4, full 2e-6, embedding 5e-3, hypernetwork 1e-5; a fifth of that for Lion; 1 for an
    /// optimizer that finds its own.
    pub learning_rate: Option<LearningRate>,
    /// If this is absent or 0, the text encoders are frozen.
    pub text_encoder_learning_rate: Option<LearningRate>,
    /// The rate of SDXL's second text encoder. 0 freezes it.
    /// Default: `text_encoder_learning_rate`.
    #[serde(skip_serializing_if = "is_default")]
    pub text_encoder_2_learning_rate: Option<LearningRate>,
    /// Freeze the text encoders after this many steps, or, below 1, after this fraction of the job.
    #[serde(skip_serializing_if = "is_default")]
    pub stop_text_encoder: Option<Span>,
    /// `"adamw"`, `"adamw8bit"`, `"adafactor"`, `"prodigy"`, `"lion"`, `"came"`, `"dadaptadam"` or
    /// `"adamwschedulefree"`. See [Optimizers](optimizers.md).
    #[serde(deserialize_with = "any_case")]
    pub optimizer: Optimizer,
    /// Decoupled weight decay.
    /// Default: 0.01; 0 for an embedding.
    pub weight_decay: Option<NonNegative>,
    /// The whole batch's gradient is clipped to this norm. 0 turns clipping off.
    pub max_grad_norm: NonNegative,
    /// The learning rate schedule: `"constant"`, `"linear"`, `"cosine"`, `"restarts"`, `"polynomial"` or `"rex"`.
    #[serde(deserialize_with = "any_case")]
    pub schedule: Schedule,
    /// A number of steps, or, below 1, a fraction of the job.
    pub warmup: Span,
    /// The number of cycles of `"restarts"` or `"rex"`.
    pub cycles: Count<1, 1000>,
    /// The power of `"polynomial"`.
    pub power: NonNegative,
    /// The steps in which the rate falls to its floor. `"cosine"` then rises again, as CosineAnnealingLR does after `T_max`,
    /// and `"restarts"` and `"rex"` start over.
    /// Default: the job after its warm-up; with `cycles`, one cycle.
    #[serde(skip_serializing_if = "is_default")]
    pub period: Option<Count<1, MAX_STEPS>>,
    /// The floor of the schedule: a rate, or a percentage of each learning rate such as `"10%"`.
    /// Default: 0; 1e-7 for `"polynomial"`.
    #[serde(skip_serializing_if = "is_default")]
    pub min_learning_rate: Option<Floor>,
    /// Each cycle of `"restarts"` or `"rex"` starts at this multiple of the rate that the one before started at.
    /// Default: 1.
    #[serde(skip_serializing_if = "is_default")]
    pub cycle_decay: Option<NonNegative>,
    /// How long `"rex"` stays high, from 0, which is linear, to below 1. Its paper has 0.5.
    /// Default: 0.9.
    #[serde(skip_serializing_if = "is_default")]
    pub rex_d: Option<Probability>,
    /// Save and sample an exponential moving average of the weights, with this decay, such as 0.999.
    #[serde(skip_serializing_if = "is_default")]
    pub ema: Option<Probability>,
    /// As A1111 counts: 1 is the text encoder's last layer. SDXL ignores it.
    pub clip_skip: Count<1, 12>,
    /// 75, 150 or 225. A longer caption is truncated, with a warning.
    pub max_tokens: MaxTokens,
    /// Read `(word)`, `[word]` and `(word:1.3)` in captions and prompts as [weights](datasets.md#weighted-captions).
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub weighted_captions: bool,
    /// `"fp32"`, `"bf16"` or `"fp16"`; `"auto"` chooses for each device. See [Devices](devices.md#precision).
    #[serde(deserialize_with = "any_case")]
    pub precision: Precision,
    /// Round the base model to `"fp16"`, `"bf16"`, `"int8"`, `"fp8"` or `"nf4"`, to save memory. See
    /// [Memory](memory.md#quantised-weights).
    #[serde(deserialize_with = "any_case")]
    pub frozen_weights: FrozenWeights,
    /// For `method = "full"`: `"bf16"` halves the trained weights, and rounds each update stochastically. See
    /// [Memory](memory.md#full-fine-tuning).
    #[serde(deserialize_with = "any_case")]
    pub trained_weights: TrainedWeights,
    /// Encode and decode in 256-pixel tiles, to save memory. The latents differ slightly.
    pub tiled_vae: bool,
    /// Seeds the order of the images, the noise and everything else that is random.
    #[serde(deserialize_with = "quoted_or_plain_integer")]
    #[schemars(extend("type" = ["integer", "string"]))]
    pub seed: u64,
}

impl Default for Train {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: None,
            batch: Count::of::<4>(),
            resolution: None,
            learning_rate: None,
            text_encoder_learning_rate: None,
            text_encoder_2_learning_rate: None,
            stop_text_encoder: None,
            optimizer: Optimizer::Adamw,
            weight_decay: None,
            max_grad_norm: NonNegative(1.0),
            schedule: Schedule::Constant,
            warmup: Span::default(),
            cycles: Count::of::<1>(),
            power: NonNegative::ONE,
            period: None,
            min_learning_rate: None,
            cycle_decay: None,
            rex_d: None,
            ema: None,
            clip_skip: Count::of::<1>(),
            max_tokens: MaxTokens(75),
            weighted_captions: false,
            precision: Precision::Auto,
            frozen_weights: FrozenWeights::Saved,
            trained_weights: TrainedWeights::Fp32,
            tiled_vae: false,
            seed: 1,
        }
    }
}

impl Train {
    /// Whether cached text embeddings are rounded to bf16, which halves them. Those models' own pipelines run their
    /// text encoders in bf16.
    pub fn caches_text_in_bf16(&self, spec: &dyn ModelSpec) -> bool {
        spec.flow_matching().is_some() && self.precision != Precision::Fp32
    }

    /// Zero is no average.
    pub fn ema_decay(&self) -> Option<f64> {
        self.ema.map(Probability::get).filter(|&decay| decay > 0.0)
    }

    /// Whether results come from an average of the weights, and not from those that the gradient is taken at.
    pub fn exports_average(&self) -> bool {
        self.ema_decay().is_some() || self.optimizer == Optimizer::Adamwschedulefree
    }

    pub fn trains_text(&self) -> bool {
        self.text_rate().or(self.second_text_rate()).is_some()
    }

    pub fn second_text_rate(&self) -> Option<&LearningRate> {
        self.text_encoder_2_learning_rate.as_ref().or(self.text_rate()).filter(|rate| !rate.is_zero())
    }

    /// Whether `step`, counted from 1, comes after `stop_text_encoder`.
    pub fn has_stopped_text(&self, step: u32, steps: u32) -> bool {
        self.stop_text_encoder.is_some_and(|stop| step > stop.steps(steps))
    }

    /// The first text encoder's rate, if it trains.
    pub fn text_rate(&self) -> Option<&LearningRate> {
        self.text_encoder_learning_rate.as_ref().filter(|rate| !rate.is_zero())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Auto,
    Fp32,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TrainedWeights {
    Fp32,
    Bf16,
}

/// How much of a prompt is read: 75, 150 or 225 tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct MaxTokens(u32);

impl MaxTokens {
    pub fn chunks(self) -> u32 {
        self.0 / 75
    }
}

impl TryFrom<RawValue> for MaxTokens {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        [75, 150, 225]
            .into_iter()
            .find(|&count| value.number() == Some(count.into()))
            .map(Self)
            .ok_or(ValueError::MaxTokens)
    }
}
