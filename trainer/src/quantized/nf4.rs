//! 4-bit NormalFloat (Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023).

use anyhow::Result;
use rayon::prelude::*;
use tch::{Device, Kind, Tensor};

use crate::torch::{host_floats, upload, with_host_bytes};

const BLOCK_VALUES: usize = 64;
const SCALE_BYTES: usize = 4;
const BLOCK_BYTES: usize = SCALE_BYTES + BLOCK_VALUES / 2;

/// Quantiles of the normal distribution, scaled to [-1, 1]: the paper's appendix E.
const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The bytes of a matrix on the host whose rows are whole blocks.
pub(super) fn encode(matrix: &Tensor) -> Result<Tensor> {
    let mut values = matrix.to_kind(Kind::Float).contiguous();
    let blocks = host_floats(&mut values)?.as_chunks::<BLOCK_VALUES>().0;
    let mut encoded = Tensor::empty((blocks.len() * BLOCK_BYTES) as i64, (Kind::Uint8, Device::Cpu));
    with_host_bytes(&mut encoded, |bytes| {
        let pairs = blocks.par_iter().zip(bytes.as_chunks_mut().0).with_min_len(1024);
        pairs.for_each(|(values, bytes)| encode_block(values, bytes));
    })?;
    Ok(encoded)
}

fn encode_block(values: &[f32; BLOCK_VALUES], bytes: &mut [u8; BLOCK_BYTES]) {
    // The bits of magnitudes order as the magnitudes do, and a NaN is above them all, so it reaches the scale.
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
    let inverse = largest.max(f32::MIN_POSITIVE).recip();
    let (scaled, mut codes) = (values.map(|value| value * inverse), [0u32; BLOCK_VALUES]);
    for levels in LEVELS.windows(2) {
        let boundary = (levels[0] + levels[1]) / 2.0;
        codes.iter_mut().zip(scaled).for_each(|(code, value)| *code += u32::from(value > boundary));
    }
    let (scale, packed) = bytes.split_at_mut(SCALE_BYTES);
    scale.copy_from_slice(&largest.to_le_bytes());
    packed
        .iter_mut()
        .zip(codes.as_chunks().0)
        .for_each(|(byte, [first, second])| *byte = (first << 4 | second) as u8);
}

/// The two fp32 levels of each byte, as one 64-bit element, so that one lookup gives both.
pub(super) fn table(device: Device) -> Tensor {
    let pairs = Vec::from_iter((0..256).flat_map(|byte| [LEVELS[byte >> 4], LEVELS[byte & 15]]));
    upload(&Tensor::from_slice(&pairs).view_dtype(Kind::Int64), device)
}

/// Returns the values of `[blocks, bytes]` in fp32.
pub(super) fn decode(blocks: &Tensor, table: &Tensor) -> Tensor {
    let parts = blocks.split_with_sizes([SCALE_BYTES as i64, BLOCK_VALUES as i64 / 2], 1);
    let levels = table.index_select(0, &parts[1].to_kind(Kind::Int).view(-1)).view_dtype(Kind::Float);
    levels.view([-1, BLOCK_VALUES as i64]).g_mul_(&parts[0].view_dtype(Kind::Float))
}
