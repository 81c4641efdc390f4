//! Reads tensors from a model's weight files.

use std::io::Read;

use anyhow::{Context, Result};
use coord_model::{Element, TensorInfo, Weights};
use tch::{Device, Kind, Tensor};

use crate::torch::{host_buffer, upload, with_host_bytes};

/// A buffer this small is reused and stays in the CPU cache. One for a whole tensor would need new pages each time.
const CHUNK_ELEMENTS: i64 = 1 << 20;

pub fn dims(shape: &[u32]) -> Vec<i64> {
    shape.iter().map(|&dim| dim.into()).collect()
}

pub fn read_weight(weights: &Weights, name: &str) -> Result<Tensor> {
    let info = weights.info(name).with_context(|| format!("the model has no {name}"))?;
    read_stored(info).with_context(|| format!("cannot read the model's {name}"))
}

pub fn saved_kind(info: &TensorInfo) -> Result<Kind> {
    Ok(match info.element.clone().map_err(anyhow::Error::msg)? {
        Element::F32 => Kind::Float,
        Element::F16 => Kind::Half,
        Element::Bf16 => Kind::BFloat16,
    })
}

/// Reads a tensor into host memory, in its stored dtype.
pub fn read_stored(info: &TensorInfo) -> Result<Tensor> {
    let mut span = Tensor::empty(info.span() as i64, (saved_kind(info)?, Device::Cpu));
    with_host_bytes(&mut span, |bytes| info.read(bytes))??;
    let strides: Vec<_> = info.strides.iter().map(|&stride| stride as i64).collect();
    let shape = dims(&info.shape);
    Ok(span.as_strided(&shape, &strides, 0).reshape(-1).view(&shape[..]))
}

pub fn read_to_device(info: &TensorInfo, kind: Kind, device: Device) -> Result<Tensor> {
    let saved = saved_kind(info)?;
    if !info.is_contiguous()
        || info.span() <= CHUNK_ELEMENTS as u64 / 4
        || (saved, Device::Cpu) == (kind, device)
    {
        return Ok(upload(&read_stored(info)?, device).to_kind(kind));
    }
    let (tensor, mut file) = (Tensor::empty(dims(&info.shape), (kind, device)), info.open()?);
    for mut destination in tensor.view(-1).split(CHUNK_ELEMENTS, 0) {
        // Each chunk has its own buffer, so that the GPU copies one while the next is read.
        let mut chunk = host_buffer(CHUNK_ELEMENTS, saved, device).narrow(0, 0, destination.size()[0]);
        with_host_bytes(&mut chunk, |bytes| file.read_exact(bytes))??;
        destination.copy_(&upload(&chunk, device));
    }
    Ok(tensor)
}
