//! The formats of a weight's values.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F32,
    F16,
    Bf16,
    /// fp8 with four exponent bits and no infinity (Micikevicius et al., "FP8 Formats for Deep Learning", 2022).
    E4m3,
    E5m2,
    /// It always has a scale.
    I8,
    Blocks(BlockFormat),
}

/// A format in which each run of values is stored together with its own scales. All but the last are ggml's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockFormat {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
    /// 4-bit NormalFloat (Dettmers et al., "QLoRA", 2023): an fp32 scale, and then 64 codes, high nibble first.
    Nf4,
}

impl Element {
    /// The values in the smallest unit that can be read alone, and its bytes.
    pub fn block(self) -> (u64, u64) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::E4m3 | Self::E5m2 | Self::I8 => (1, 1),
            Self::Blocks(BlockFormat::Q4_0) => (32, 18),
            Self::Blocks(BlockFormat::Q4_1) => (32, 20),
            Self::Blocks(BlockFormat::Q5_0) => (32, 22),
            Self::Blocks(BlockFormat::Q5_1) => (32, 24),
            Self::Blocks(BlockFormat::Q8_0) => (32, 34),
            Self::Blocks(BlockFormat::Q4K) => (256, 144),
            Self::Blocks(BlockFormat::Q5K) => (256, 176),
            Self::Blocks(BlockFormat::Q6K) => (256, 210),
            Self::Blocks(BlockFormat::Nf4) => (64, 36),
        }
    }

    /// The bytes of the whole blocks that hold so many values.
    pub fn bytes_of(self, values: u64) -> u64 {
        let (length, bytes) = self.block();
        values.div_ceil(length).saturating_mul(bytes)
    }

    pub fn bits(self) -> f64 {
        let (length, bytes) = self.block();
        (8 * bytes) as f64 / length as f64
    }

    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }
}
