//! A host tensor's memory as a slice, so that files and sockets reach it without a copy.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

/// While the slice lives, the tensor's storage must not be touched through any other tensor.
fn host_bytes(tensor: &mut Tensor) -> Result<&mut [u8]> {
    ensure!(tensor.device() == Device::Cpu && tensor.is_contiguous(), "not a contiguous host tensor");
    let length = tensor.numel() * tensor.kind().elt_size_in_bytes();
    if length == 0 {
        return Ok(bytemuck::cast_slice_mut::<f32, _>(&mut []));
    }
    // SAFETY: a contiguous host tensor owns `length` bytes at its data pointer, and the borrow keeps
    // it alive. Tensors are not `Sync`, and CPU operations end before they return, so nothing else
    // is using those bytes.
    Ok(unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), length) })
}

pub fn host_floats(tensor: &mut Tensor) -> Result<&mut [f32]> {
    ensure!(tensor.kind() == Kind::Float, "not an fp32 tensor");
    host_bytes(tensor).map(bytemuck::cast_slice_mut)
}

pub fn with_host_bytes<T>(tensor: &mut Tensor, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
    host_bytes(tensor).map(work)
}

pub fn with_host_floats<T>(tensor: &mut Tensor, work: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
    host_floats(tensor).map(work)
}
