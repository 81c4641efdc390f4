//! Rectified flow (Liu et al., 2022; Esser et al., 2024). At noise level sigma the input is `(1 - sigma) * latents +
//! sigma * noise`, and the target is `noise - latents`. A timestep is 1000 times its noise level.

use coord_job::settings::{GenerationConfig, Loss, NonNegative, TimestepSampling};
use coord_job::{Example, Purpose, Randomness};
use coord_model::Shift;
use coord_model::families::flow::schedule::shifted;
use coord_model::families::flow::{FlowModel, Kind};
use tch::Tensor;

use crate::family::{Guidance, Objective, TrainingSample, huber_c, normal};
use crate::latents::Latent;
use crate::noise::perturbation;
use crate::sampler::{NoiseLevel, SamplingStep, denoise};

const TIMESTEPS: f64 = 1000.0;

pub struct RectifiedFlow {
    model: FlowModel,
    loss: Loss,
}

/// The random values from which one training sample is built.
pub struct RandomInputs {
    pub latents: Tensor,
    pub noise: Tensor,
    /// The noise that only the input gets.
    pub perturbation: Option<Tensor>,
    pub sigma: f64,
}

/// The number of 2x2 patches.
fn tokens(latents: &Tensor) -> u32 {
    (latents.size()[2..].iter().product::<i64>() / 4) as u32
}

impl RectifiedFlow {
    pub fn new(model: &FlowModel, loss: &Loss) -> Self {
        Self { model: model.clone(), loss: loss.clone() }
    }

    /// A random noise level for an image of so many tokens. As in musubi-tuner, `timesteps` squeezes the whole
    /// distribution into its range.
    pub fn sigma(&self, randomness: Randomness, tokens: u32) -> f64 {
        let loss = &self.loss;
        let unshifted = match loss.timestep_sampling.unwrap_or_default() {
            TimestepSampling::Uniform => {
                randomness.fractions(Purpose::Timestep).next().map_or(0.0, f64::from)
            }
            TimestepSampling::LogitNormal => {
                let standard = f64::from(randomness.normal(Purpose::Timestep, 1)[0]);
                let logit = loss.logit_mean.unwrap_or_default().0
                    + loss.logit_std.map_or(1.0, NonNegative::get) * standard;
                1.0 / (1.0 + (-logit).exp())
            }
        };
        let shift = match loss.shift.map_or(self.model.defaults.shift, |shift| shift.0) {
            Shift::Fixed(shift) => shift,
            Shift::ByResolution => self.model.scheduler.shift_by_resolution(tokens),
        };
        let [first, end] =
            loss.timesteps.map_or([0.0, 1.0], |range| range.map(|at| f64::from(at.get()) / TIMESTEPS));
        first + (end - first) * shifted(unshifted, shift)
    }

    pub fn sample_from(
        &self,
        example: &Example,
        latent: &Latent,
        prompt: Vec<u32>,
        random: RandomInputs,
    ) -> TrainingSample {
        let RandomInputs { latents, noise, perturbation, sigma } = random;
        TrainingSample {
            input: latents
                .lerp(&perturbation.iter().fold(noise.shallow_clone(), |noise, more| noise + more), sigma),
            target: noise - latents,
            timestep: (sigma * TIMESTEPS) as f32,
            prompt,
            size_conditioning: latent.size_conditioning,
            weight: example.weight,
            mask: latent.mask.as_ref().map(Tensor::shallow_clone),
            huber_c: huber_c(&self.loss, sigma / (1.0 - sigma)),
            randomness: example.randomness,
        }
    }
}

impl Objective for RectifiedFlow {
    fn sample(&self, example: &Example, latent: &Latent, prompt: Vec<u32>) -> TrainingSample {
        let (randomness, size) = (example.randomness, latent.mean.size());
        let random = RandomInputs {
            latents: latent.mean.addcmul(&latent.std_dev, &normal(randomness, Purpose::Latent, &size)),
            noise: normal(randomness, Purpose::Noise, &size),
            perturbation: perturbation(&self.loss, &size, randomness)
                .filter(|_| example.fixed_noise.is_none()),
            sigma: example.fixed_noise.unwrap_or_else(|| self.sigma(randomness, tokens(&latent.mean))),
        };
        self.sample_from(example, latent, prompt, random)
    }

    fn guidance(&self) -> Guidance {
        match self.model.kind {
            _ if self.model.defaults.has_guidance_input => Guidance::Input,
            Kind::QwenImage => Guidance::NormPreserving,
            _ => Guidance::ClassifierFree,
        }
    }

    fn generate(
        &self,
        config: &GenerationConfig,
        noise: &dyn Fn(u32) -> Tensor,
        predict: &dyn Fn(&Tensor, f32) -> Tensor,
    ) -> Tensor {
        let start = noise(0);
        let sigmas =
            [self.model.sampling_sigmas(config.steps, tokens(&start), config.shift), vec![0.0]].concat();
        let level = |sigma: f64| NoiseLevel { signal: 1.0 - sigma, noise: sigma };
        let step = |pair: &[f64]| SamplingStep {
            timestep: (pair[0] * TIMESTEPS) as f32,
            current: level(pair[0]),
            next: level(pair[1]),
        };
        denoise(
            config.sampler,
            &Vec::from_iter(sigmas.windows(2).map(step)),
            start,
            noise,
            |latents, step| {
                let velocity = predict(latents, step.timestep);
                (latents - &velocity * step.current.noise, latents + velocity * step.current.signal)
            },
        )
    }
}
