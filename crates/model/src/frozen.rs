//! The formats in which frozen weights are kept. The trainer and the memory estimate decide them alike.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::layer::is_in_block;
use crate::stored::{BlockFormat, Element};

/// What the base model's weights are rounded to, on every device alike.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FrozenWeights {
    Saved,
    Fp16,
    Bf16,
    Int8,
    Fp8,
    Nf4,
}

impl FrozenWeights {
    /// The format that the layer at `path` is converted to, if any. Its weight has so many `columns` in each row, and
    /// is saved with `saved_bits` for each value.
    ///
    /// fp8 and NF4 leave the layers before and after the blocks alone. Those are few, and all tokens pass through them.
    pub fn format(self, path: &str, columns: u64, saved_bits: f64) -> Option<Element> {
        let nf4 = Element::Blocks(BlockFormat::Nf4);
        let format = match self {
            Self::Saved => return None,
            Self::Fp8 | Self::Nf4 if !is_in_block(path) => return None,
            Self::Fp16 => Element::F16,
            Self::Bf16 => Element::Bf16,
            Self::Fp8 => Element::E4m3,
            Self::Nf4 if columns.is_multiple_of(nf4.block().0) => nf4,
            Self::Int8 | Self::Nf4 => Element::I8,
        };
        // Quantising a quantised weight again adds error, so it is done only to save memory.
        (saved_bits >= 16.0 || format.bits() < saved_bits).then_some(format)
    }
}

/// The mean bits for each weight in a model's files, with its share of the scales in a block format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WeightBits {
    /// The denoiser's blocks.
    pub blocks: f64,
    /// The denoiser's layers before and after its blocks.
    pub outer_layers: f64,
    pub text_encoder: f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_is_quantised_only_where_that_makes_it_smaller() {
        let (block, nf4) = ("double_blocks.3.img_attn.qkv", Element::Blocks(BlockFormat::Nf4));
        let cases = [
            (FrozenWeights::Fp8, block, 3072, 16.0, Some(Element::E4m3)),
            (FrozenWeights::Fp8, block, 3072, 8.0, None),
            (FrozenWeights::Fp8, "final_layer.linear", 3072, 16.0, None),
            (FrozenWeights::Int8, "final_layer.linear", 3072, 16.0, Some(Element::I8)),
            (FrozenWeights::Nf4, block, 3072, 8.0, Some(nf4)),
            (FrozenWeights::Nf4, block, 3072, 4.5, None),
            (FrozenWeights::Nf4, block, 96, 16.0, Some(Element::I8)),
            (FrozenWeights::Bf16, block, 3072, 16.0, Some(Element::Bf16)),
            (FrozenWeights::Bf16, block, 3072, 8.5, None),
        ];
        for (rounding, path, columns, saved_bits, expected) in cases {
            assert_eq!(
                rounding.format(path, columns, saved_bits),
                expected,
                "{rounding:?} {path} {saved_bits}"
            );
        }
    }
}
