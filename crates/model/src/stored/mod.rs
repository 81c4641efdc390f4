//! Indexes the tensors of a safetensors, GGUF or PyTorch file without reading their values. The format is
//! detected from the file's first bytes, not from its extension.

mod element;
mod error;
pub(crate) mod gguf;
mod pickle;
mod safetensors_header;
mod scales;
#[cfg(test)]
mod tests;
mod torch_load;
mod torch_save;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

pub use element::{BlockFormat, Element};
pub use error::{TensorError, UnsupportedDtype, WeightFileError};
pub(crate) use safetensors_header::MAX_HEADER_BYTES;
pub use torch_save::{Value, write_archive};

/// A tensor's place in a file. Tensors are read one at a time, so loading never holds a second copy of a model.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub element: Result<Element, UnsupportedDtype>,
    pub shape: Vec<u32>,
    /// Strides in elements, as in PyTorch.
    pub strides: Vec<u64>,
    pub scale: Option<Box<Scale>>,
    file: Arc<Path>,
    /// Bytes from the start of the file to the block that holds the first element.
    offset: u64,
    /// The elements of that block that precede the tensor's.
    pub skipped: u64,
}

/// What a quantised tensor's stored values are multiplied by.
#[derive(Clone, Debug)]
pub struct Scale {
    /// One value, or one for each row.
    pub values: TensorInfo,
    /// Each group of this many columns is also multiplied by a regular Hadamard matrix (Huang et al., "ConvRot", 2025).
    pub rotation: Option<u32>,
}

/// Consecutive bytes of a file.
#[derive(Clone, Debug)]
pub struct Extent {
    pub file: Arc<Path>,
    pub offset: u64,
    pub length: u64,
}

impl Extent {
    /// Fills `bytes`, beginning `first` bytes into the extent.
    pub fn read(&self, first: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = File::open(&self.file)?;
        file.seek(SeekFrom::Start(self.offset + first))?;
        file.read_exact(bytes)
    }
}

fn contiguous_strides(shape: &[u32]) -> Vec<u64> {
    let after =
        |at: usize| shape[at + 1..].iter().fold(1u64, |product, &dim| product.saturating_mul(dim.into()));
    (0..shape.len()).map(after).collect()
}

impl TensorInfo {
    fn contiguous(
        element: Result<Element, UnsupportedDtype>,
        shape: Vec<u32>,
        file: Arc<Path>,
        offset: u64,
    ) -> Self {
        Self { element, strides: contiguous_strides(&shape), shape, scale: None, file, offset, skipped: 0 }
    }

    /// The number of stored elements from the tensor's first to its last, including gaps between them.
    pub fn span(&self) -> u64 {
        let last_offset = |(&dim, &stride): (&u32, &u64)| {
            u64::from(dim).checked_sub(1).map(|last| last.saturating_mul(stride))
        };
        let last_offsets: Option<Vec<_>> = self.shape.iter().zip(&self.strides).map(last_offset).collect();
        last_offsets.map_or(0, |last_offsets| last_offsets.into_iter().fold(1, u64::saturating_add))
    }

    /// The whole blocks that hold the tensor. It is empty if the dtype is unsupported.
    pub fn extent(&self) -> Extent {
        let bytes = |element: &Element| element.bytes_of(self.span().saturating_add(self.skipped));
        Extent {
            file: self.file.clone(),
            offset: self.offset,
            length: self.element.as_ref().map_or(0, bytes),
        }
    }

    /// Fills `bytes` with raw data, from the beginning of [`Self::extent`].
    pub fn read(&self, bytes: &mut [u8]) -> io::Result<()> {
        self.extent().read(0, bytes)
    }

    /// The number of values for each index of dimension 0.
    pub fn columns(&self) -> u64 {
        self.shape.iter().skip(1).fold(1, |product, &dim| product.saturating_mul(dim.into()))
    }

    /// Whether the rows follow each other in the file, and each is whole blocks. Such a tensor can be used as it is stored.
    pub fn has_packed_rows(&self) -> bool {
        let mut strides = self.shape.iter().zip(&self.strides).zip(contiguous_strides(&self.shape));
        strides.all(|((&dim, &stride), contiguous)| dim == 1 || stride == contiguous)
            && self.skipped == 0
            && self.element.as_ref().is_ok_and(|element| self.columns().is_multiple_of(element.block().0))
    }

    /// Reads a contiguous tensor of at most 65,536 elements as f32, unless it is quantised.
    pub(crate) fn values(&self) -> Option<Vec<f32>> {
        let element = self.element.clone().ok().filter(|_| self.span() <= 1 << 16)?;
        let mut bytes = vec![0; self.extent().length as usize];
        self.read(&mut bytes).ok()?;
        let halves = bytes.as_chunks().0.iter().copied();
        Some(match element {
            Element::F32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            Element::F16 => halves.map(|pair| half::f16::from_le_bytes(pair).into()).collect(),
            Element::Bf16 => halves.map(|pair| half::bf16::from_le_bytes(pair).into()).collect(),
            _ => return None,
        })
    }

