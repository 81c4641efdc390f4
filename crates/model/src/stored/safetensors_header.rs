//! Indexes a safetensors file from its header. `SafeTensors::read_metadata` would need the whole file in memory.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::WeightFileError::{self, Malformed};
use super::{Element, Index, TensorInfo, UnsupportedDtype, scales};

pub(crate) const MAX_HEADER_BYTES: u64 = 64 << 20;

pub(super) fn index(mut file: File, path: Arc<Path>) -> Result<Index, WeightFileError> {
    let (size, mut length) = (file.metadata()?.len(), [0; 8]);
    file.read_exact(&mut length).map_err(|_| Malformed)?;
    let length =
        Some(u64::from_le_bytes(length)).filter(|&length| length <= MAX_HEADER_BYTES).ok_or(Malformed)?;
    let header: Metadata =
        serde_json::from_reader(BufReader::new(file.take(length))).map_err(|_| Malformed)?;
    if size.checked_sub(8 + length) != Some(header.data_len() as u64) {
        return Err(Malformed);
    }
    let mut index = Index { metadata: header.metadata().clone().unwrap_or_default(), ..Default::default() };
    for (name, info) in header.tensors() {
        let element = match info.dtype {
            Dtype::F32 => Ok(Element::F32),
            Dtype::F16 => Ok(Element::F16),
            Dtype::BF16 => Ok(Element::Bf16),
            Dtype::F8_E4M3 => Ok(Element::E4m3),
            Dtype::F8_E5M2 => Ok(Element::E5m2),
            Dtype::I8 => Err(UnsupportedDtype::I8),
            Dtype::I64 => Err(UnsupportedDtype::I64),
            Dtype::F64 => Err(UnsupportedDtype::F64),
            other => Err(UnsupportedDtype::Other(other.to_string())),
        };
        let shape: Vec<_> = info
            .shape
            .iter()
            .map(|&dim| u32::try_from(dim))
            .collect::<Result<_, _>>()
            .map_err(|_| Malformed)?;
        let offset = 8 + length + info.data_offsets.0 as u64;
        index.tensors.insert(name, TensorInfo::contiguous(element, shape, path.clone(), offset));
    }
    scales::attach(&mut index).map(|()| index)
}
