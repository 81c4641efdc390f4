use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Conflict, Count, NonNegative, Probability, Shift, Signed, TimestepSampling, any_case, is_default,
};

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
    /// Adds this multiple of each latent channel's absolute mean to `noise_offset`. It may be negative.
    /// Default: 0.
    #[serde(skip_serializing_if = "is_default")]
    pub adaptive_noise_scale: Signed,
    /// Multiply `noise_offset` by a random fraction for each image.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub noise_offset_random_strength: bool,
    /// Multi-resolution noise: add up to this many ever coarser layers to the noise. 6 to 10 is usual.
    /// Default: 0.
    #[serde(skip_serializing_if = "is_default")]
    pub multires_noise_iterations: Option<Count<0, 64>>,
    /// Each of those layers has this multiple of the strength of the one before.
    /// Default: 0.3.
    #[serde(skip_serializing_if = "is_default")]
    pub multires_noise_discount: Option<Probability>,
    /// Input perturbation: the input gets this much more noise, which the target does not. 0.1 is usual.
    /// Default: 0.
    #[serde(skip_serializing_if = "is_default")]
    pub ip_noise_gamma: Option<NonNegative>,
    /// Multiply `ip_noise_gamma` by a random fraction for each image.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub ip_noise_gamma_random_strength: bool,
    /// Weight the loss by 1 / sqrt(SNR), or by 1 / (SNR + 1) for v-prediction.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub debiased_estimation: bool,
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
    pub logit_mean: Option<Signed>,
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

impl Loss {
    pub(super) fn conflicts(&self) -> Vec<Conflict> {
        let has_no_offset = self.noise_offset.get() == 0.0;
        vec![
            (
                self.timesteps.is_some_and(|[first, end]| first.get() >= end.get()),
                "timesteps",
                "write [first, end], with the first below the end",
            ),
            (
                self.adaptive_noise_scale.0 != 0.0 && has_no_offset,
                "adaptive_noise_scale",
                "`adaptive_noise_scale` needs `noise_offset`",
            ),
            (
                self.noise_offset_random_strength && has_no_offset,
                "noise_offset_random_strength",
                "`noise_offset_random_strength` needs `noise_offset`",
            ),
            (
                self.multires_noise_discount.is_some() && self.multires_noise_iterations.is_none(),
                "multires_noise_discount",
                "`multires_noise_discount` needs `multires_noise_iterations`",
            ),
            (
                self.ip_noise_gamma_random_strength && self.ip_noise_gamma.is_none(),
                "ip_noise_gamma_random_strength",
                "`ip_noise_gamma_random_strength` needs `ip_noise_gamma`",
            ),
        ]
    }
}

impl Default for Loss {
    fn default() -> Self {
        Self {
            kind: LossKind::L2,
            huber_c: NonNegative(0.1),
            huber_schedule: HuberSchedule::Snr,
            min_snr_gamma: NonNegative(0.0),
            noise_offset: NonNegative(0.0),
            adaptive_noise_scale: Signed(0.0),
            noise_offset_random_strength: false,
            multires_noise_iterations: None,
            multires_noise_discount: None,
            ip_noise_gamma: None,
            ip_noise_gamma_random_strength: false,
            debiased_estimation: false,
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
