//! The memory and arithmetic that a job needs, reckoned from its model's shapes.

mod activations;
mod arithmetic;
mod memory;

pub use arithmetic::Arithmetic;

use crate::blocks::{Block, Layer};
use crate::{AdaptedLayer, AdapterSet, Architecture, Network, adapted_layers};

/// A frozen text encoder is unloaded if the job has no more prompts than this.
pub const MAX_CACHED_PROMPTS: usize = 256;
/// The side of a VAE tile, in latents.
pub const VAE_TILE: u32 = 32;
/// Values that the optimizer updates at once.
pub const OPTIMIZER_PIECE: u64 = 1 << 22;
/// Scores that chunked attention holds at once.
pub const ATTENTION_CHUNK: u64 = 4 << 20;

/// What decides a job's needs on any device.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub architecture: Architecture,
    pub adapters: AdapterSet,
    /// Bytes in a frozen weight of the UNet and of the text encoder, after any rounding.
    pub weight_bytes: [u64; 2],
    /// Bytes of optimizer state for each parameter.
    pub optimizer_bytes: u64,
    /// The width and height of the largest picture.
    pub size: (u32, u32),
    pub prompts: usize,
    pub draws_samples: bool,
    pub tiled_vae: bool,
}

/// How one device runs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Setup {
    /// Bytes in an activation.
    pub compute_bytes: u64,
    /// Whether the device's own attention does without the score matrix.
    pub fused_attention: bool,
    /// The same in fp32, where the VAE runs.
    pub fused_vae_attention: bool,
    /// Whether the device's memory is the host's, which also holds the reduced total and files on their way.
    pub is_host: bool,
    /// Whether it has others to reduce with. A lone worker needs no buffer for the total.
    pub is_shared: bool,
    pub micro_batch: u32,
    pub recompute: bool,
    pub narrow_weights: bool,
    pub chunked_attention: bool,
    pub host_optimizer: bool,
    pub unload_to_decode: bool,
}

/// A workload with its layers listed once, ready to be asked about many setups.
#[derive(Clone, Debug)]
pub struct Needs {
    pub workload: Workload,
    unet: Vec<Sized>,
    encoder: Vec<Sized>,
    decoder: Vec<Sized>,
    text_layers: Vec<Layer>,
    parameters: u64,
}

/// A block, with the pixels of its input for one picture.
#[derive(Clone, Debug)]
struct Sized {
    block: Block,
    layers: Vec<Layer>,
    pixels: u64,
}

impl Needs {
    pub fn new(workload: Workload) -> Self {
        let Architecture { unet, vae, .. } = &workload.architecture;
        let latent = (workload.size.0 / vae.shrink(), workload.size.1 / vae.shrink());
        let tile = if workload.tiled_vae { VAE_TILE } else { u32::MAX };
        let seen_by_vae = (latent.0.min(tile) * vae.shrink(), latent.1.min(tile) * vae.shrink());
        let sized = |blocks: Vec<Block>, (width, height): (u32, u32)| {
            let size = |block: Block| {
                let [width, height] = [width, height].map(|side| u64::from(side.div_ceil(1 << block.level)));
                Sized { pixels: width * height, layers: block.layers(), block }
            };
            blocks.into_iter().map(size).collect()
        };
        Self {
            unet: sized(unet.blocks(), latent),
            encoder: sized(vae.encoder(), seen_by_vae),
            decoder: sized(vae.decoder(), seen_by_vae),
            text_layers: workload.architecture.layers(Network::TextEncoder),
            parameters: adapted_layers(&workload.architecture, workload.adapters)
                .iter()
                .map(AdaptedLayer::parameters)
                .sum(),
            workload,
        }
    }

    /// What the members exchange in each step.
    pub fn gradient_bytes(&self) -> u64 {
        4 * self.parameters
    }

    /// Latents in the largest picture.
    pub fn latent_pixels(&self) -> u64 {
        self.unet[0].pixels
    }

    fn tokens(&self) -> u64 {
        self.workload.architecture.text.max_position_embeddings.into()
    }

    /// Whether the text encoder stays in memory and runs in every pass.
    fn text_is_live(&self) -> bool {
        self.workload.adapters.text_encoder || self.workload.prompts > MAX_CACHED_PROMPTS
    }
}

fn weights(layers: &[Layer]) -> u64 {
    layers.iter().map(Layer::weights).sum()
}

fn largest(layers: &[Layer]) -> u64 {
    layers.iter().map(Layer::weights).max().unwrap_or(0)
}
