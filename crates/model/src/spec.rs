//! The interface of a model family, without libtorch. The planner, the command line and the trainer all use it.

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;

use crate::layer::Layer;
use crate::stored::{Index, TensorError};
use crate::tokens::Tokenizer;
use crate::weights::Weights;
use crate::workload::{Arithmetic, Setup, Workload};
use crate::{Component, ModelError, ModelFiles};

/// One model's architecture, as its config files give it. Equal `Debug` output means an equal architecture.
pub trait ModelSpec: Any + Debug + Send + Sync {
    /// The name that users know, such as `SDXL`.
    fn name(&self) -> &'static str;

    /// The component that predicts noise or a flow.
    fn denoiser(&self) -> Component;

    fn text_encoders(&self) -> &[Component];

    fn components(&self) -> Vec<Component> {
        [&[self.denoiser(), Component::Vae], self.text_encoders()].concat()
    }

    /// Every layer that the component's files must hold. The order is part of the checkpoint format.
    fn layers(&self, component: Component) -> Vec<Layer>;

    /// Finds those layers' tensors in the component's files, and checks their shapes.
    fn find_weights(&self, component: Component, files: &[&Index]) -> Result<Weights, TensorError>;

    fn tokenizer(&self, files: &ModelFiles) -> Result<Box<dyn Tokenizer>, ModelError>;

    /// The height and width, in pixels, of the images that the model was trained on.
    fn native_resolution(&self) -> u32;

    /// The channels, height and width of the latents of an image of this width and height.
    fn latent_shape(&self, size: (u32, u32)) -> [u32; 3];

    /// The number of training timesteps, which bounds a job's `timesteps`.
    fn timesteps(&self) -> u32;

    /// The largest `clip_skip` that a job may set.
    fn max_clip_skip(&self) -> u32;

    /// Whether `clip_skip` has any effect.
    fn uses_clip_skip(&self) -> bool;

    /// Whether the denoiser also takes a mask and the latents of the masked image.
    fn is_inpainting(&self) -> bool;

    /// For each layer's path, the module names that LoRA files use for it. coord writes the first. A module in PEFT's
    /// format is looked up as its component's folder and its path, with `_` for each dot.
    fn lora_modules(&self, component: Component) -> HashMap<String, Vec<String>>;

    /// For each text encoder, the name of a textual inversion's tensor and the width of its vectors.
    fn embedding_tensors(&self) -> Vec<(&'static str, u32)>;

    /// The distinct input dimensions of the denoiser's key and value projections. A hypernetwork has two MLPs for each.
    fn context_widths(&self) -> BTreeSet<u32>;

    fn export_names(&self) -> ExportNames;

    /// What a user must know to load a whole model of this kind in other tools, if anything.
    fn export_caveat(&self) -> Option<&'static str> {
        None
    }

    fn costs(&self, workload: &Workload) -> Box<dyn Costs>;
}

/// What the metadata of an exported file says about its base model.
pub struct ExportNames {
    /// `ss_base_model_version`.
    pub kohya_version: &'static str,
    /// `modelspec.architecture`, without the adapter's suffix.
    pub architecture: &'static str,
    /// `modelspec.implementation`, for a LoRA and for any other file.
    pub implementations: [&'static str; 2],
    /// Any further keys, with their values.
    pub more: Vec<(&'static str, String)>,
}

/// The parts of a workload's memory and arithmetic that depend on the family. `ResourceEstimator` adds the weights,
/// the optimizer and the allocator's slack.
pub trait Costs: Debug + Send + Sync {
    /// Peak bytes while the VAE encodes the largest image, including its weights.
    fn vae_encoding(&self, setup: &Setup) -> u64;

    /// Peak bytes while the VAE decodes the largest generated image, including its weights.
    fn vae_decoding(&self, setup: &Setup) -> u64;

    /// Peak bytes of activations in the forward and backward pass of one micro-batch.
    fn training_pass(&self, setup: &Setup) -> u64;

    /// Peak bytes of activations in one sampling step with classifier-free guidance.
    fn sampling_pass(&self, setup: &Setup) -> u64;

    /// The number of values in one prompt's text embeddings.
    fn text_embedding_values(&self) -> u64;

    fn arithmetic(&self, setup: &Setup) -> Arithmetic;
}
