//! Reads tensors from a model's weight files.

use std::io::Read;

use anyhow::{Context, Result};
use coord_model::{Element, StartingValue, TensorInfo, Weights};
use tch::{Device, Kind, Tensor};

use crate::torch::{host_buffer, upload, with_host_bytes};

/// A buffer this small is reused and stays in the CPU cache. One for a whole tensor would need new pages each time.
const CHUNK_ELEMENTS: i64 = 1 << 20;

pub fn dims(shape: &[u32]) -> Vec<i64> {
    shape.iter().map(|&dim| dim.into()).collect()
}

/// Concatenates along dimension 0, without copying a single part.
pub fn concatenate(mut parts: Vec<Tensor>) -> Tensor {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 0) }
}

pub fn read_weight(weights: &Weights, name: &str) -> Result<Tensor> {
    let parts = weights.parts(name).with_context(|| format!("the model has no {name}"))?;
    let parts = parts.iter().map(read_stored).collect::<Result<_>>();
    parts.map(concatenate).with_context(|| format!("cannot read the model's {name}"))
}

/// Assembles a tensor of an adapter's file in host memory, in fp32.
pub fn read_pieces(value: &StartingValue) -> Result<Tensor> {
    let whole = Tensor::zeros(dims(&value.shape), tch::kind::FLOAT_CPU);
    for piece in &value.pieces {
        let spans = piece.offsets.iter().zip(&piece.tensor.shape).zip(0..);
        spans
            .fold(whole.shallow_clone(), |part, ((&first, &length), dim)| {
                part.narrow(dim, first.into(), length.into())
            })
            .copy_(&(read_stored(&piece.tensor)?.to_kind(Kind::Float) * piece.factor));
    }
    Ok(whole)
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
