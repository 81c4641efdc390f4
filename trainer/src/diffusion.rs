//! Noising pictures to train on, and denoising to draw them.

use coord_job::{Example, Purpose, Randomness};
use coord_model::config::NoiseConfig;
use tch::{Kind, Tensor};

use crate::latents::Latent;

/// What the UNet is shown of one picture, and what it should answer. All of it is made on the host.
pub struct Lesson {
    pub noisy: Tensor,
    pub noise: Tensor,
    pub timestep: u32,
    pub prompt: Vec<u32>,
    /// Its part in the loss.
    pub weight: f64,
}

pub struct Schedule {
    signal_variances: Vec<f64>,
}

pub fn normal(randomness: Randomness, purpose: Purpose, shape: &[i64]) -> Tensor {
    Tensor::from_slice(&randomness.normal(purpose, shape.iter().product::<i64>() as usize)).view(shape)
}

impl Schedule {
    pub fn new(config: &NoiseConfig) -> Self {
        Self { signal_variances: config.signal_variances() }
    }

    /// The factors of the picture and of the noise at a timestep.
    fn mix(&self, timestep: u32) -> (f64, f64) {
        let signal = self.signal_variances[(timestep as usize).min(self.signal_variances.len() - 1)];
        (signal.sqrt(), (1.0 - signal).sqrt())
    }

    pub fn add_noise(&self, latents: &Tensor, noise: &Tensor, timestep: u32) -> Tensor {
        let (picture_part, noise_part) = self.mix(timestep);
        latents * picture_part + noise * noise_part
    }

    pub fn lesson(&self, example: &Example, latent: &Latent, prompt: Vec<u32>) -> Lesson {
        let draw = |purpose| normal(example.randomness, purpose, &latent.mean.size());
        let latents = latent.mean.addcmul(&latent.deviation, &draw(Purpose::Latent));
        let noise = draw(Purpose::Noise);
        let timestep = example.randomness.timestep(self.signal_variances.len() as u32);
        Lesson {
            noisy: self.add_noise(&latents, &noise, timestep),
            noise,
            timestep,
            prompt,
            weight: example.weight,
        }
    }

    /// DDIM from pure noise, at the timesteps that diffusers takes for Stable Diffusion.
    pub fn denoise(
        &self,
        mut latents: Tensor,
        steps: u32,
        predict: impl Fn(&Tensor, u32) -> Tensor,
    ) -> Tensor {
        let stride = (self.signal_variances.len() as u32 / steps).max(1);
        for timestep in (0..steps).rev().map(|index| index * stride + 1) {
            let noise = predict(&latents, timestep);
            let (picture_part, noise_part) = self.mix(timestep);
            let picture = (latents - &noise * noise_part) / picture_part;
            latents = self.add_noise(&picture, &noise, timestep.saturating_sub(stride));
        }
        latents
    }
}

/// The weighted sum of each lesson's mean squared error.
pub fn loss(predicted: &Tensor, lessons: &[Lesson]) -> Tensor {
    let device = predicted.device();
    let noise =
        Tensor::cat(&lessons.iter().map(|lesson| &lesson.noise).collect::<Vec<_>>(), 0).to_device(device);
    let weights: Vec<_> = lessons.iter().map(|lesson| lesson.weight as f32).collect();
    let errors = (predicted - noise).square().mean_dim(&[1, 2, 3][..], false, Kind::Float);
    errors.dot(&Tensor::from_slice(&weights).to_device(device))
}
