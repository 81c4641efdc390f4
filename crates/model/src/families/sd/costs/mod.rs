//! The activation memory and the arithmetic of Stable Diffusion's components.

mod activations;
mod arithmetic;
mod passes;
mod vae;

pub(crate) use vae::VaeCosts;

use super::blocks::{Block, BlockKind};
use super::config::{Architecture, TextConfig};
use crate::layer::{Layer, total_weights};
use crate::spec::Costs;
use crate::workload::{Arithmetic, Setup, Workload};

#[derive(Debug)]
pub(super) struct UnetCosts {
    workload: Workload,
    /// The UNet at the size of the largest training image, and at that of the largest generated image.
    unet: Vec<SizedBlock>,
    sampling_unet: Vec<SizedBlock>,
    vae: VaeCosts,
    texts: Vec<TextConfig>,
    text_layers: Vec<Layer>,
    /// The number of tokens in one prompt.
    tokens: u64,
    context_width: u64,
}

/// A block, with the number of pixels in its input for one image.
#[derive(Debug)]
struct SizedBlock {
    block: Block,
    layers: Vec<Layer>,
    pixels: u64,
}

impl SizedBlock {
    fn depth(&self) -> u64 {
        if let BlockKind::Transformer { depth, .. } = self.block.kind { depth.into() } else { 1 }
    }

    /// The weights of one of a transformer's blocks, or all of any other block's.
    fn segment_weights(&self) -> u64 {
        total_weights(&self.layers) / self.depth()
    }
}

impl UnetCosts {
    pub fn new(Architecture { unet, vae, texts, .. }: &Architecture, workload: &Workload) -> Self {
        let generated = workload.generated_size.unwrap_or(workload.size);
        let latent = |(width, height): (u32, u32)| (width / vae.scale_factor(), height / vae.scale_factor());
        let sized = |blocks: Vec<Block>, size| {
            let size =
                |block: Block| SizedBlock { pixels: block.pixels(size), layers: block.layers(), block };
            blocks.into_iter().map(size).collect()
        };
        Self {
            workload: workload.clone(),
            unet: sized(unet.blocks(), latent(workload.size)),
            sampling_unet: sized(unet.blocks(), latent(generated)),
            vae: VaeCosts::new(vae.encoder(), vae.decoder(), vae.scale_factor(), workload),
            texts: texts.clone(),
            text_layers: texts.iter().flat_map(TextConfig::layers).collect(),
            tokens: (texts[0].max_position_embeddings * workload.chunks).into(),
            context_width: unet.cross_attention_dim.into(),
        }
    }
}

impl Costs for UnetCosts {
    fn vae_encoding(&self, setup: &Setup) -> u64 {
        self.vae.encoding(setup)
    }

    fn vae_decoding(&self, setup: &Setup) -> u64 {
        self.vae.decoding(setup)
    }

    fn largest_block(&self) -> u64 {
        self.unet.iter().map(SizedBlock::segment_weights).max().unwrap_or(0)
    }

    fn checkpoints(&self, setup: &Setup) -> [u64; 2] {
        self.checkpointed_outputs(setup)
    }

    fn training_pass(&self, setup: &Setup) -> u64 {
        self.forward_and_backward(setup)
    }

    fn sampling_pass(&self, setup: &Setup) -> u64 {
        self.guided_step(setup)
    }

    fn text_embedding_values(&self) -> u64 {
        self.tokens * self.context_width
    }

    fn arithmetic(&self, setup: &Setup) -> Arithmetic {
        self.count_arithmetic(setup)
    }
}