    /// Reads a number such as a LoRA's alpha, which may also have been saved as an integer.
    pub(crate) fn scalar(&self) -> Option<f64> {
        let mut bytes = [0; 8];
        match self.element {
            Ok(_) => self.values()?.first().copied().map(f64::from),
            Err(UnsupportedDtype::I64) => {
                self.read(&mut bytes).ok().map(|()| i64::from_le_bytes(bytes) as f64)
            }
            Err(UnsupportedDtype::F64) => self.read(&mut bytes).ok().map(|()| f64::from_le_bytes(bytes)),
            Err(_) => None,
        }
    }

    pub(crate) fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// The query (0), key (1) or value (2) rows of a fused attention projection.
    pub(crate) fn third(self, which: u32) -> Self {
        let count = self.shape.first().map_or(0, |rows| rows / 3);
        self.rows(which * count, count)
    }

    /// `count` rows from `first` on, which must lie within the tensor.
    pub fn rows(self, first: u32, count: u32) -> Self {
        self.narrowed(0, first, count)
    }

    /// The last slice along a dimension, which is kept with size 1.
    pub(crate) fn last_along(self, dimension: usize) -> Self {
        let length = self.shape.get(dimension).copied().unwrap_or(0);
        self.narrowed(dimension, length.saturating_sub(1), length.min(1))
    }

    fn narrowed(mut self, dimension: usize, first: u32, count: u32) -> Self {
        if let (Some(length), Some(stride), Ok(element)) =
            (self.shape.get_mut(dimension), self.strides.get(dimension), &self.element)
        {
            let (skipped, (block_length, block_bytes)) =
                (self.skipped + u64::from(first) * stride, element.block());
            *length = count;
            self.offset += skipped / block_length * block_bytes;
            self.skipped = skipped % block_length;
        }
        if let Some(scale) = self.scale.as_mut().filter(|scale| dimension == 0 && scale.values.span() > 1) {
            scale.values = scale.values.clone().rows(first, count);
        }
        self
    }

    /// Views a vector as a matrix of `rows` rows, if it divides into them.
    pub(crate) fn unflattened(mut self, rows: u32) -> Self {
        if let (&[length], &[stride]) = (&self.shape[..], &self.strides[..])
            && length.is_multiple_of(rows)
        {
            (self.shape, self.strides) =
                (vec![rows, length / rows], vec![stride * u64::from(length / rows), stride]);
        }
        self
    }

    /// Views the tensor as `shape`, which may differ only in dimensions of size 1: a linear layer and a 1x1
    /// convolution hold the same numbers. `name` is for the error.
    pub(crate) fn shaped(&self, name: &str, shape: &[u32]) -> Result<Self, TensorError> {
        let squeezed = || self.shape.iter().zip(&self.strides).filter(|(dim, _)| **dim != 1);
        if !squeezed().map(|(dim, _)| dim).eq(shape.iter().filter(|&&dim| dim != 1)) {
            return Err(TensorError::Shape {
                name: name.into(),
                found: self.shape.clone(),
                expected: shape.to_vec(),
            });
        }
        if let Err(dtype) = self.element.clone() {
            return Err(TensorError::Dtype { name: name.into(), dtype });
        }
        let mut strides = squeezed().map(|(_, &stride)| stride);
        let strides =
            shape.iter().map(|&dim| if dim == 1 { 1 } else { strides.next().unwrap_or(1) }).collect();
        Ok(Self { shape: shape.to_vec(), strides, ..self.clone() })
    }
}

/// The tensors of one weight file by name, and its safetensors metadata.
#[derive(Debug, Default)]
pub struct Index {
    pub tensors: HashMap<String, TensorInfo>,
    pub metadata: HashMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self, WeightFileError> {
        let mut file = File::open(path)?;
        let mut start = [0; 9];
        file.read_exact(&mut start).and_then(|()| file.rewind()).map_err(|_| WeightFileError::Malformed)?;
        match start {
            // A safetensors file begins with the length of its JSON header, as a little-endian u64.
            [.., b'{' | b' '] if start[4..8] == [0; 4] => safetensors_header::index(file, path.into()),
            [b'P', b'K', ..] => torch_load::index(file, path.into()),
            [0x80, 2..=5, ..] => Err(WeightFileError::LegacyPickle),
            _ if start.starts_with(b"version ") => Err(WeightFileError::LfsPointer),
            _ if start.starts_with(b"GGUF") => {
                let size = file.metadata()?.len();
                gguf::index(BufReader::new(file), size, path.into())
            }
            [b'<', ..] => Err(WeightFileError::WebPage),
            _ => Err(WeightFileError::Malformed),
        }
    }

    /// Whether any tensor's name contains `part`.
    pub fn has_any(&self, part: &str) -> bool {
        self.tensors.keys().any(|name| name.contains(part))
    }
}
