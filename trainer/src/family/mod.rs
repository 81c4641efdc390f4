//! What differs between families of models. The step loop knows a family only by [`Family`] and [`Objective`], and an
//! image only by its [`TrainingSample`], so one that predicts a flow needs nothing else changed.

mod diffusion;
mod sampler;
mod stable_diffusion;

use anyhow::Result;
use coord_job::settings::{GenerationConfig, Settings};
use coord_job::{Example, Purpose, Randomness};
use coord_model::Model;
pub use diffusion::{Diffusion, Draws};
pub use sampler::denoise;
pub use stable_diffusion::{StableDiffusion, TextCache};
use tch::Tensor;

use crate::latents::{Latent, SizeConditioning};
use crate::nn::BlockRunner;

/// What the network is shown of one image, and what it should answer. All of it is made on the host.
pub struct TrainingSample {
    pub input: Tensor,
    pub target: Tensor,
    pub timestep: f32,
    pub prompt: Vec<u32>,
    pub size_conditioning: SizeConditioning,
    /// Its part in the loss, and each latent's part in that.
    pub weight: f64,
    pub mask: Option<Tensor>,
    /// The error at which a robust loss turns from square to straight.
    pub huber_c: f64,
    pub randomness: Randomness,
}

/// One image to draw, with all that is needed for it.
pub struct GenerationInputs<'a> {
    pub generation: &'a GenerationConfig,
    /// The negative one first.
    pub prompts: [&'a [u32]; 2],
    /// For an inpainting model, the latents of an image that is all hole.
    pub blank: Option<&'a Tensor>,
    /// The noise to start from, and after each step that to add, by the step's number.
    pub noise: &'a dyn Fn(u32) -> Tensor,
}

/// Noises an image, and says what the network should predict. It needs no weights, and runs on any thread.
pub trait Objective: Send + Sync {
    fn sample(&self, example: &Example, latent: &Latent, prompt: Vec<u32>) -> TrainingSample;
}

pub fn objective(model: &Model, settings: &Settings) -> Box<dyn Objective> {
    Box::new(Diffusion::new(&model.architecture.noise, &settings.loss))
}

pub trait Family {
    /// The answers, in fp32, to lessons of one size.
    fn predict<'a>(&'a self, runner: &mut BlockRunner<'a>, samples: &[TrainingSample]) -> Result<Tensor>;

    /// The latents of a new image.
    fn draw(&self, inputs: &GenerationInputs) -> Result<Tensor>;
}

pub fn normal(randomness: Randomness, purpose: Purpose, shape: &[i64]) -> Tensor {
    Tensor::from_slice(&randomness.normal(purpose, shape.iter().product::<i64>() as usize)).view(shape)
}
