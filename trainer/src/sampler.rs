//! The samplers, which match diffusers' schedulers: DDIM (Song et al., 2021), Euler (Karras et al., 2022) with its
//! ancestral variant, and DPM-Solver++ 2M (Lu et al., 2022). They serve diffusion and flow matching alike.

use coord_job::settings::Sampler;
use tch::Tensor;

/// The coefficients in `x_t = signal * x_0 + noise * epsilon`.
#[derive(Clone, Copy)]
pub struct NoiseLevel {
    pub signal: f64,
    pub noise: f64,
}

impl NoiseLevel {
    fn sigma(self) -> f64 {
        self.noise / self.signal
    }
}

pub struct SamplingStep {
    pub timestep: f32,
    pub current: NoiseLevel,
    pub next: NoiseLevel,
}

/// Denoises `latents`. `noise(n)` is what an ancestral sampler adds in step `n`, counted from 1. `predict` gives the
/// model's estimates of the clean latents and of the noise.
pub fn denoise(
    sampler: Sampler,
    schedule: &[SamplingStep],
    mut latents: Tensor,
    noise: impl Fn(u32) -> Tensor,
    predict: impl Fn(&Tensor, &SamplingStep) -> (Tensor, Tensor),
) -> Tensor {
    let mut previous: Option<(Tensor, f64)> = None;
    for (step @ &SamplingStep { current, next, .. }, number) in schedule.iter().zip(1..) {
        let (pred_x0, pred_noise) = predict(&latents, step);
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
