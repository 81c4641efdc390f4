//! A job's demands on a device, and the constants that the trainer and the memory estimate share.

use crate::layer::Layer;
use crate::trainable::TrainableSpec;
use crate::{Element, FrozenWeights, WeightBits};

/// A Stable Diffusion job with more prompts than this runs its text encoders in every step instead of caching their output.
pub const MAX_CACHED_PROMPTS: usize = 1024;
/// A trainer keeps this much of a flow-matching model's text embeddings in host memory, and reads the rest as needed.
pub const KEPT_TEXT_BYTES: u64 = 256 << 20;
/// The height and width of a VAE tile, in latent pixels.
pub const VAE_TILE: u32 = 32;
/// The number of values that the optimizer updates at once.
pub const OPTIMIZER_CHUNK: u64 = 1 << 22;
/// The bytes of temporary tensors for each of those values.
pub const UPDATE_BYTES_PER_VALUE: u64 = 20;
/// A checkpoint up to this size is copied and then written in the background. A larger one is written directly.
pub const COPIED_STATE_BYTES: u64 = 512 << 20;
/// The largest workspace that cuDNN may take for a convolution.
pub const GPU_WORKSPACE_BYTES: u64 = 256 << 20;
/// The number of attention scores that chunked attention holds at once.
pub const ATTENTION_CHUNK: u64 = 4 << 20;
/// The number of quantised values that a GPU decodes at once.
pub const DECODE_CHUNK: u64 = 1 << 23;
/// The pinned host memory through which streamed weights pass.
pub const STAGING_BYTES: u64 = 256 << 20;

/// Whether a LoRA is cast to 16 bits once per pass, which saves kernel launches and takes 6 bytes per parameter. A plan
/// that needs gradient checkpointing has no room for that if the LoRA is large. DoRA's magnitudes need all their bits.
pub fn has_working_copy(trainable: &TrainableSpec, parameters: u64, setup: &Setup) -> bool {
    trainable.lora().is_some_and(|lora| !lora.structure.dora)
        && setup.compute_bytes == 2
        && (!setup.gradient_checkpointing || parameters <= 1 << 24)
}

/// The settings of a job that decide its memory and arithmetic on any device.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub trainable: TrainableSpec,
    /// False for a job that only generates images.
    pub trains: bool,
    pub weight_bits: WeightBits,
    pub frozen_weights: FrozenWeights,
    /// Bytes per trained value. Its gradient is always fp32.
    pub parameter_bytes: u64,
    /// Whether a worker may update one block at a time, if the optimizer can.
    pub method_allows_blockwise: bool,
    pub has_ema: bool,
    /// Whether an average takes the weights' place during exports and samples, while they wait in host memory.
    pub exports_average: bool,
    pub clips_gradient: bool,
    pub optimizer: OptimizerSize,
    /// The width and height of the largest image.
    pub size: (u32, u32),
    /// The number of different captions and prompts, or `None` if they are too many to cache their embeddings.
    pub prompts: Option<usize>,
    /// The tokens that the denoiser gets for the longest of them.
    pub prompt_tokens: u32,
    /// The number of values in a frozen assistant adapter.
    pub assistant_values: u64,
    /// Host bytes per parameter for gradient exchange: on a lone worker, and on one of several.
    pub sync_bytes_per_parameter: [u64; 2],
    /// The number of chunks of tokens in each prompt.
    pub chunks: u32,
    /// The width and height of the largest sample or class image that the job generates.
    pub generated_size: Option<(u32, u32)>,
    pub tiled_vae: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OptimizerSize {
    BytesPerParameter(u64),
    /// Adafactor's row and column means over each tensor's last two dimensions (Shazeer and Stern, 2018).
    Factored,
    /// CAME's two sets of such means, and its momentum.
    FactoredWithMomentum,
    /// Adam's moments, and a sample of the weights from which the step size is estimated.
    EstimatesRate,
}

