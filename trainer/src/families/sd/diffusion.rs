//! Stable Diffusion's training objective: DDPM noising (Ho et al., 2020), an epsilon or v-prediction target (Salimans
//! and Ho, 2022), and min-SNR (Hang et al., 2023) or debiased (Yu et al., 2023) loss weighting.

use coord_job::settings::{GenerationConfig, Loss};
use coord_job::{Example, Purpose};
use coord_model::config::Prediction;
use coord_model::families::sd::config::NoiseConfig;
use tch::Tensor;

use super::denoise;
use crate::family::{Objective, TrainingSample, huber_c, normal};
use crate::latents::Latent;
use crate::noise::{perturbation, pyramid, with_offset, with_pyramid};

const MAX_DEBIASED_SNR: f64 = 1000.0;

pub struct Diffusion {
    alphas_cumprod: Vec<f64>,
    pub(super) prediction: Prediction,
    loss: Loss,
    /// Held-out images get plain noise and no weighting, so that jobs can be compared.
    validation_loss: Loss,
}

/// The random values from which one training sample is built.
pub struct RandomInputs {
    pub latents: Tensor,
    pub noise: Tensor,
    /// Offset noise: one value per channel.
    pub offset: Tensor,
    /// The layers of multi-resolution noise.
    pub pyramid: Vec<Tensor>,
    /// The noise that only the input gets.
    pub perturbation: Option<Tensor>,
    pub timestep: u32,
    /// The index of the inpainting mask to use.
    pub hole: i64,
}

impl Diffusion {
    pub fn new(config: &NoiseConfig, loss: &Loss) -> Self {
        Self {
            alphas_cumprod: config.alphas_cumprod(),
            prediction: config.prediction_type,
            loss: loss.clone(),
            validation_loss: Loss::default(),
        }
    }

    pub(super) fn timesteps(&self) -> u32 {
        self.alphas_cumprod.len() as u32
    }

    pub(super) fn alpha_cumprod(&self, timestep: u32) -> f64 {
        self.alphas_cumprod[timestep.min(self.timesteps() - 1) as usize]
    }

    fn loss_for(&self, example: &Example) -> &Loss {
        if example.fixed_noise.is_some() { &self.validation_loss } else { &self.loss }
    }

    pub fn random_inputs(&self, example: &Example, latent: &Latent) -> RandomInputs {
        let (randomness, size) = (example.randomness, latent.mean.size());
        let [first, end] =
            self.loss.timesteps.map_or([0, self.timesteps()], |range| range.map(|timestep| timestep.get()));
        let random_timestep = || first + randomness.below(Purpose::Timestep, end - first);
        RandomInputs {
            latents: latent.mean.addcmul(&latent.std_dev, &normal(randomness, Purpose::Latent, &size)),
            noise: normal(randomness, Purpose::Noise, &size),
            offset: normal(randomness, Purpose::NoiseOffset, &[1, size[1], 1, 1]),
            pyramid: pyramid(self.loss_for(example), &size, randomness),
            perturbation: perturbation(self.loss_for(example), &size, randomness),
            timestep: example
                .fixed_noise
                .map_or_else(random_timestep, |fraction| (fraction * f64::from(self.timesteps())) as u32),
            hole: latent
                .inpainting_inputs
                .as_ref()
                .map_or(0, |holes| randomness.below(Purpose::Hole, holes.size()[0] as u32).into()),
        }
    }

    pub fn sample(
        &self,
        example: &Example,
        latent: &Latent,
        prompt: Vec<u32>,
        random_inputs: RandomInputs,
    ) -> TrainingSample {
        let RandomInputs { latents, noise, offset, pyramid, perturbation, timestep, hole } = random_inputs;
        let loss = self.loss_for(example);
        let noise =
            with_pyramid(loss, with_offset(loss, noise, offset, &latents, example.randomness), &pyramid);
        let alpha_cumprod = self.alpha_cumprod(timestep);
        let (alpha, sigma, snr) =
            (alpha_cumprod.sqrt(), (1.0 - alpha_cumprod).sqrt(), alpha_cumprod / (1.0 - alpha_cumprod));
        let noisy = &latents * alpha
            + perturbation.iter().fold(noise.shallow_clone(), |noise, more| noise + more) * sigma;
        let (target, implicit_weight) = match self.prediction {
            Prediction::Epsilon => (noise, snr),
            Prediction::V => (noise * alpha - latents * sigma, snr + 1.0),
        };
        let gamma = loss.min_snr_gamma.get();
        let debiasing = match (loss.debiased_estimation, self.prediction) {
            (false, _) => 1.0,
            (true, Prediction::Epsilon) => snr.min(MAX_DEBIASED_SNR).sqrt().recip(),
            (true, Prediction::V) => (snr.min(MAX_DEBIASED_SNR) + 1.0).recip(),
        };
        TrainingSample {
            input: latent
                .inpainting_inputs
                .iter()
                .fold(noisy, |noisy, holes| Tensor::cat(&[noisy, holes.narrow(0, hole, 1)], 1)),
            target,
            timestep: timestep as f32,
            prompt,
            size_conditioning: latent.size_conditioning,
            weight: example.weight
                * debiasing
                * if gamma > 0.0 { snr.min(gamma) / implicit_weight } else { 1.0 },
            mask: latent.mask.as_ref().map(Tensor::shallow_clone),
            huber_c: huber_c(loss, sigma / alpha),
            randomness: example.randomness,
        }
    }
}

impl Objective for Diffusion {
    fn sample(&self, example: &Example, latent: &Latent, prompt: Vec<u32>) -> TrainingSample {
        self.sample(example, latent, prompt, self.random_inputs(example, latent))
    }

    fn generate(
        &self,
        config: &GenerationConfig,
        noise: &dyn Fn(u32) -> Tensor,
        predict: &dyn Fn(&Tensor, f32) -> Tensor,
    ) -> Tensor {
        denoise(self, config.sampler, config.steps, noise, |latents, timestep| {
            predict(latents, timestep as f32)
        })
    }
}
