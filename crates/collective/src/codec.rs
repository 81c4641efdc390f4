//! Block-wise 8-bit quantisation of gradients. A block is an fp32 scale followed by a signed byte for each
//! value.
//!
//! A byte encodes the square root of its value, because Adam makes small gradients count as much as large
//! ones and linear quantisation would round them to zero. Each rounding error is added to the next step's
//! value, which is the error feedback of Seide et al., 2014, "1-bit stochastic gradient descent".

const BLOCK: usize = 256;
const SCALE_BYTES: usize = 4;
pub const COMPRESSED_BYTES_EACH: f64 = (BLOCK + SCALE_BYTES) as f64 / BLOCK as f64;

pub(crate) fn encoded_len(values: usize) -> usize {
    values + SCALE_BYTES * values.div_ceil(BLOCK)
}

fn dequantize(level: i8, scale: f32) -> f32 {
    f32::from(level) * f32::from(level).abs() * scale
}

/// Encodes `values + residual`, and leaves the new rounding error in `residual`.
pub(crate) fn encode(values: &[f32], residual: &mut [f32], bytes: &mut Vec<u8>) {
    bytes.clear();
    for (values, residual) in values.chunks(BLOCK).zip(residual.chunks_mut(BLOCK)) {
        residual.iter_mut().zip(values).for_each(|(residual, value)| *residual += value);
        // Comparing bits makes a NaN the largest value, so that it reaches the total as it would
        // uncompressed.
        let largest =
            f32::from_bits(residual.iter().map(|residual| residual.abs().to_bits()).max().unwrap_or(0));
        let scale = if largest < 1e-30 { 0.0 } else { largest / (127.0 * 127.0) };
        let inverse = if scale > 0.0 { scale.recip() } else { 0.0 };
        bytes.extend(scale.to_le_bytes());
        bytes.extend(residual.iter_mut().map(|residual| {
            let level = ((residual.abs() * inverse).sqrt() + 0.5).copysign(*residual) as i8;
            *residual -= dequantize(level, scale);
            level as u8
        }));
    }
}

/// Calls `put` with each element of `values` and the decoded value for it.
pub(crate) fn decode(bytes: &[u8], values: &mut [f32], put: impl Fn(&mut f32, f32)) {
    for (block, values) in bytes.chunks(SCALE_BYTES + BLOCK).zip(values.chunks_mut(BLOCK)) {
        let Some((scale, levels)) = block.split_first_chunk() else { return };
        let scale = f32::from_le_bytes(*scale);
        values.iter_mut().zip(levels).for_each(|(value, &level)| put(value, dequantize(level as i8, scale)));
    }
}
