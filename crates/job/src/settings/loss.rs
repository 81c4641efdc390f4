use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Count, NonNegative, any_case};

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
