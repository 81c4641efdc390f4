//! Decodes ggml's block formats, whose layouts are the structs of its `ggml-common.h`.

use coord_model::BlockFormat;
use tch::{Kind, Tensor};

/// The fields of `[blocks, bytes]`, which are taken in their order.
struct Fields<'a> {
    blocks: &'a Tensor,
    position: i64,
}

impl Fields<'_> {
    fn bytes(&mut self, count: i64) -> Tensor {
        self.position += count;
        self.blocks.narrow(1, self.position - count, count)
    }

    fn half(&mut self) -> Tensor {
        self.bytes(2).view_dtype(Kind::Half).to_kind(Kind::Float)
    }

    /// Unpacks `count` bytes into integers of `bits` each. In each run of `run` bytes, the lowest bits of all come first.
    fn integers(&mut self, count: i64, run: i64, bits: i64) -> Tensor {
        let shifts = Tensor::arange_start_step(0, 8, bits, (Kind::Uint8, self.blocks.device())).unsqueeze(1);
        let mut shifted = self.bytes(count).unflatten(1, [-1, 1, run]).bitwise_right_shift(&shifts);
        shifted.bitwise_and_((1 << bits) - 1).flatten(1, -1)
    }

    /// The scale and the offset of each of a K block's eight parts. Each is six bits, times one of two fp16 factors.
    fn scales_and_offsets(&mut self) -> [Tensor; 2] {
        let factors = self.bytes(4).view_dtype(Kind::Half).to_kind(Kind::Float).unsqueeze(2);
        // The first four of each kind are whole in the low bits of these bytes, and the high bits complete the others.
        let whole = self.bytes(8).unflatten(1, [2, 4]);
        let low_bits = self.integers(4, 4, 4).unflatten(1, [2, 4]);
        let others = with_high_bits(low_bits, whole.bitwise_right_shift_tensor_scalar(6));
        let both = Tensor::cat(&[whole.bitwise_and(63), others], 2) * factors;
        [0, 1].map(|which| both.select(1, which).unsqueeze(2))
    }
}

fn with_high_bits(mut nibbles: Tensor, mut high: Tensor) -> Tensor {
    nibbles.bitwise_or_tensor_(&high.bitwise_left_shift_tensor_scalar_(4))
}

/// Returns the values in fp32, in order.
pub(super) fn decode(format: BlockFormat, blocks: &Tensor) -> Tensor {
    let (mut fields, count) = (Fields { blocks, position: 0 }, blocks.size()[0]);
    let centred = |codes: Tensor, middle: i64| codes.view_dtype(Kind::Int8).g_sub_scalar_(middle);
    // A CPU would make one more fp32 copy to multiply integers by floats.
    let times = |codes: Tensor, scales: &Tensor| codes.to_kind(Kind::Float).g_mul_(scales);
    match format {
        BlockFormat::Q8_0 => {
            let scale = fields.half();
            times(fields.bytes(32).view_dtype(Kind::Int8), &scale)
        }
        BlockFormat::Q4_0 | BlockFormat::Q4_1 | BlockFormat::Q5_0 | BlockFormat::Q5_1 => {
            let scale = fields.half();
            let offset = matches!(format, BlockFormat::Q4_1 | BlockFormat::Q5_1).then(|| fields.half());
            let high =
                matches!(format, BlockFormat::Q5_0 | BlockFormat::Q5_1).then(|| fields.integers(4, 1, 1));
            let middle = if high.is_some() { 16 } else { 8 };
            let codes = high.into_iter().fold(fields.integers(16, 16, 4), with_high_bits);
            match offset {
                Some(offset) => times(codes, &scale).g_add_(&offset),
                None => times(centred(codes, middle), &scale),
            }
        }
        BlockFormat::Q4K | BlockFormat::Q5K => {
            let [scales, offsets] = fields.scales_and_offsets();
            let high = (format == BlockFormat::Q5K).then(|| fields.integers(32, 32, 1));
            let codes = high.into_iter().fold(fields.integers(128, 32, 4), with_high_bits);
            times(codes.view([count, 8, 32]), &scales).g_sub_(&offsets)
        }
        BlockFormat::Q6K => {
            let codes = with_high_bits(fields.integers(128, 64, 4), fields.integers(64, 32, 2));
            let scales = fields.bytes(16).view_dtype(Kind::Int8) * fields.half();
            times(centred(codes, 32).view([count, 16, 16]), &scales.unsqueeze(2))
        }
        BlockFormat::Nf4 => unreachable!("NF4 is not one of ggml's formats"),
    }
}
