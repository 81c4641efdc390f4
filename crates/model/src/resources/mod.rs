//! The memory and arithmetic that a job needs, reckoned from its model's shapes.

mod activations;
mod arithmetic;
mod memory;

pub use arithmetic::Arithmetic;

use crate::Architecture;
use crate::blocks::{Block, Layer};
use crate::trainable::{Parameter, TrainableSpec};

/// A frozen text encoder is unloaded if the job has no more prompts than this.
pub const MAX_CACHED_PROMPTS: usize = 1024;
/// The side of a VAE tile, in latents.
pub const VAE_TILE: u32 = 32;
/// Values that the optimizer updates at once.
pub const OPTIMIZER_PIECE: u64 = 1 << 22;
/// A larger state is written straight from its tensors; a smaller one is copied, and written meanwhile.
pub const COPIED_STATE_BYTES: u64 = 512 << 20;
/// The largest workspace that cuDNN may take for a convolution.
pub const GPU_WORKSPACE_BYTES: u64 = 256 << 20;
/// Scores that chunked attention holds at once.
pub const ATTENTION_CHUNK: u64 = 4 << 20;

/// Whether a LoRA in 16 bits is converted once for each pass, which saves kernels and takes 6 bytes for each
/// parameter. A plan that needs activation checkpointing has no room for that if the LoRA is large.
pub fn has_working_copy(trainable: &TrainableSpec, parameters: u64, setup: &Setup) -> bool {
    matches!(trainable, TrainableSpec::Lora(_))
        && setup.compute_bytes == 2
        && (!setup.gradient_checkpointing || parameters <= 1 << 24)
}

/// What decides a job's needs on any device.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub architecture: Architecture,
    pub trainable: TrainableSpec,
    /// Otherwise it only draws.
    pub trains: bool,
    /// Bytes in a frozen weight of the UNet and of the text encoder, after any rounding.
    pub weight_bytes: [u64; 2],
    pub optimizer: OptimizerSize,
    /// The width and height of the largest image.
    pub size: (u32, u32),
    pub prompts: usize,
    /// The host memory that sync takes for each parameter, alone and among others.
    pub sync_bytes_each: [u64; 2],
    /// Of 75 tokens, in each prompt.
    pub chunks: u32,
    /// The size of the largest sample or class image that it draws.
    pub draws: Option<(u32, u32)>,
    pub tiled_vae: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OptimizerSize {
    BytesEach(u64),
    /// The means along each tensor's last two sides.
    Factored,
}

/// How one device runs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Setup {
    /// Bytes in an activation.
    pub compute_bytes: u64,
    /// Whether the device's own attention does without the score matrix.
    pub fused_attention: bool,
    /// Whether the device's memory is the host's, which also holds the reduced total and files on their way.
    pub is_host: bool,
    /// Whether it has others to reduce with. A lone worker needs no buffer for the total.
    pub is_shared: bool,
    pub micro_batch: u32,
    pub gradient_checkpointing: bool,
    pub narrow_weights: bool,
    pub chunked_attention: bool,
    pub host_optimizer: bool,
    pub unload_to_decode: bool,
}

/// A workload with its layers listed once, ready to be asked about many setups.
#[derive(Clone, Debug)]
pub struct ResourceEstimator {
    pub workload: Workload,
    unet: Vec<Sized>,
    drawing_unet: Vec<Sized>,
    encoder: Vec<Sized>,
    decoder: Vec<Sized>,
    text_layers: Vec<Layer>,
    parameters: u64,
    optimizer_bytes: u64,
    /// The most values that are updated at once.
    largest_update: u64,
}

/// A block, with the pixels of its input for one image.
#[derive(Clone, Debug)]
struct Sized {
    block: Block,
    layers: Vec<Layer>,
    pixels: u64,
}

impl ResourceEstimator {
    pub fn new(workload: Workload) -> Self {
        let Architecture { unet, vae, .. } = &workload.architecture;
        let drawn = workload.draws.unwrap_or(workload.size);
        let latent = |(width, height): (u32, u32)| (width / vae.shrink(), height / vae.shrink());
        let tile = if workload.tiled_vae { VAE_TILE } else { u32::MAX };
        let seen_by_vae =
            |size| (latent(size).0.min(tile) * vae.shrink(), latent(size).1.min(tile) * vae.shrink());
        let sized = |blocks: Vec<Block>, (width, height): (u32, u32)| {
            let size = |block: Block| {
                let [width, height] = [width, height].map(|side| u64::from(side.div_ceil(1 << block.level)));
                Sized { pixels: width * height, layers: block.layers(), block }
            };
            blocks.into_iter().map(size).collect()
        };
        let parameters = workload.trainable.parameters(&workload.architecture);
        let count = parameters.iter().map(Parameter::count).sum();
        let (optimizer_bytes, largest_update) = match workload.optimizer {
            OptimizerSize::BytesEach(bytes) => (bytes * count, OPTIMIZER_PIECE.min(count)),
            OptimizerSize::Factored => {
                let means = |one: &Parameter| match one.shape[..] {
                    [.., rows, columns] => one.count() / u64::from(rows) + one.count() / u64::from(columns),
                    _ => one.count(),
                };
                (
                    4 * parameters.iter().map(means).sum::<u64>(),
                    parameters.iter().map(Parameter::count).fold(OPTIMIZER_PIECE.min(count), u64::max),
                )
            }
        };
        Self {
            unet: sized(unet.blocks(), latent(workload.size)),
            drawing_unet: sized(unet.blocks(), latent(drawn)),
            encoder: sized(vae.encoder(), seen_by_vae(workload.size)),
            decoder: sized(vae.decoder(), seen_by_vae(drawn)),
            text_layers: workload.architecture.texts.iter().flat_map(|text| text.layers()).collect(),
            parameters: count,
            optimizer_bytes,
            largest_update,
            workload,
        }
    }

    /// What the members exchange in each step.
    pub fn gradient_bytes(&self) -> u64 {
        4 * self.parameters
    }

    /// Latents in the largest image.
    pub fn latent_pixels(&self) -> u64 {
        self.unet[0].pixels
    }

    fn tokens(&self) -> u64 {
        (self.workload.architecture.texts[0].max_position_embeddings * self.workload.chunks).into()
    }

    /// Whether the text encoder stays in memory and runs in every pass.
    fn text_is_live(&self) -> bool {
        self.workload.trainable.changes_text() || self.workload.prompts > MAX_CACHED_PROMPTS
    }
}

fn weights(layers: &[Layer]) -> u64 {
    layers.iter().map(Layer::weights).sum()
}

fn largest(layers: &[Layer]) -> u64 {
    layers.iter().map(Layer::weights).max().unwrap_or(0)
}
