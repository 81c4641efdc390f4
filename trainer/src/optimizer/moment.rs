//! Adam's moments, in fp32 or block-wise quantized to 8 bits.

use tch::{Device, Kind, Tensor};

/// The number of 8-bit values that share one scale.
const BLOCK: i64 = 256;

/// A running average of the gradient or of its square.
pub(super) enum Moment {
    Full(Tensor),
    /// Each value is `absmax * (code / 127 or 255) ^ power`, so that small values keep their precision.
    Quantized {
        codes: Tensor,
        absmax: Tensor,
        signed: bool,
    },
}

impl Moment {
    pub fn pair(is_8bit: bool, length: i64, device: Device) -> [Self; 2] {
        let blocks = (length + BLOCK - 1) / BLOCK;
        [(Kind::Int8, true), (Kind::Uint8, false)].map(|(kind, signed)| match is_8bit {
            false => Self::Full(Tensor::zeros([length], (Kind::Float, device))),
            true => Self::Quantized {
                codes: Tensor::zeros([blocks, BLOCK], (kind, device)),
                absmax: Tensor::zeros([blocks, 1], (Kind::Float, device)),
                signed,
            },
        })
    }

    pub fn device(&self) -> Device {
        let (Self::Full(tensor) | Self::Quantized { codes: tensor, .. }) = self;
        tensor.device()
    }

    /// Moves the average towards `value`. Returns it in stored form, and before quantization.
    pub fn lerp(&self, value: &Tensor, weight: f64) -> (Self, Tensor) {
        let (codes, absmax, signed) = match self {
            Self::Full(average) => {
                let average = average.lerp(value, weight);
                return (Self::Full(average.shallow_clone()), average);
            }
            Self::Quantized { codes, absmax, signed } => (codes, absmax, *signed),
        };
        // The second moment spans twice the orders of magnitude, so it gets twice the exponent.
        let (levels, power) = if signed { (127.0, 3) } else { (255.0, 6) };
        let mut blocks = codes / levels;
        let _ = blocks.pow_(power).g_mul_(absmax);
        let average = blocks.view([-1]).narrow(0, 0, value.size()[0]).lerp_(value, weight);

        let mut ratios = blocks.abs();
        let absmax = ratios.amax(1, true);
        ratios /= absmax.clamp_min(f64::from(f32::MIN_POSITIVE));
        let _ = ratios.pow_(1.0 / power as f64).g_mul_scalar_(levels).round_();
        // A second moment that rounded to zero would let the next step grow without bound.
        let codes =
            if signed { ratios.copysign_(&blocks) } else { ratios.clamp_min_(1) }.to_kind(codes.kind());
        (Self::Quantized { codes, absmax, signed }, average)
    }

    pub fn tensors(&mut self) -> impl Iterator<Item = (&'static str, &mut Tensor)> {
        match self {
            Self::Full(average) => vec![("values", average)],
            Self::Quantized { codes, absmax, .. } => vec![("codes", codes), ("peaks", absmax)],
        }
        .into_iter()
    }
}
