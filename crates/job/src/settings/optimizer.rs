//! The choice of optimizer, and the `[optimizer]` table with its arguments.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conflict, NonNegative, Probability, is_default};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Adamw,
    Adamw8bit,
    Adafactor,
    Prodigy,
    Lion,
    Came,
    Dadaptadam,
    Adamwschedulefree,
}

impl Optimizer {
    /// Whether it estimates the step size from the whole gradient.
    pub fn estimates_rate(self) -> bool {
        matches!(self, Self::Prodigy | Self::Dadaptadam)
    }

    /// The name of the class that implements it in Python.
    pub fn class(self) -> &'static str {
        ["AdamW", "AdamW8bit", "Adafactor", "Prodigy", "Lion", "CAME", "DAdaptAdam", "AdamWScheduleFree"]
            [self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OptimizerOptions {
    /// The decay rates of the running averages. CAME has three, Prodigy may have a third, and Adafactor has none.
    /// Default: `[0.9, 0.999]`; `[0.9, 0.99]` for Lion; `[0.9, 0.999, 0.9999]` for CAME.
    #[serde(skip_serializing_if = "is_default")]
    pub betas: Option<Vec<Probability>>,
    /// Added to the denominator of an optimizer of the Adam family.
    /// Default: 1e-8.
    #[serde(skip_serializing_if = "is_default")]
    pub eps: Option<NonNegative>,
    /// The first estimate of the step size, for Prodigy and D-Adaptation.
    /// Default: 1e-6.
    #[serde(skip_serializing_if = "is_default")]
    pub d0: Option<NonNegative>,
    /// Multiplies Prodigy's estimate.
    /// Default: 1.
    #[serde(skip_serializing_if = "is_default")]
    pub d_coef: Option<NonNegative>,
    /// The largest factor by which the estimate may grow in one step, such as 1.02.
    /// Default: no limit.
    #[serde(skip_serializing_if = "is_default")]
    pub growth_rate: Option<NonNegative>,
    /// For Prodigy and D-Adaptation, `false` adds the weight decay to the gradient.
    /// Default: `true`.
    #[serde(skip_serializing_if = "is_default")]
    pub decouple: Option<bool>,
    /// Adam's bias correction, for Prodigy and D-Adaptation.
    /// Default: `true` for Prodigy.
    #[serde(skip_serializing_if = "is_default")]
    pub use_bias_correction: Option<bool>,
    /// Keeps Prodigy from overestimating the step size during a warm-up.
    /// Default: `true`.
    #[serde(skip_serializing_if = "is_default")]
    pub safeguard_warmup: Option<bool>,
    /// Adafactor multiplies the learning rate by 1 / sqrt(step), up to 0.01.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub relative_step: bool,
    /// With `relative_step`, that multiplier rises from zero by 1e-6 in each step.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub warmup_init: bool,
    /// Adafactor multiplies each tensor's learning rate by the root mean square of its values, or at least by 0.001.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub scale_parameter: bool,
}

impl OptimizerOptions {
    /// The third is CAME's for its residuals, or Prodigy's for its estimate.
    pub fn betas(&self, optimizer: Optimizer) -> [f64; 3] {
        let given = |at: usize| self.betas.as_ref()?.get(at).map(|beta| beta.get());
        let second = given(1).unwrap_or(if optimizer == Optimizer::Lion { 0.99 } else { 0.999 });
        let third = if optimizer == Optimizer::Came { 0.9999 } else { second.sqrt() };
        [given(0).unwrap_or(0.9), second, given(2).unwrap_or(third)]
    }

    pub fn eps(&self) -> f64 {
        self.eps.map_or(1e-8, NonNegative::get)
    }

    pub(crate) fn conflicts(&self, optimizer: Optimizer) -> Vec<Conflict> {
        use Optimizer::*;
        let counts = match optimizer {
            Adafactor => 0..=0,
            Came => 3..=3,
            Prodigy => 2..=3,
            _ => 2..=2,
        };
        let is_zero = |number: Option<NonNegative>| number.is_some_and(|number| number.get() == 0.0);
        let (estimates, is_prodigy) = (optimizer.estimates_rate(), optimizer == Prodigy);
        vec![
            (
                self.betas.as_ref().is_some_and(|betas| !counts.contains(&betas.len())),
                "betas",
                "`betas` is two numbers, or three for CAME; Adafactor has none",
            ),
            (
                optimizer == Adamwschedulefree && self.betas(optimizer)[0] == 0.0,
                "betas",
                "the first of `betas` must be above 0 for schedule-free AdamW",
            ),
            (
                self.eps.is_some() && [Adafactor, Came, Lion].contains(&optimizer),
                "eps",
                "this optimizer has no `eps`; remove it",
            ),
            (is_zero(self.eps), "eps", "`eps` must be above 0"),
            (is_zero(self.d0), "d0", "`d0` must be above 0"),
            (is_zero(self.d_coef), "d_coef", "`d_coef` must be above 0"),
            (
                self.growth_rate.is_some_and(|rate| rate.get() < 1.0),
                "growth_rate",
                "`growth_rate` must be at least 1",
            ),
            (self.d0.is_some() && !estimates, "d0", "`d0` needs optimizer = \"prodigy\" or \"dadaptadam\""),
            (
                self.growth_rate.is_some() && !estimates,
                "growth_rate",
                "`growth_rate` needs optimizer = \"prodigy\" or \"dadaptadam\"",
            ),
            (
                self.decouple.is_some() && !estimates,
                "decouple",
                "`decouple` needs optimizer = \"prodigy\" or \"dadaptadam\"",
            ),
            (
                self.use_bias_correction.is_some() && !estimates,
                "use_bias_correction",
                "`use_bias_correction` needs optimizer = \"prodigy\" or \"dadaptadam\"",
            ),
            (self.d_coef.is_some() && !is_prodigy, "d_coef", "`d_coef` needs optimizer = \"prodigy\""),
            (
                self.safeguard_warmup.is_some() && !is_prodigy,
                "safeguard_warmup",
                "`safeguard_warmup` needs optimizer = \"prodigy\"",
            ),
            (
                self.relative_step && optimizer != Adafactor,
                "relative_step",
                "`relative_step` needs optimizer = \"adafactor\"",
            ),
            (
                self.scale_parameter && optimizer != Adafactor,
                "scale_parameter",
                "`scale_parameter` needs optimizer = \"adafactor\"",
            ),
            (
                self.warmup_init && !self.relative_step,
                "warmup_init",
                "`warmup_init` needs relative_step = true",
            ),
        ]
    }
}
