//! The interfaces of a model family. The step loop, the caches and the sampler know a model only through these.

use std::collections::BTreeMap;

use anyhow::Result;
use coord_job::settings::{GenerationConfig, HuberSchedule, Loss, Train};
use coord_job::{Example, Purpose, Randomness};
use coord_model::{Component, Model};
use tch::{Kind, Tensor};

use crate::latents::{Latent, SizeConditioning, VaeDecoder, VaeEncoder};
use crate::nn::{BlockRunner, Loader, Plain};
use crate::parameters::Parameters;
use crate::tensor_file::{Content, FileMetadata};

/// Gives the root of each network's weights, with the job's parameters in place.
pub type Loaders<'l, 'a> = &'l dyn Fn(Component) -> Loader<'a>;

/// Loads a family's networks. Each is loaded separately, because they are seldom in memory together.
pub trait Family: Sync {
    fn owns(&self, model: &Model) -> bool;

    fn text_encoder(&self, model: &Model, loaders: Loaders, train: &Train) -> Result<Box<dyn TextEncoder>>;

    fn denoiser(&self, model: &Model, loaders: Loaders) -> Result<Box<dyn Denoiser>>;

    fn vae_encoder(&self, model: &Model, at: Loader, tiled: bool) -> Result<Box<dyn VaeEncoder>>;

    fn vae_decoder(&self, model: &Model, at: Loader, tiled: bool) -> Result<Box<dyn VaeDecoder>>;

    fn objective(&self, model: &Model, loss: &Loss) -> Result<Box<dyn Objective>>;

    /// A fully trained model as one safetensors file, with tensors of type `kind`.
    fn single_file<'a>(
        &self,
        model: &'a Model,
        parameters: &'a Parameters,
        kind: Kind,
        metadata: FileMetadata,
    ) -> Result<Content<'a>>;

    /// A fully trained model as the files of a diffusers folder, with `model_index.json` last.
    fn diffusers_folder<'a>(
        &self,
        model: &'a Model,
        parameters: &'a Parameters,
        kind: Kind,
    ) -> Result<Vec<(String, Content<'a>)>>;
}

/// Tensors on the device, under names that the family chooses.
pub type Named = BTreeMap<String, Tensor>;

pub fn named<'a>(tensors: impl IntoIterator<Item = (&'a str, Tensor)>) -> Named {
    tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect()
}

/// Text embeddings. Each tensor holds its prompts one after another along dimension 0, so that single prompts can be
/// cached and then concatenated.
pub type Conditioning = Named;

pub fn shallow_clones(tensors: &Named) -> Named {
    named(tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.shallow_clone())))
}

/// All of a model's text encoders together. As with a [`Denoiser`], only `inputs` may use the host's values.
pub trait TextEncoder {
    /// `prompts` are token ids. With `may_share`, a prompt that is repeated may be encoded once. An encoder that never
    /// trains may do all its work here.
    fn inputs(&self, prompts: &[&[u32]], may_share: bool) -> Result<Named>;

    fn forward<'a>(&'a self, _runner: &mut dyn BlockRunner<'a>, inputs: &Named) -> Conditioning {
        shallow_clones(inputs)
    }

    fn encode(&self, prompt: &[u32]) -> Result<Conditioning> {
        Ok(self.forward(&mut Plain, &self.inputs(&[prompt], true)?))
    }
}

/// A batch of noisy latents of one size. They may be on the host.
pub struct NoisyBatch<'a> {
    pub latents: &'a Tensor,
    pub timesteps: &'a [f32],
    pub sizes: &'a [SizeConditioning],
    /// The guidance scale, for a model that takes it as an input.
    pub guidance: f32,
}

/// A GPU may record `forward` as a graph, and replay it on other inputs of the same shapes. So only `inputs` may copy
/// from the host, and `forward` may not read a tensor's values there.
pub trait Denoiser {
    /// `text` is what [`TextEncoder::inputs`] or the cache gives.
    fn inputs(&self, batch: NoisyBatch, text: &Named) -> Named;

    /// The prediction for each image, in fp32.
    fn forward<'a>(&'a self, runner: &mut dyn BlockRunner<'a>, inputs: &Named, text: &Conditioning)
    -> Tensor;
}

/// How a model is steered towards its prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum Guidance {
    /// Extrapolates from the negative prompt's prediction (Ho and Salimans, 2022).
    ClassifierFree,
    /// The same, and then each 2x2 patch is scaled back to the norm that it has under the prompt alone.
    NormPreserving,
    /// The model was distilled to take the scale as an input (Meng et al., 2023), and needs no negative prompt.
    Input,
}

/// What the denoiser learns to predict, such as the noise or a flow. It needs no weights, and runs on any thread.
pub trait Objective: Send + Sync {
    /// Adds noise to an image's latents. All randomness must come from `example`.
    fn sample(&self, example: &Example, latent: &Latent, prompt: Vec<u32>) -> TrainingSample;

    fn guidance(&self) -> Guidance {
        Guidance::ClassifierFree
    }

    /// Runs the sampler from pure noise to an image's latents. `noise(0)` is the noise to start from, and `noise(n)`
    /// that to add after step `n`. `predict` takes latents and a timestep, and has applied guidance.
    fn generate(
        &self,
        config: &GenerationConfig,
        noise: &dyn Fn(u32) -> Tensor,
        predict: &dyn Fn(&Tensor, f32) -> Tensor,
    ) -> Tensor;
}

/// The noisy input and the target for one image. It is made on the host.
pub struct TrainingSample {
    pub input: Tensor,
    pub target: Tensor,
    pub timestep: f32,
    pub prompt: Vec<u32>,
    pub size_conditioning: SizeConditioning,
    /// The weight of this image's loss.
    pub weight: f64,
    /// The weight of each latent within that loss.
    pub mask: Option<Tensor>,
    /// The error at which a Huber loss turns from quadratic to linear.
    pub huber_c: f64,
    pub randomness: Randomness,
}

/// [`TrainingSample::huber_c`] for an input with this ratio of noise to signal, as in kohya's trainer.
pub fn huber_c(loss: &Loss, noise_to_signal: f64) -> f64 {
    let least = loss.huber_c.get();
    match loss.huber_schedule {
        HuberSchedule::Snr => least + (1.0 - least) / (1.0 + noise_to_signal).powi(2),
        HuberSchedule::Constant => least,
    }
}

/// Standard normal values on the host, which are the same on every machine.
pub fn normal(randomness: Randomness, purpose: Purpose, shape: &[i64]) -> Tensor {
    Tensor::from_slice(&randomness.normal(purpose, shape.iter().product::<i64>() as usize)).view(shape)
}
