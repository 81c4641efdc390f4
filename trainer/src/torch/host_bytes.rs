//! A host tensor's memory as a slice, so that files and sockets reach it without a copy.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

/// `work` must not touch the tensor's storage through any other tensor.
pub fn with_host_bytes<T>(tensor: &mut Tensor, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
    ensure!(tensor.device() == Device::Cpu && tensor.is_contiguous(), "not a contiguous host tensor");
    let length = tensor.numel() * tensor.kind().elt_size_in_bytes();
    if length == 0 {
        return Ok(work(&mut []));
    }
    // SAFETY: a contiguous host tensor owns `length` bytes at its data pointer, and the borrow keeps
    // it alive. Tensors are not `Sync`, and CPU operations end before they return, so nothing else
    // is using those bytes.
    Ok(work(unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), length) }))
}

pub fn with_host_floats<T>(tensor: &mut Tensor, work: impl FnOnce(&mut [f32]) -> T) -> Result<T> {
    ensure!(tensor.kind() == Kind::Float, "not an fp32 tensor");
    with_host_bytes(tensor, |bytes| work(bytemuck::cast_slice_mut(bytes)))
}
