//! The peak memory of a VAE, which runs in fp32 on one image.

use crate::families::sd::blocks::{Block, BlockKind};
use crate::layer::{largest_weight, total_weights};
use crate::workload::{ATTENTION_CHUNK, Setup, VAE_TILE, Workload};

/// The encoder's and the decoder's blocks, each with the number of pixels in its input.
#[derive(Debug)]
pub(crate) struct VaeCosts([Vec<(Block, u64)>; 2]);

impl VaeCosts {
    pub fn new(encoder: Vec<Block>, decoder: Vec<Block>, scale_factor: u32, workload: &Workload) -> Self {
        let tile = if workload.tiled_vae { VAE_TILE } else { u32::MAX };
        let sized = |blocks: Vec<Block>, (width, height): (u32, u32)| {
            let sides = [width, height].map(|side| (side / scale_factor).min(tile) * scale_factor);
            Vec::from_iter(blocks.into_iter().map(|block| {
                let pixels = block.pixels(sides.into());
                (block, pixels)
            }))
        };
        Self([
            sized(encoder, workload.size),
            sized(decoder, workload.generated_size.unwrap_or(workload.size)),
        ])
    }

    pub fn encoding(&self, setup: &Setup) -> u64 {
        peak(&self.0[0], setup)
    }

    pub fn decoding(&self, setup: &Setup) -> u64 {
        peak(&self.0[1], setup)
    }
}

/// The peak of a block without attention or a backward pass, from the bytes of its input and of its output.
pub(super) fn convolution_peak(kind: BlockKind, input: u64, output: u64) -> u64 {
    match kind {
        BlockKind::Downsample => 3 * input + output / 2,
        BlockKind::Upsample => 13 * input,
        BlockKind::Head => 3 * input,
        BlockKind::Resnet { .. } => input + 2 * input.max(output) + output,
        _ => 2 * (input + output),
    }
}

/// Attention is fused on a CPU, and chunked on a GPU.
fn peak(blocks: &[(Block, u64)], setup: &Setup) -> u64 {
    let block_peak = |(block, pixels): &(Block, u64)| {
        let [input, output] = [block.inputs, block.outputs].map(|channels| 4 * pixels * u64::from(channels));
        let activations = match block.kind {
            BlockKind::Attention if setup.is_host => 8 * input,
            BlockKind::Attention => 8 * input + 12 * (pixels * pixels).min(ATTENTION_CHUNK),
            // A CPU's convolution also reorders its input. A GPU's has a bounded workspace, which the slack covers.
            BlockKind::Upsample if !setup.is_host => 9 * input,
            BlockKind::Resnet { .. } if !setup.is_host => input + output + input.max(2 * output),
            kind => convolution_peak(kind, input, output),
        };
        // A convolution copies its weight into the memory format that its kernel prefers.
        activations + 4 * largest_weight(&block.layers())
    };
    let weights: u64 = blocks.iter().map(|(block, _)| total_weights(&block.layers())).sum();
    blocks.iter().map(block_peak).max().unwrap_or(0) + 4 * weights
}
