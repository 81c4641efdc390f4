//! The device buffers of an all-reduce: the gradient, a staging buffer and the output.

use coord_collective::{Device, DeviceError};
use tch::{Kind, Tensor};

use super::{catch_panic, shim};

/// 32 MiB, which the memory plan's allowance covers.
const STAGING_VALUES: i64 = 1 << 23;

pub struct ReduceBuffers {
    grad: Tensor,
    staging: Tensor,
    output: Option<Tensor>,
    /// Set once allocating the output has failed. It is not retried, since each failure empties the allocator's cache.
    allocation_failed: bool,
}

impl ReduceBuffers {
    /// Only NCCL and RCCL need the staging buffer.
    pub fn new(grad: Tensor, is_staged: bool) -> Self {
        let staged = if is_staged { STAGING_VALUES.min(grad.numel() as i64) } else { 0 };
        Self {
            staging: Tensor::empty([staged], (Kind::Float, grad.device())),
            grad: grad.to_kind(Kind::Float).contiguous(),
            output: None,
            allocation_failed: false,
        }
    }

    /// Allocates the output on a GPU, in the memory that the activations have freed. Returns whether it exists.
    pub fn reserve_output(&mut self) -> bool {
        if self.grad.device().is_cuda() && !self.allocation_failed && self.output.is_none() {
            self.output = catch_panic(|| Ok(self.grad.empty_like())).ok();
            self.allocation_failed = self.output.is_none();
        }
        self.output.is_some()
    }

    pub fn values(&self) -> &Tensor {
        &self.grad
    }

    pub fn device_output(&self) -> Option<&Tensor> {
        self.output.as_ref()
    }

    /// No collective may be writing to it.
    pub fn take_output(&mut self) -> Option<Tensor> {
        self.output.take()
    }
}

/// # Safety
/// The view must be gone before the values are.
unsafe fn view(values: *const f32, length: usize) -> Tensor {
    // SAFETY: the caller's promise.
    unsafe { Tensor::from_blob(values.cast(), &[length as i64], &[1], Kind::Float, tch::Device::Cpu) }
}

fn download(from: &Tensor, to: &mut [f32]) {
    // SAFETY: the view is of exactly the slice, and the copy has ended when it returns.
    unsafe { view(to.as_mut_ptr(), to.len()) }.copy_(&from.narrow(0, 0, to.len() as i64));
}

// SAFETY: the tensors are contiguous fp32, and `Reducer` keeps them until its collective has finished or been dropped.
// They are used only on the default stream.
unsafe impl Device for ReduceBuffers {
    fn sum(&self) -> *const f32 {
        self.grad.data_ptr().cast()
    }

    fn sum_values(&self) -> usize {
        self.grad.numel()
    }

    fn staging(&self) -> *mut f32 {
        self.staging.data_ptr().cast()
    }

    fn staging_values(&self) -> usize {
        self.staging.numel()
    }

    fn total(&self) -> Option<*mut f32> {
        self.output.as_ref().map(|output| output.data_ptr().cast())
    }

    fn is_idle(&self) -> Result<bool, DeviceError> {
        if self.grad.device().is_cuda() { Ok(shim::gpu_is_idle()?) } else { Ok(true) }
    }

    fn copy_sum(&self, to: &mut [f32]) {
        crate::watchdog::busy("copy", || download(&self.grad, to));
    }

    fn copy_staging(&self, to: &mut [f32]) {
        download(&self.staging, to);
    }

    fn fill_staging(&self, from: &[f32]) {
        // SAFETY: the view is only read, and the copy has ended when it returns.
        self.staging.narrow(0, 0, from.len() as i64).copy_(&unsafe { view(from.as_ptr(), from.len()) });
    }
}
