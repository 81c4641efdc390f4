//! The formats in which a layer's weight is kept in memory.

use anyhow::Result;
use coord_job::settings::FrozenWeights;
use coord_model::TensorInfo;
use tch::{Kind, Tensor};

use super::Placement;
use crate::weight_files::{concatenate, read_stored, read_to_device, saved_kind};

/// A base model's weight, with its outputs along dimension 0. Every result is in the compute dtype.
pub trait BaseWeight {
    fn size(&self) -> Vec<i64>;

    fn dequantize(&self) -> Tensor;

    /// Dequantizes only these rows, for an embedding lookup.
    fn rows(&self, indices: &Tensor) -> Tensor;

    /// The weight of a linear layer or of a 1x1 convolution, as a matrix.
    fn matrix(&self) -> Tensor {
        let weight = self.dequantize();
        if weight.dim() == 2 { weight } else { weight.flatten(1, -1) }
    }

    fn linear(&self, rows: &Tensor, bias: Option<&Tensor>) -> Tensor {
        rows.linear(&self.matrix(), bias)
    }
}

/// Loads frozen weights, concatenated along the output dimension. Rounding is done on the host, so that every vendor's
/// device gets the same values.
pub fn load_frozen(saved: &[&TensorInfo], placement: Placement) -> Result<Box<dyn BaseWeight>> {
    let Placement { device, compute, .. } = placement;
    let stays_narrow =
        |kind: Kind| placement.narrow_weights && kind.elt_size_in_bytes() < compute.elt_size_in_bytes();
    let kept_kind = |kind| if stays_narrow(kind) { kind } else { compute };
    let rounded =
        |saved, kind| Ok(read_stored(saved)?.to_kind(kind).to_device(device).to_kind(kept_kind(kind)));
    let dense = |&saved| match placement.rounding {
        FrozenWeights::Saved => read_to_device(saved, kept_kind(saved_kind(saved)?), device),
        FrozenWeights::Fp16 => rounded(saved, Kind::Half),
        FrozenWeights::Bf16 => rounded(saved, Kind::BFloat16),
        FrozenWeights::Int8 => Ok(Int8::quantize(saved, placement)?.dequantize()),
    };
    if placement.rounding == FrozenWeights::Int8 && placement.narrow_weights {
        let parts =
            saved.iter().map(|saved| Int8::quantize(saved, placement).map(|part| (part.codes, part.scales)));
        let (codes, scales) = parts.collect::<Result<_>>()?;
        return Ok(Box::new(Int8 { codes: concatenate(codes), scales: concatenate(scales), compute }));
    }
    Ok(Box::new(Dense::new(concatenate(saved.iter().map(dense).collect::<Result<_>>()?), compute)))
}

/// A floating-point weight, cast to the compute dtype at each use. Trainable parameters use this format.
pub struct Dense {
    pub stored: Tensor,
    compute: Kind,
}

impl Dense {
    pub fn new(stored: Tensor, compute: Kind) -> Self {
        Self { stored, compute }
    }

    fn convert(&self, values: Tensor) -> Tensor {
        if values.kind() == self.compute { values } else { values.to_kind(self.compute) }
    }
}

impl BaseWeight for Dense {
    fn size(&self) -> Vec<i64> {
        self.stored.size()
    }

    fn dequantize(&self) -> Tensor {
        self.convert(self.stored.shallow_clone())
    }

    fn rows(&self, indices: &Tensor) -> Tensor {
        self.convert(self.stored.index_select(0, indices))
    }
}

/// Symmetric int8 quantization, with one scale per output channel.
struct Int8 {
    codes: Tensor,
    scales: Tensor,
    compute: Kind,
}

impl Int8 {
    fn quantize(saved: &TensorInfo, Placement { device, compute, .. }: Placement) -> Result<Self> {
        let mut values = read_stored(saved)?.to_kind(Kind::Float);
        let reduced_dims: Vec<_> = (1..values.dim() as i64).collect();
        let scales = values.abs().amax(&reduced_dims[..], true).clamp_min(1e-30) / 127.0;
        values /= &scales;
        let codes = values.round_().to_kind(Kind::Int8).to_device(device);
        Ok(Self { codes, scales: scales.to_device(device), compute })
    }

    fn scale(&self, codes: &Tensor, scales: &Tensor) -> Tensor {
        if codes.device().is_cuda() {
            // A GPU kernel casts as it reads and writes, so it needs one pass and no fp32 copy.
            codes.mul_out(&Tensor::empty(codes.size(), (self.compute, codes.device())), scales)
        } else {
            codes.to_kind(Kind::Float).g_mul_(scales).to_kind(self.compute)
        }
    }
}

impl BaseWeight for Int8 {
    fn size(&self) -> Vec<i64> {
        self.codes.size()
    }

    fn dequantize(&self) -> Tensor {
        self.scale(&self.codes, &self.scales)
    }

    fn rows(&self, indices: &Tensor) -> Tensor {
        self.scale(&self.codes.index_select(0, indices), &self.scales.index_select(0, indices))
    }
}
