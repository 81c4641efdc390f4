//! Loads a frozen weight in the form that the memory plan asks for: decoded, packed, or streamed.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Result, ensure};
use coord_blobs::Digest;
use coord_model::layer::is_in_block;
use coord_model::{Extent, TensorInfo};
use coord_proto::worker::fault;
use tch::{Device, Kind, Tensor};

use super::packed::{PackedWeight, Part};
use super::source::Source;
use super::{BaseWeight, Dense};
use crate::job::DeviceError;
use crate::nn::Placement;
use crate::quantized::{Format, Packed};
use crate::streaming::WeightStream;
use crate::torch::{upload, with_host_bytes};
use crate::watchdog;
use crate::weight_files::{concatenate, dims, read_scales};

/// Loads the weights `saved`, concatenated along the output dimension. `path` is that of the first one's layer.
pub fn load_frozen(
    saved: &[&TensorInfo],
    path: &str,
    placement: Placement,
    stream: Option<&Rc<WeightStream>>,
) -> Result<Box<dyn BaseWeight>> {
    let Placement { device, compute, rounding, narrow_weights, .. } = placement;
    let sources: Vec<_> =
        saved.iter().map(|saved| Source::new(saved, path, rounding)).collect::<Result<_>>()?;
    sources.iter().try_for_each(|source| check_decoding(source, placement))?;
    let mut shape = dims(&saved[0].shape);
    shape[0] = sources.iter().map(Source::rows).sum();

    let bytes: i64 = sources.iter().map(|source| source.rows() * source.row_bytes()).sum();
    let stream = stream.filter(|stream| is_in_block(path) && stream.takes(bytes as u64));
    let is_narrow = bytes < shape.iter().product::<i64>() * compute.elt_size_in_bytes() as i64;
    if stream.is_none() && !(narrow_weights && is_narrow) {
        let weight = Tensor::empty(&shape, (compute, device));
        let matrix = weight.view([shape[0], -1]);
        for_each_chunk(&sources, device, |first, chunk| {
            chunk.to_device(device).decode_into(&matrix.narrow(0, first, chunk.bytes.size()[0]));
        })?;
        return Ok(Box::new(Dense::new(weight, compute)));
    }
    let part = |sources| match stream {
        Some(stream) => streamed_part(sources, stream, device),
        None => resident_part(sources, device),
    };
    let parts = sources.chunk_by(|a, b| a.format == b.format).map(part).collect::<Result<_>>()?;
    Ok(Box::new(PackedWeight { shape, parts, compute, device }))
}

/// Calls `work` with each chunk, and the index of its first row.
fn for_each_chunk(sources: &[Source], device: Device, mut work: impl FnMut(i64, Packed)) -> Result<()> {
    let mut first = 0;
    for chunk in sources.iter().flat_map(|source| source.chunks(device)) {
        let chunk = chunk?;
        let rows = chunk.bytes.size()[0];
        work(first, chunk);
        first += rows;
        watchdog::mark_progress();
    }
    Ok(())
}

fn part(sources: &[Source], bytes: Box<dyn Fn() -> Tensor>, scales: Vec<Tensor>, device: Device) -> Part {
    let scales = (!scales.is_empty()).then(|| upload(&concatenate(scales), device));
    Part { format: sources[0].format, rows: sources.iter().map(Source::rows).sum(), bytes, scales }
}

fn resident_part(sources: &[Source], device: Device) -> Result<Part> {
    let size = [sources.iter().map(Source::rows).sum(), sources[0].row_bytes()];
    let (bytes, mut scales) = (Tensor::empty(size, (Kind::Uint8, device)), Vec::new());
    for_each_chunk(sources, device, |first, chunk| {
        bytes.narrow(0, first, chunk.bytes.size()[0]).copy_(&upload(&chunk.bytes, device));
        scales.extend(chunk.scales);
    })?;
    Ok(part(sources, Box::new(move || bytes.shallow_clone()), scales, device))
}

fn streamed_part(sources: &[Source], stream: &Rc<WeightStream>, device: Device) -> Result<Part> {
    let (mut extents, mut scales) = (Vec::new(), Vec::new());
    for source in sources {
        let (extent, own_scales) = match source.conversion {
            None => (source.saved.extent(), read_scales(source.saved)?),
            Some(_) => converted_file(source, stream)?,
        };
        extents.push(extent);
        scales.extend(own_scales);
    }
    let (id, stream) = (stream.add(extents), stream.clone());
    Ok(part(sources, Box::new(move || stream.fetch(id)), scales, device))
}

/// The converted rows in a file that the machine's trainers share, and their scales, which follow them there.
fn converted_file(source: &Source, stream: &WeightStream) -> Result<(Extent, Option<Tensor>)> {
    let name = Digest::of(format!("{:?} {:?}", source.saved, source.format)).to_string();
    let file = stream.scratch()?.get_or_write(&name, |write| {
        let mut scales = Vec::new();
        for chunk in source.chunks(Device::Cpu) {
            let mut chunk = chunk?;
            with_host_bytes(&mut chunk.bytes, |bytes| write(bytes))??;
            scales.extend(chunk.scales);
            watchdog::mark_progress();
        }
        scales.iter_mut().try_for_each(|scales| anyhow::Ok(with_host_bytes(scales, |bytes| write(bytes))??))
    })?;
    let extent = Extent { file: file.into(), offset: 0, length: (source.rows() * source.row_bytes()) as u64 };
    let read_scales = || {
        let mut scales = Tensor::empty([source.rows(), 1], tch::kind::FLOAT_CPU);
        with_host_bytes(&mut scales, |bytes| extent.read(extent.length, bytes))??;
        anyhow::Ok(scales)
    };
    let scales = source.format.has_scales.then(read_scales).transpose()?;
    Ok((extent, scales))
}

/// Compares a GPU's decoding with the host's, on the first rows that it gets in each format.
fn check_decoding(source: &Source, Placement { device, compute, .. }: Placement) -> Result<()> {
    thread_local!(static CHECKED: RefCell<HashSet<(Format, Kind)>> = RefCell::default());
    let key = (source.format, compute);
    if !device.is_cuda()
        || !source.format.element.is_quantized()
        || CHECKED.with_borrow(|all| all.contains(&key))
    {
        return Ok(());
    }
    let Some(rows) = source.chunks(Device::Cpu).next().transpose()? else { return Ok(()) };
    let expected = rows.decode(Kind::Float);
    let decoded = rows.to_device(device).decode(compute).to_device(Device::Cpu);
    let [error, norm] = [decoded - &expected, expected].map(|values| values.norm().double_value(&[]));
    let tolerance = if compute == Kind::Float { 1e-5 } else { 1e-2 };
    // Weights that are not finite are the file's fault, and the first step reports them.
    ensure!(
        error <= tolerance * norm || !norm.is_finite(),
        DeviceError(
            fault::Kind::Unsuited,
            format!(
                "it decodes {:?} weights wrongly (off by {:.1e}); update its driver, or use unquantised weights",
                source.format.element,
                error / norm
            )
        )
    );
    CHECKED.with_borrow_mut(|all| all.insert(key));
    Ok(())
}
