//! Weights in the form in which they are stored, and their conversion to and from floating point. Decoding uses only
//! ordinary tensor operations, so it runs on every vendor's GPU and needs no fp8 arithmetic.

mod ggml;
mod nf4;

use anyhow::{Result, bail};
use coord_model::resources::DECODE_CHUNK;
use coord_model::{BlockFormat, Element};
use tch::{Device, Kind, Tensor};

use crate::torch::upload;

/// A chunk this small stays in a CPU's cache between the operations that decode it.
const HOST_DECODE_CHUNK: u64 = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub element: Element,
    pub has_scales: bool,
    /// As in [`coord_model::stored::Scale`].
    pub rotation: Option<u32>,
}

impl Format {
    /// The format that [`Packed::encode`] gives.
    pub fn encoded(element: Element) -> Self {
        Self { element, has_scales: matches!(element, Element::E4m3 | Element::I8), rotation: None }
    }
}

/// Some rows of a weight.
pub struct Packed {
    pub format: Format,
    /// `[rows, bytes in a row]`.
    pub bytes: Tensor,
    /// `[rows, 1]` in fp32, if the format has scales.
    pub scales: Option<Tensor>,
}

/// `None` for a block format, which libtorch has no dtype for.
pub fn kind_of(element: Element) -> Option<Kind> {
    Some(match element {
        Element::F32 => Kind::Float,
        Element::F16 => Kind::Half,
        Element::Bf16 => Kind::BFloat16,
        Element::E4m3 => Kind::Float8e4m3fn,
        Element::E5m2 => Kind::Float8e5m2,
        Element::I8 => Kind::Int8,
        Element::Blocks(_) => return None,
    })
}

impl Packed {
    /// Rounds a matrix on the host, so that every vendor's device gets the same values. int8 and fp8 are symmetric,
    /// with a scale for each row.
    pub fn encode(matrix: &Tensor, element: Element) -> Result<Self> {
        let scaled = |largest_code: f64| {
            let values = matrix.to_kind(Kind::Float);
            let scales = values.abs().amax(1, true).clamp_min(1e-30) / largest_code;
            (values / &scales, Some(scales))
        };
        let (values, scales) = match element {
            Element::F32 | Element::F16 | Element::Bf16 => (matrix.shallow_clone(), None),
            Element::E4m3 => scaled(448.0),
            Element::I8 => {
                let (mut codes, scales) = scaled(127.0);
                (codes.round_(), scales)
            }
            Element::Blocks(BlockFormat::Nf4) => (nf4::encode(matrix)?, None),
            other => bail!("weights cannot be converted to {other:?}"),
        };
        let values = values.to_kind(kind_of(element).unwrap_or(Kind::Uint8));
        let bytes = values.reshape(-1).view_dtype(Kind::Uint8).view([matrix.size()[0], -1]);
        Ok(Self { format: Format::encoded(element), bytes, scales })
    }

    pub fn to_device(&self, device: Device) -> Self {
        let scales = self.scales.as_ref().map(|scales| upload(scales, device));
        Self { format: self.format, bytes: upload(&self.bytes, device), scales }
    }

    pub fn select_rows(&self, indices: &Tensor) -> Self {
        let scales = self.scales.as_ref().map(|scales| scales.index_select(0, indices));
        Self { format: self.format, bytes: self.bytes.index_select(0, indices), scales }
    }

    fn columns(&self) -> i64 {
        let (length, bytes) = self.format.element.block();
        self.bytes.size()[1] / bytes as i64 * length as i64
    }

    /// The matrix of values. If they are stored in that dtype, it is a view of the bytes.
    pub fn decode(&self, kind: Kind) -> Tensor {
        if kind_of(self.format.element) == Some(kind) && !self.format.has_scales {
            return self.bytes.view_dtype(kind);
        }
        let matrix = Tensor::empty([self.bytes.size()[0], self.columns()], (kind, self.bytes.device()));
        self.decode_into(&matrix);
        matrix
    }

    /// Needs at most eight bytes of temporary memory for each value of one chunk.
    pub fn decode_into(&self, matrix: &Tensor) {
        let (Format { element, rotation, .. }, device) = (self.format, matrix.device());
        let chunk = if device.is_cuda() { DECODE_CHUNK } else { HOST_DECODE_CHUNK };
        let step = (chunk as i64 / self.columns().max(1)).max(1);
        let chunks = || self.bytes.split(step, 0).into_iter().zip(matrix.split(step, 0));
        let codes = |bytes: &Tensor| bytes.view_dtype(kind_of(element).unwrap_or(Kind::Uint8));
        match (element, rotation, &self.scales) {
            (Element::Blocks(format), ..) => {
                let table = (format == BlockFormat::Nf4).then(|| nf4::table(device));
                for (bytes, mut rows) in chunks() {
                    let blocks = bytes.view([-1, element.block().1 as i64]);
                    let values = match &table {
                        Some(table) => nf4::decode(&blocks, table),
                        None => ggml::decode(format, &blocks),
                    };
                    rows.copy_(&values.view_as(&rows));
                }
            }
            // The codes and the matrix are exact in 16 bits, so the product can use a card's fast arithmetic.
            (_, Some(size), _) => {
                let (rotation, size) =
                    (upload(&hadamard(size).to_kind(matrix.kind()), device), i64::from(size));
                for (bytes, rows) in chunks() {
                    let groups = codes(&bytes).to_kind(matrix.kind()).view([-1, size]);
                    let _ = groups.mm_out(&rows.view([-1, size]), &rotation);
                }
            }
            // A GPU kernel casts as it reads and writes, so it needs one pass. libtorch promotes no fp8 operand.
            (Element::I8, None, Some(scales)) if device.is_cuda() => {
                return drop(codes(&self.bytes).mul_out(matrix, scales));
            }
            _ => matrix.shallow_clone().copy_(&codes(&self.bytes)),
        }
        if let Some(scales) = &self.scales {
            // A CPU makes an fp32 copy of what it multiplies in 16 bits, and a GPU does not.
            let step = if device.is_cuda() { matrix.size()[0].max(1) } else { step };
            matrix
                .split(step, 0)
                .into_iter()
                .zip(scales.split(step, 0))
                .for_each(|(mut rows, scales)| rows *= scales);
        }
    }
}

/// The orthogonal regular Hadamard matrix of a size that is a power of four. It is its own inverse.
fn hadamard(size: u32) -> Tensor {
    let smallest: Tensor = 0.5 - Tensor::eye(4, tch::kind::FLOAT_CPU).flip(0);
    (1..size.ilog(4)).fold(smallest.shallow_clone(), |matrix, _| matrix.kron(&smallest))
}
