//! The outputs that gradient checkpointing keeps. On a GPU they can wait for the backward pass in pinned host memory.

use tch::{Device, Tensor};

use crate::streaming::copy_stream;
use crate::torch::{Event, Stream, host_buffer, identity, is_only_handle};

enum Activation {
    /// An autograd leaf. With an event, it is still being copied back to the device.
    OnDevice(Tensor, Option<Event>),
    /// A view of pinned memory, with the original's strides.
    OnHost(Tensor),
    Released,
}

#[derive(Default)]
pub(super) struct Activations {
    /// The GPU and the stream for copies, if activations are offloaded.
    offloading: Option<(Device, Stream)>,
    kept: Vec<Activation>,
    /// Those that are being copied to the host, each with the end of its copy.
    leaving: Vec<(Tensor, Event)>,
}

/// All the memory from a tensor's first element to its last. Copying that keeps any layout, and needs no kernel.
fn span(tensor: &Tensor) -> Tensor {
    let last: i64 = tensor.size().iter().zip(tensor.stride()).map(|(dim, stride)| (dim - 1) * stride).sum();
    tensor.detach().as_strided([last + 1], [1], None)
}

impl Activations {
    pub fn offloaded_from(device: Device) -> Self {
        Self { offloading: device.is_cuda().then(|| (device, copy_stream(device))), ..Self::default() }
    }

    /// Returns its index.
    pub fn keep(&mut self, leaf: Tensor) -> usize {
        self.kept.push(Activation::OnDevice(leaf, None));
        self.kept.len() - 1
    }

    pub fn position(&self, tensor: &Tensor) -> Option<usize> {
        self.kept.iter().rposition(
            |kept| matches!(kept, Activation::OnDevice(leaf, _) if identity(leaf) == identity(tensor)),
        )
    }

    /// Frees those whose copies began at the last call, and which have had a block's work to overlap with.
    pub fn finish_offloading(&mut self) {
        self.leaving.iter().for_each(|(_, copied)| Stream::compute().wait(copied));
        self.leaving.clear();
    }

    /// Begins to offload those that the forward pass no longer refers to.
    pub fn offload_unused(&mut self) {
        self.finish_offloading();
        let Some((device, copies)) = &self.offloading else { return };
        for kept in &mut self.kept {
            if let Activation::OnDevice(leaf, _) = kept
                && is_only_handle(leaf)
            {
                let (values, size, strides) = (span(leaf), leaf.size(), leaf.stride());
                let on_host = host_buffer(values.size()[0], values.kind(), *device);
                copies.wait(&Stream::compute().record());
                copies.copy(&on_host, &values);
                self.leaving.push((values, copies.record()));
                *kept = Activation::OnHost(on_host.as_strided(size, strides, 0));
            }
        }
    }

    /// Begins to copy one back, if it is on the host.
    pub fn prefetch(&mut self, index: usize) {
        if let (Activation::OnHost(on_host), Some((device, copies))) = (&self.kept[index], &self.offloading) {
            let values = Tensor::empty(span(on_host).size(), (on_host.kind(), *device));
            let leaf =
                values.as_strided(on_host.size(), on_host.stride(), 0).detach().set_requires_grad(true);
            // Kernels that are still queued may use this memory for the tensor that had it before.
            copies.wait(&Stream::compute().record());
            copies.copy(&values, &span(on_host));
            self.kept[index] = Activation::OnDevice(leaf, Some(copies.record()));
        }
    }

    /// The leaf on the device, unless it has been released.
    pub fn get(&mut self, index: usize) -> Option<Tensor> {
        self.prefetch(index);
        let Activation::OnDevice(leaf, arrival) = &mut self.kept[index] else { return None };
        arrival.take().inspect(|arrival| Stream::compute().wait(arrival));
        Some(leaf.shallow_clone())
    }

    /// Releases one, and returns its gradient if it has any.
    pub fn take_gradient(&mut self, index: usize) -> Option<Tensor> {
        let is_on_device = matches!(self.kept[index], Activation::OnDevice(..));
        let gradient = is_on_device.then(|| self.get(index)).flatten().map(|leaf| leaf.grad());
        self.kept[index] = Activation::Released;
        gradient.filter(Tensor::defined)
    }
}
