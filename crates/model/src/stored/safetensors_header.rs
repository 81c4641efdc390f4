use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{CUT_SHORT, Element, Index, TensorInfo, contiguous_strides};

const MAX_HEADER_BYTES: u64 = 64 << 20;

pub(super) fn index(mut file: File, path: Arc<Path>) -> Result<Index, String> {
    let (size, mut length) = (file.metadata().map_err(|error| error.to_string())?.len(), [0; 8]);
    file.read_exact(&mut length).map_err(|_| CUT_SHORT)?;
    let length =
        Some(u64::from_le_bytes(length)).filter(|&length| length <= MAX_HEADER_BYTES).ok_or(CUT_SHORT)?;
    let header: Metadata =
        serde_json::from_reader(BufReader::new(file.take(length))).map_err(|_| CUT_SHORT)?;
    if size.checked_sub(8 + length) != Some(header.data_len() as u64) {
        return Err(CUT_SHORT.into());
    }
    let mut index = Index { metadata: header.metadata().clone().unwrap_or_default(), ..Default::default() };
    for (name, info) in header.tensors() {
        let element = match info.dtype {
            Dtype::F32 => Ok(Element::F32),
            Dtype::F16 => Ok(Element::F16),
            Dtype::BF16 => Ok(Element::Bf16),
            other => Err(other.to_string()),
        };
        let shape: Vec<_> = info
            .shape
            .iter()
            .map(|&dim| u32::try_from(dim))
            .collect::<Result<_, _>>()
            .map_err(|_| CUT_SHORT)?;
        let offset = 8 + length + info.data_offsets.0 as u64;
        index.tensors.insert(
            name,
            TensorInfo { element, strides: contiguous_strides(&shape), shape, file: path.clone(), offset },
        );
    }
    Ok(index)
}
