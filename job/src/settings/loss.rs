use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Count, NonNegative};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Loss {
    pub kind: LossKind,
    pub huber_c: NonNegative,
    pub huber_schedule: HuberSchedule,
    /// Zero turns it off.
    pub min_snr_gamma: NonNegative,
    pub noise_offset: NonNegative,
    /// The first, and the one after the last.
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
    /// From 1 for a clean picture down to `huber_c` for pure noise.
    Snr,
    Constant,
}
