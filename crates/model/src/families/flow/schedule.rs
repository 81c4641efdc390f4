//! Noise levels: diffusers' `FlowMatchEulerDiscreteScheduler`, and the shift of Esser et al., "Scaling Rectified Flow
//! Transformers for High-Resolution Image Synthesis" (2024).

use serde::Deserialize;
use serde_json::{Value, json};

use super::Kind;
use crate::config::Config;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct SchedulerConfig {
    pub shift: f64,
    use_dynamic_shifting: bool,
    base_image_seq_len: f64,
    max_image_seq_len: f64,
    base_shift: f64,
    max_shift: f64,
    shift_terminal: Option<f64>,
}

impl Default for SchedulerConfig {
    fn default() -> Self {
        Self {
            shift: 1.0,
            use_dynamic_shifting: false,
            base_image_seq_len: 256.0,
            max_image_seq_len: 4096.0,
            base_shift: 0.5,
            max_shift: 1.15,
            shift_terminal: None,
        }
    }
}

impl Config for SchedulerConfig {
    const FIXED: &[(&str, &str)] = &[("invert_sigmas", "false"), ("num_train_timesteps", "1000")];

    fn is_valid(&self) -> bool {
        (0.01..=100.0).contains(&self.shift)
            && self.max_image_seq_len >= self.base_image_seq_len + 1.0
            && [self.base_shift, self.max_shift].iter().all(|mu| mu.abs() <= 10.0)
            && self.shift_terminal.is_none_or(|last| (0.0..1.0).contains(&last))
    }
}

/// Moves a noise level in `0..=1` towards pure noise if `shift` is above 1.
pub fn shifted(sigma: f64, shift: f64) -> f64 {
    shift * sigma / (shift * sigma + (1.0 - sigma))
}

impl SchedulerConfig {
    /// The published config, for a single file.
    pub(crate) fn published(kind: Kind, is_distilled: bool) -> Value {
        let mut config = match kind {
            Kind::ZImage => json!({"shift": if is_distilled { 3.0 } else { 6.0 }}),
            Kind::Anima => json!({"shift": 3.0}),
            Kind::Flux1 if is_distilled => json!({"shift": 1.0}),
            Kind::Flux1 | Kind::Klein => json!({"use_dynamic_shifting": true}),
            Kind::Krea2 => json!({"use_dynamic_shifting": true, "max_image_seq_len": 6400}),
            Kind::QwenImage => json!({
                "use_dynamic_shifting": true, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02,
            }),
        };
        config["_class_name"] = "FlowMatchEulerDiscreteScheduler".into();
        config
    }

    /// The shift for an image of so many tokens. Its logarithm is linear in them.
    pub fn shift_by_resolution(&self, tokens: u32) -> f64 {
        let along = (f64::from(tokens) - self.base_image_seq_len)
            / (self.max_image_seq_len - self.base_image_seq_len);
        (self.base_shift + along * (self.max_shift - self.base_shift)).clamp(-20.0, 20.0).exp()
    }

    /// The shift that the family's pipeline generates with.
    pub(super) fn sampling_shift(&self, kind: Kind, is_distilled: bool, steps: u32, tokens: u32) -> f64 {
        match kind {
            _ if !self.use_dynamic_shifting => self.shift,
            Kind::Klein => klein_log_shift(tokens.into(), steps.into()).exp(),
            Kind::Krea2 if is_distilled => 1.15f64.exp(),
            _ => self.shift_by_resolution(tokens),
        }
    }

    /// The noise level before each step.
    pub(super) fn sigmas(&self, steps: u32, shift: f64) -> Vec<f64> {
        let level = |step: u32| shifted(f64::from(steps - step) / f64::from(steps), shift);
        let stretch = match self.shift_terminal {
            Some(last) if last > 0.0 && steps > 1 => (1.0 - last) / (1.0 - level(steps - 1)),
            _ => 1.0,
        };
        (0..steps).map(|step| 1.0 - (1.0 - level(step)) * stretch).collect()
    }
}

/// Black Forest Labs' fit for FLUX.2: one line for 200 steps and one for 10, interpolated for smaller images.
fn klein_log_shift(tokens: f64, steps: f64) -> f64 {
    let (many_steps, few_steps) = (1.6927e-4 * tokens + 0.45666666, 8.73809524e-5 * tokens + 1.89833333);
    if tokens > 4300.0 { many_steps } else { many_steps + (few_steps - many_steps) * (200.0 - steps) / 190.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_published_schedule_falls_from_pure_noise_and_stays_above_zero() {
        for (kind, is_distilled) in Kind::ALL.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            let config: SchedulerConfig =
                serde_json::from_value(SchedulerConfig::published(kind, is_distilled)).unwrap();
            for (steps, tokens) in [(1, 1), (2, 4096), (1000, 4300), (30, 65_536)] {
                let sigmas = config.sigmas(steps, config.sampling_shift(kind, is_distilled, steps, tokens));
                assert_eq!((sigmas.len(), sigmas[0]), (steps as usize, 1.0), "{kind:?}");
                assert!(sigmas.is_sorted_by(|a, b| a > b) && sigmas[steps as usize - 1] > 0.0, "{kind:?}");
            }
        }
    }
}
