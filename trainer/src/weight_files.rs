//! Reads tensors from a model's weight files.

use anyhow::{Context, Result};
use coord_model::{Element, StartingValue, TensorInfo, Weights};
use tch::{Device, Kind, Tensor};

use crate::quantized::{Format, Packed, kind_of};
use crate::torch::{host_buffer, with_host_bytes};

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

pub fn saved_format(info: &TensorInfo) -> Result<Format> {
    Ok(Format {
        element: info.element.clone().map_err(anyhow::Error::msg)?,
        has_scales: info.scale.is_some(),
        rotation: info.scale.as_ref().and_then(|scale| scale.rotation),
    })
}

/// The dtype in which to write a copy of a tensor. A quantised one has no more precision than bf16.
pub fn saved_kind(info: &TensorInfo) -> Result<Kind> {
    Ok(float_kind(saved_format(info)?).unwrap_or(Kind::BFloat16))
}

fn float_kind(format: Format) -> Option<Kind> {
    kind_of(format.element).filter(|_| !format.element.is_quantized() && !format.has_scales)
}

/// The bytes are pinned if they are to be copied to a GPU.
fn read_extent(info: &TensorInfo, destination: Device) -> Result<Tensor> {
    let mut bytes = host_buffer(info.extent().length as i64, Kind::Uint8, destination);
    with_host_bytes(&mut bytes, |bytes| info.read(bytes))??;
    Ok(bytes)
}

/// A quantised tensor's scales, with one for each row.
pub fn read_scales(info: &TensorInfo) -> Result<Option<Tensor>> {
    let rows = i64::from(info.shape.first().copied().unwrap_or(1));
    let column =
        |scales: Tensor| scales.to_kind(Kind::Float).expand([rows], false).contiguous().view([rows, 1]);
    info.scale.as_ref().map(|scale| read_stored(&scale.values).map(column)).transpose()
}

/// Reads a tensor that [has packed rows](TensorInfo::has_packed_rows) into host memory, as it is stored.
pub fn read_packed(info: &TensorInfo, destination: Device) -> Result<Packed> {
    let bytes =
        read_extent(info, destination)?.view([i64::from(info.shape.first().copied().unwrap_or(1)), -1]);
    Ok(Packed { format: saved_format(info)?, bytes, scales: read_scales(info)? })
}

/// Reads a tensor into host memory: in its stored dtype, or in fp32 if it is quantised.
pub fn read_stored(info: &TensorInfo) -> Result<Tensor> {
    let (format, shape) = (saved_format(info)?, dims(&info.shape));
    if info.span() == 0 {
        return Ok(Tensor::empty(shape, (saved_kind(info)?, Device::Cpu)));
    }
    let kind = float_kind(format).unwrap_or(Kind::Float);
    if info.has_packed_rows() {
        return Ok(read_packed(info, Device::Cpu)?.decode(kind).view(&shape[..]));
    }
    let bytes = read_extent(info, Device::Cpu)?.view([1, -1]);
    let span = Packed { format: Format { has_scales: false, rotation: None, ..format }, bytes, scales: None };
    let strides: Vec<_> = info.strides.iter().map(|&stride| stride as i64).collect();
    let values = span.decode(kind).as_strided(&shape, &strides, info.skipped as i64).reshape(-1);
    let scaled = |values: Tensor, scales: Tensor| values.view([scales.size()[0], -1]) * scales;
    Ok(read_scales(info)?.into_iter().fold(values, scaled).view(&shape[..]))
}

/// The element type that holds a tensor's values exactly if it cannot be used as it is stored.
pub fn unpacked_element(format: Format) -> Element {
    if float_kind(format).is_some() { format.element } else { Element::F32 }
}
