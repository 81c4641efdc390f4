use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Count, Logit, NonNegative, Shift, TimestepSampling, any_case};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Loss {
    /// `"l2"`, `"huber"` or `"smooth_l1"`.
    #[serde(deserialize_with = "any_case")]
    pub kind: LossKind,
    /// The error at which the last two turn from quadratic to linear.
    pub huber_c: NonNegative,
    /// `"snr"` goes from 1 for a clean image to `huber_c` for pure noise. `"constant"` stays at `huber_c`.
    #[serde(deserialize_with = "any_case")]
    pub huber_schedule: HuberSchedule,
    /// Min-SNR weighting. 0 turns it off, and 5 is usual.
    pub min_snr_gamma: NonNegative,
    /// Adds this multiple of one random value for each channel to the noise.
    pub noise_offset: NonNegative,
    /// Train only on `[first, end]`, not including `end`.
    /// Default: all.
    pub timesteps: Option<[Count<0, 100_000>; 2]>,
    /// For flow matching, how noise levels are drawn: `"logit_normal"` (also `"sigmoid"`) or `"uniform"`.
    /// Default: `"logit_normal"`.
    #[serde(deserialize_with = "any_case", skip_serializing_if = "Option::is_none")]
    pub timestep_sampling: Option<TimestepSampling>,
    /// The mean of the normal values for `"logit_normal"`. Above 0 means more noise.
    /// Default: 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logit_mean: Option<Logit>,
    /// Their standard deviation, which kohya calls `sigmoid_scale`.
    /// Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logit_std: Option<NonNegative>,
    /// For flow matching, moves the noise levels towards pure noise: a number, of which 1 changes nothing, or
    /// `"resolution"`, which grows with the image's size.
    /// Default: [the family's](flow-models.md#defaults).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shift: Option<Shift>,
    /// FLUX.1 dev's guidance input during training.
    /// Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guidance: Option<NonNegative>,
}

impl Default for Loss {
    fn default() -> Self {
        Self {
            kind: LossKind::L2,
            huber_c: NonNegative(0.1),
            huber_schedule: HuberSchedule::Snr,
            min_snr_gamma: NonNegative(0.0),
            noise_offset: NonNegative(0.0),
            timesteps: None,
            timestep_sampling: None,
            logit_mean: None,
            logit_std: None,
            shift: None,
            guidance: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LossKind {
    L2,
    Huber,
    SmoothL1,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HuberSchedule {
    /// From 1 for a clean image down to `huber_c` for pure noise.
    Snr,
    Constant,
}
