use serde::Deserialize;

use crate::config::{Config, Prediction};

/// The noise schedule that the model was trained with, whichever sampler its config names.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct NoiseConfig {
    pub num_train_timesteps: u32,
    pub beta_start: f64,
    pub beta_end: f64,
    #[serde(default)]
    pub prediction_type: Prediction,
    /// Zero terminal SNR (Lin et al., 2024): the last timestep is pure noise.
    #[serde(default)]
    pub rescale_betas_zero_snr: bool,
}

impl Config for NoiseConfig {
    const FIXED: &[(&str, &str)] = &[("beta_schedule", r#""scaled_linear""#), ("trained_betas", "null")];

    fn is_valid(&self) -> bool {
        (2..=100_000).contains(&self.num_train_timesteps)
            && [self.beta_start, self.beta_end].iter().all(|beta| (1e-9..1.0).contains(beta))
    }
}

impl NoiseConfig {
    /// The signal's share of the variance at each timestep, as in DDPM (Ho et al., 2020).
    pub fn alphas_cumprod(&self) -> Vec<f64> {
        let (first, last) = (self.beta_start.sqrt(), self.beta_end.sqrt());
        let beta =
            |t| (first + (last - first) * f64::from(t) / f64::from(self.num_train_timesteps - 1)).powi(2);
        let accumulate = |product: &mut f64, t| {
            *product *= 1.0 - beta(t);
            Some(*product)
        };
        let mut alphas: Vec<_> = (0..self.num_train_timesteps).scan(1.0, accumulate).collect();
        if self.rescale_betas_zero_snr {
            let (max, min) = (alphas[0].sqrt(), alphas[alphas.len() - 1].sqrt());
            alphas.iter_mut().for_each(|alpha| *alpha = ((alpha.sqrt() - min) * max / (max - min)).powi(2));
        }
        alphas
    }
}
