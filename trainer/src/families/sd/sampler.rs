//! The samplers, which match diffusers' schedulers: DDIM (Song et al., 2021), Euler (Karras et al., 2022) with its
//! ancestral variant, and DPM-Solver++ 2M (Lu et al., 2022).

use coord_job::settings::Sampler;
use coord_model::config::Prediction;
use tch::Tensor;

use super::Diffusion;

/// With zero terminal SNR, the last timestep would otherwise have an infinite sigma.
const MIN_ALPHA_CUMPROD: f64 = 1.0 / (1 << 24) as f64;

/// The coefficients in `x_t = signal * x_0 + noise * epsilon`.
#[derive(Clone, Copy)]
struct NoiseLevel {
    signal: f64,
    noise: f64,
}

impl NoiseLevel {
    fn new(alpha_cumprod: f64) -> Self {
        Self { signal: alpha_cumprod.sqrt(), noise: (1.0 - alpha_cumprod).sqrt() }
    }

    fn sigma(self) -> f64 {
        self.noise / self.signal
    }
}

/// Each step's timestep, its noise level, and the next noise level.
fn schedule(diffusion: &Diffusion, sampler: Sampler, steps: u32) -> Vec<(u32, NoiseLevel, NoiseLevel)> {
    let (count, steps) = (diffusion.timesteps(), steps.min(diffusion.timesteps()));
    let trailing =
        |index| (f64::from(count) * f64::from(steps - index) / f64::from(steps)).round_ties_even() as u32 - 1;
    let step = |index: u32| match sampler {
        Sampler::Ddim => {
            // A model with zero terminal SNR must start at the last timestep: trailing spacing (Lin et al., 2024).
            let leading = ((steps - 1 - index) * (count / steps) + 1).min(count - 1);
            let timestep = if diffusion.alpha_cumprod(count) > 0.0 { leading } else { trailing(index) };
            let level = |timestep| NoiseLevel::new(diffusion.alpha_cumprod(timestep));
            (timestep, level(timestep), level(timestep.saturating_sub(count / steps)))
        }
        _ => {
            let level = |index| {
                NoiseLevel::new(if index < steps {
                    diffusion.alpha_cumprod(trailing(index)).max(MIN_ALPHA_CUMPROD)
                } else {
                    1.0
                })
            };
            (trailing(index), level(index), level(index + 1))
        }
    };
    (0..steps).map(step).collect()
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
    let mut latents = noise(0)
        * if matches!(sampler, Sampler::Euler | Sampler::EulerA) { schedule[0].1.noise } else { 1.0 };
    let mut previous: Option<(Tensor, f64)> = None;
    for ((timestep, current, next), number) in schedule.into_iter().zip(1..) {
        let model_output = predict(&latents, timestep);
        let (pred_x0, pred_noise) = match diffusion.prediction {
            Prediction::Epsilon => {
                ((&latents - &model_output * current.noise) / current.signal, model_output)
            }
            Prediction::V => (
                &latents * current.signal - &model_output * current.noise,
                model_output * current.signal + &latents * current.noise,
            ),
        };
        latents = match sampler {
            Sampler::Ddim | Sampler::Euler => pred_x0 * next.signal + pred_noise * next.noise,
            Sampler::EulerA => {
                let sigma_ratio = next.sigma() / current.sigma();
                pred_x0 * next.signal
                    + (pred_noise * sigma_ratio + noise(number) * (1.0 - sigma_ratio * sigma_ratio).sqrt())
                        * next.noise
            }
            Sampler::Dpmpp2m => {
                let (sigma_ratio, h) =
                    (next.sigma() / current.sigma(), (current.sigma() / next.sigma()).ln());
                let extrapolated_x0 = match previous.take().filter(|_| h.is_finite()) {
                    Some((last_x0, last_h)) => &pred_x0 + (&pred_x0 - last_x0) * (h / last_h / 2.0),
                    None => pred_x0.shallow_clone(),
                };
                previous = Some((pred_x0, h));
                latents * (next.noise / current.noise) + extrapolated_x0 * (next.signal * (1.0 - sigma_ratio))
            }
        };
    }
    latents
}
