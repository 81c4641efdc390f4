//! Copies between the host and a GPU. A copy with pageable host memory waits for all queued GPU work. A copy with
//! pinned memory does not, and is faster.

use tch::{Device, Kind, Tensor};

use super::catch_panic;
use super::graph::is_capturing;
use super::operators::{pinned_empty, upload_pinned};

/// libtorch rounds a pinned buffer up to a power of two, and the system cannot swap it out.
const MAX_PINNED_BYTES: i64 = 1 << 30;

/// Queues a copy of a host tensor. A pinned tensor must not change until the next synchronization.
pub fn upload(tensor: &Tensor, device: Device) -> Tensor {
    if tensor.device() == device {
        return tensor.shallow_clone();
    }
    assert!(!is_capturing(), "a graph would upload the same values in every replay");
    upload_pinned(tensor)
}

/// Copies tensors to the host, with one synchronization for all of them.
pub fn download(tensors: &[Tensor]) -> Vec<Tensor> {
    let copies =
        tensors.iter().map(|tensor| tensor.to_device_(Device::Cpu, tensor.kind(), true, false)).collect();
    if tensors.iter().any(|tensor| tensor.device().is_cuda()) {
        tch::Cuda::synchronize(0);
    }
    copies
}

/// Uninitialised host memory for copies to and from `device`. It is pinned if it can be.
pub fn host_buffer(length: i64, kind: Kind, device: Device) -> Tensor {
    let pins = device.is_cuda() && length * kind.elt_size_in_bytes() as i64 <= MAX_PINNED_BYTES;
    let like = Tensor::empty(0, (kind, Device::Cpu));
    let pinned = pins.then(|| catch_panic(|| Ok(pinned_empty(&like, length))).ok()).flatten();
    pinned.unwrap_or_else(|| Tensor::empty(length, (kind, Device::Cpu)))
}
