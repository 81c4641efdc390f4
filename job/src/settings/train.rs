use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::numbers::{Loose, whole};
use super::{Count, LearningRate, MAX_STEPS, NonNegative, Schedule, Size, Warmup};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Train {
    pub steps: Option<Count<1, MAX_STEPS>>,
    pub epochs: Option<Count<1, MAX_STEPS>>,
    pub batch: Count<1, 4096>,
    pub resolution: Option<Size>,
    /// Its default and that of `weight_decay` depend on the method: see [`super::Settings::rate`].
    pub learning_rate: Option<LearningRate>,
    pub text_encoder_learning_rate: Option<LearningRate>,
    pub optimizer: Optimizer,
    pub weight_decay: Option<NonNegative>,
    /// Zero turns clipping off.
    pub max_grad_norm: NonNegative,
    pub schedule: Schedule,
    pub warmup: Warmup,
    /// Of `restarts`.
    pub cycles: Count<1, 1000>,
    /// Of `polynomial`.
    pub power: NonNegative,
    /// As A1111 counts: 1 is the text encoder's last layer.
    pub clip_skip: Count<1, 12>,
    pub max_tokens: MaxTokens,
    pub precision: Precision,
    pub frozen_weights: FrozenWeights,
    pub tiled_vae: bool,
    #[serde(deserialize_with = "whole")]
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
            optimizer: Optimizer::Adamw,
            weight_decay: None,
            max_grad_norm: NonNegative(1.0),
            schedule: Schedule::Constant,
            warmup: Warmup::default(),
            cycles: Count::of::<1>(),
            power: NonNegative::ONE,
            clip_skip: Count::of::<1>(),
            max_tokens: MaxTokens(75),
            precision: Precision::Auto,
            frozen_weights: FrozenWeights::Saved,
            tiled_vae: false,
            seed: 1,
        }
    }
}

impl Train {
    /// The text encoder's rate, if it trains.
    pub fn text_rate(&self) -> Option<&LearningRate> {
        self.text_encoder_learning_rate.as_ref().filter(|rate| !rate.is_zero())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Adamw,
    Adamw8bit,
    Adafactor,
    Prodigy,
    Lion,
}

/// What the UNet's and the text encoder's weights are rounded to, on every device alike.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FrozenWeights {
    Saved,
    Fp16,
    Bf16,
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Auto,
    Fp32,
    Bf16,
    Fp16,
}

/// How much of a prompt is read: 75, 150 or 225 tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Loose")]
pub struct MaxTokens(u32);

impl MaxTokens {
    pub fn chunks(self) -> u32 {
        self.0 / 75
    }
}

impl TryFrom<Loose> for MaxTokens {
    type Error = &'static str;

    fn try_from(value: Loose) -> Result<Self, Self::Error> {
        [75, 150, 225]
            .into_iter()
            .find(|&count| value.number() == Some(count.into()))
            .map(Self)
            .ok_or("use 75, 150 or 225")
    }
}
