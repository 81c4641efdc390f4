//! The timesteps at which diffusers' schedulers run Stable Diffusion, and what its output means at each.

use coord_job::settings::Sampler;
use coord_model::config::Prediction;
use tch::Tensor;

use super::Diffusion;
use crate::sampler::{self, NoiseLevel, SamplingStep};

/// With zero terminal SNR, the last timestep would otherwise have an infinite sigma.
const MIN_ALPHA_CUMPROD: f64 = 1.0 / (1 << 24) as f64;

fn level_at(alpha_cumprod: f64) -> NoiseLevel {
    NoiseLevel { signal: alpha_cumprod.sqrt(), noise: (1.0 - alpha_cumprod).sqrt() }
}

fn schedule(diffusion: &Diffusion, sampler: Sampler, steps: u32) -> Vec<SamplingStep> {
    let (count, steps) = (diffusion.timesteps(), steps.min(diffusion.timesteps()));
    let trailing =
        |index| (f64::from(count) * f64::from(steps - index) / f64::from(steps)).round_ties_even() as u32 - 1;
    let step = |index: u32| match sampler {
        Sampler::Ddim => {
            // A model with zero terminal SNR must start at the last timestep: trailing spacing (Lin et al., 2024).
            let leading = ((steps - 1 - index) * (count / steps) + 1).min(count - 1);
            let timestep = if diffusion.alpha_cumprod(count) > 0.0 { leading } else { trailing(index) };
            let level = |timestep| level_at(diffusion.alpha_cumprod(timestep));
            (timestep, level(timestep), level(timestep.saturating_sub(count / steps)))
        }
        _ => {
            let level = |index| {
                level_at(if index < steps {
                    diffusion.alpha_cumprod(trailing(index)).max(MIN_ALPHA_CUMPROD)
                } else {
                    1.0
                })
            };
            (trailing(index), level(index), level(index + 1))
        }
    };
    (0..steps)
        .map(step)
        .map(|(timestep, current, next)| SamplingStep { timestep: timestep as f32, current, next })
        .collect()
}

/// Samples latents. `noise(0)` is the initial noise, and `noise(n)` is what an ancestral sampler adds in step `n`.
pub fn denoise(
    diffusion: &Diffusion,
    sampler: Sampler,
    steps: u32,
    noise: impl Fn(u32) -> Tensor,
    predict: impl Fn(&Tensor, u32) -> Tensor,
) -> Tensor {
    let schedule = schedule(diffusion, sampler, steps);
    let start = noise(0)
        * if matches!(sampler, Sampler::Euler | Sampler::EulerA) { schedule[0].current.noise } else { 1.0 };
    sampler::denoise(sampler, &schedule, start, noise, |latents, &SamplingStep { timestep, current, .. }| {
        let model_output = predict(latents, timestep as u32);
        match diffusion.prediction {
            Prediction::Epsilon => ((latents - &model_output * current.noise) / current.signal, model_output),
            Prediction::V => (
                latents * current.signal - &model_output * current.noise,
                model_output * current.signal + latents * current.noise,
            ),
        }
    })
}
