//! The interface of a model family, without libtorch. The planner, the command line and the trainer all use it.

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::ops::Range;

use crate::adapter::LoraFormat;
use crate::layer::Layer;
use crate::stored::{Index, TensorError};
use crate::tokens::Tokenizer;
use crate::weights::Weights;
use crate::workload::{Arithmetic, Setup, Workload};
use crate::{Component, FrozenWeights, ModelError, ModelFiles};

/// One model's architecture, as its config files give it. Equal `Debug` output means an equal architecture.
pub trait ModelSpec: Any + Debug + Send + Sync {
    /// The name that users know, such as `SDXL`.
    fn name(&self) -> &'static str;

    /// The component that predicts noise or a flow.
    fn denoiser(&self) -> Component;

    fn text_encoders(&self) -> &[Component];

    /// The text encoder whose stored size decides the memory for encoding prompts.
    fn largest_text_encoder(&self) -> Component {
        Component::TextEncoder
    }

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

    /// An image's width and height must be multiples of this.
    fn size_multiple(&self) -> u32;

    /// The channels, height and width of the latents of an image of this width and height.
    fn latent_shape(&self, size: (u32, u32)) -> [u32; 3];

    /// The number of training timesteps, which bounds a job's `timesteps`.
    fn timesteps(&self) -> u32;

    /// The defaults of a flow-matching model, or `None` for a diffusion model. A flow-matching model's text encoders
    /// are too large to train or to run in every step, so their outputs are always cached.
    fn flow_matching(&self) -> Option<FlowDefaults> {
        None
    }

    /// What a component's frozen weights are rounded to, if the job asks for `wanted`. A flow-matching model's text
    /// encoders are never in memory beside its transformer, so rounding them would save nothing.
    fn rounding(&self, component: Component, wanted: FrozenWeights) -> FrozenWeights {
        if component.is_text_encoder() && self.flow_matching().is_some() {
            FrozenWeights::Saved
        } else {
            wanted
        }
    }

    /// The largest `clip_skip` that a job may set.
    fn max_clip_skip(&self) -> u32 {
        1
    }

    /// Whether `clip_skip` has any effect.
    fn uses_clip_skip(&self) -> bool {
        false
    }

    /// Whether the denoiser also takes a mask and the latents of the masked image.
    fn is_inpainting(&self) -> bool {
        false
    }

    /// For each layer's path, the dotted names that the layer has in other layouts of the model.
    fn other_layer_names(&self, component: Component) -> HashMap<String, Vec<String>>;

    fn lora_format(&self) -> LoraFormat {
        LoraFormat::Kohya
    }

    /// For each layer's path, the module names that LoRA files use for it. coord writes the first.
    fn lora_modules(&self, component: Component) -> HashMap<String, Vec<String>>;

    /// What each module name in a LoRA file adapts. A module in PEFT's format is looked up as its component's folder
    /// and its path, with `_` for each dot.
    fn lora_targets(&self, component: Component) -> HashMap<String, Vec<LoraTarget>> {
        let mut modules = self.lora_modules(component);
        let targets = |Layer { path, shape, .. }| {
            let names = modules.remove(&path).unwrap_or_default();
            let whole =
                LoraTarget { layer: path, first_row: 0, module_rows: 0..shape[0], module_outputs: shape[0] };
            names.into_iter().map(move |name| (name, vec![whole.clone()]))
        };
        self.layers(component).into_iter().flat_map(targets).collect()
    }

    /// For each text encoder, the name of a textual inversion's tensor and the width of its vectors.
    fn embedding_tensors(&self) -> Vec<(&'static str, u32)> {
        Vec::new()
    }

    /// The distinct input dimensions of the denoiser's key and value projections. A hypernetwork has two MLPs for each.
    fn context_widths(&self) -> BTreeSet<u32> {
        BTreeSet::new()
    }

    /// What decides a prompt's embeddings besides the text encoders' files and the job's settings, for cache keys.
    fn text_recipe(&self) -> Option<String> {
        None
    }

    fn export_names(&self) -> ExportNames;

    /// What a user must know to load a whole model of this kind in other tools, if anything.
    fn export_caveat(&self) -> Option<&'static str> {
        None
    }

    fn costs(&self, workload: &Workload) -> Box<dyn Costs>;
}

/// What a job on a flow-matching model gets unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FlowDefaults {
    pub shift: Shift,
    pub sample_steps: u32,
    pub guidance: f64,
    /// The rank that `coord init` writes.
    pub rank: u32,
    /// Whether the model was distilled to generate in a few steps.
    pub is_distilled: bool,
    /// Whether the guidance scale is an input of the model, which then generates without a negative prompt.
    pub has_guidance_input: bool,
}

/// How far training's noise levels are moved towards pure noise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shift {
    Fixed(f64),
    /// More for larger images, as the model's scheduler config says.
    ByResolution,
}

/// Some rows of a module in a LoRA file, and the rows of a layer that they adapt.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraTarget {
    pub layer: String,
    pub first_row: u32,
    pub module_rows: Range<u32>,
    pub module_outputs: u32,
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

    /// Peak bytes while prompts are encoded for the cache, without the blocks that stay on the device, and then the bytes
    /// of all blocks. `None` if the text encoders are loaded whole.
    fn text_encoding(&self) -> Option<[u64; 2]> {
        None
    }

    /// The number of weights in the largest part of the denoiser that gradient checkpointing recomputes at once.
    fn largest_block(&self) -> u64;

    /// The bytes that gradient checkpointing keeps for one micro-batch: on the device, and offloaded.
    fn checkpoints(&self, setup: &Setup) -> [u64; 2];

    /// Peak bytes of activations in the forward and backward pass of one micro-batch.
    fn training_pass(&self, setup: &Setup) -> u64;

    /// Peak bytes of activations in one sampling step with classifier-free guidance.
    fn sampling_pass(&self, setup: &Setup) -> u64;

    /// The number of values in one prompt's text embeddings.
    fn text_embedding_values(&self) -> u64;

    fn arithmetic(&self, setup: &Setup) -> Arithmetic;
}