/// How one device runs a workload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Setup {
    /// Bytes per activation element.
    pub compute_bytes: u64,
    pub is_fp16: bool,
    /// Whether the device's attention kernel avoids materializing the score matrix.
    pub fused_attention: bool,
    /// Whether the device uses host memory, which also holds the all-reduce buffer and files being written.
    pub is_host: bool,
    /// Whether the worker all-reduces gradients with others. A lone worker needs no all-reduce buffer.
    pub is_shared: bool,
    /// The images in a step, if the worker may update block-wise, and otherwise zero.
    pub blockwise_batch: u32,
    pub micro_batch: u32,
    pub gradient_checkpointing: bool,
    pub narrow_weights: bool,
    pub chunked_attention: bool,
    pub host_optimizer: bool,
    pub unload_to_decode: bool,
    pub streamed_percent: u32,
    pub offloaded_activations: bool,
    pub blockwise_update: bool,
}

/// The work of one forward and backward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arithmetic {
    pub flops_per_image: f64,
    /// The fraction of the self-test's speed that the network reaches, until a job has measured it.
    pub efficiency: f64,
    /// The number of libtorch calls, which does not grow with the micro-batch.
    pub operations_per_pass: f64,
}

impl Workload {
    /// An estimated step size depends on the whole gradient.
    pub fn may_update_blockwise(&self) -> bool {
        self.method_allows_blockwise && self.optimizer != OptimizerSize::EstimatesRate
    }

    /// Whether the text encoders stay in memory and run in every pass.
    pub(crate) fn runs_text_encoders(&self) -> bool {
        self.trainable.changes_text() || self.prompts.is_none()
    }

    /// Bytes per value of the copy that a pass makes of each trained weight, and keeps for its backward pass.
    pub(crate) fn cast_bytes(&self, setup: &Setup) -> u64 {
        let is_cast = self.parameter_bytes != setup.compute_bytes || setup.is_fp16;
        if self.trainable.is_full() && is_cast { setup.compute_bytes } else { 0 }
    }

    /// A trained weight's gradient is computed in a temporary tensor, cast to the weight's type, and then accumulated.
    pub(crate) fn gradient_bytes(&self, setup: &Setup) -> u64 {
        // A CPU makes an fp32 copy of a bf16 gradient to add it.
        let upcast = if setup.is_host && self.parameter_bytes == 2 { 4 } else { 0 };
        if self.trainable.is_full() { self.parameter_bytes + self.cast_bytes(setup).max(upcast) } else { 0 }
    }

    /// The bytes that the adapters of these layers save beyond a LoRA's, and the most that one needs besides. Each layer
    /// comes with the rows of its output.
    pub(crate) fn adapter_bytes<'a>(
        &self,
        layers: impl Iterator<Item = (&'a Layer, u64)>,
        setup: &Setup,
    ) -> [u64; 2] {
        let values = layers.fold([0, 0], |[saved, transient], (layer, rows)| {
            let cost = self.trainable.extra_cost(layer);
            [saved + rows * cost.saved, u64::max(transient, rows * cost.transient + cost.weight_values)]
        });
        values.map(|values| values * setup.compute_bytes)
    }

    /// The memory for using one frozen weight of the denoiser, of so many values, if it has to be decoded first.
    pub(crate) fn decoding_bytes(&self, values: u64, setup: &Setup) -> u64 {
        let saved_bits = self.weight_bits.blocks;
        let bits = self.frozen_weights.format("blocks", 0, saved_bits).map_or(saved_bits, Element::bits);
        let is_streamed = setup.streamed_percent > 0;
        let is_decoded = is_streamed || setup.narrow_weights && bits < 8.0 * setup.compute_bytes as f64;
        let temporary = match setup.is_host {
            // A CPU reads each streamed weight into memory of its own.
            true => u64::from(is_streamed) * (values as f64 * bits / 8.0) as u64,
            false => u64::from(bits < 16.0) * 8 * values.min(DECODE_CHUNK),
        };
        if is_decoded && !self.trainable.is_full() { values * setup.compute_bytes + temporary } else { 0 }
    }
}
