//! The Rust side of shim.cpp.

use std::ffi::{CStr, c_char, c_void};

use tch::{TchError, Tensor};
use torch_sys::C_tensor;

#[repr(C)]
#[derive(Debug, Default)]
pub struct GpuMemory {
    pub allocated: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    /// Allocations that have failed since the cache was last emptied.
    pub failed_allocations: u64,
}

pub type Allocate = extern "C" fn(usize) -> *mut c_void;
pub type Deallocate = extern "C" fn(*mut c_void) -> bool;

unsafe extern "C" {
    safe fn coord_forbid_tf32() -> *mut c_char;
    safe fn coord_allow_attention(cudnn: bool, fused: bool) -> *mut c_char;
    safe fn coord_backward_on_this_thread() -> *mut c_char;
    safe fn coord_gpu_memory(memory: &mut GpuMemory) -> *mut c_char;
    safe fn coord_gpu_free_and_total(bytes: &mut [u64; 2]) -> *mut c_char;
    safe fn coord_gpu_is_idle(is_idle: &mut bool) -> *mut c_char;
    safe fn coord_gpu_empty_cache(reset_peak: bool) -> *mut c_char;
    fn coord_use_host_pool(threshold: usize, allocate: Allocate, deallocate: Deallocate) -> *mut c_char;
    fn coord_backward(output: *const C_tensor, gradient: *const C_tensor) -> *mut c_char;
    fn coord_identity(tensor: *const C_tensor) -> *const c_void;
    fn coord_use_count(tensor: *const C_tensor) -> usize;
    fn coord_set_gradient(leaf: *const C_tensor, gradient: *const C_tensor) -> *mut c_char;
}

/// Converts a C++ function's return value to a `Result`, and frees its message.
pub(super) fn outcome(error: *mut c_char) -> Result<(), TchError> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the shim made it with strdup, and gives it to us alone.
    unsafe {
        let message = CStr::from_ptr(error).to_string_lossy().into_owned();
        libc::free(error.cast());
        Err(TchError::Torch(message))
    }
}

/// cuDNN's default rounds fp32 inputs to 10 bits, and an NVIDIA GPU would then disagree with the others.
pub fn forbid_tf32() -> Result<(), TchError> {
    outcome(coord_forbid_tf32())
}

pub fn allow_attention(cudnn: bool, fused: bool) -> Result<(), TchError> {
    outcome(coord_allow_attention(cudnn, fused))
}

/// With one GPU per process, running the backward pass on another thread only costs time.
pub fn backward_on_this_thread() -> Result<(), TchError> {
    outcome(coord_backward_on_this_thread())
}

pub fn gpu_memory() -> Result<GpuMemory, TchError> {
    let mut memory = GpuMemory::default();
    outcome(coord_gpu_memory(&mut memory)).map(|()| memory)
}

/// Unlike the allocator's statistics, these need a call to the driver.
pub fn gpu_free_and_total() -> Result<(u64, u64), TchError> {
    let mut bytes = [0; 2];
    outcome(coord_gpu_free_and_total(&mut bytes)).map(|()| bytes.into())
}

pub fn gpu_is_idle() -> Result<bool, TchError> {
    let mut is_idle = false;
    outcome(coord_gpu_is_idle(&mut is_idle)).map(|()| is_idle)
}

pub fn gpu_empty_cache(reset_peak: bool) -> Result<(), TchError> {
    outcome(coord_gpu_empty_cache(reset_peak))
}

/// # Safety
/// `allocate` must return null or that many bytes, 64-aligned and valid until `deallocate` sees them, and
/// `deallocate` must return true for exactly those.
pub unsafe fn use_host_pool(
    threshold: usize,
    allocate: Allocate,
    deallocate: Deallocate,
) -> Result<(), TchError> {
    // SAFETY: the caller's promise is the shim's requirement.
    outcome(unsafe { coord_use_host_pool(threshold, allocate, deallocate) })
}

/// Makes backward passes add the leaf's gradient into `gradient`, in place.
pub fn set_gradient(leaf: &Tensor, gradient: &Tensor) -> Result<(), TchError> {
    // SAFETY: both pointers are live `at::Tensor`s for the length of the call.
    outcome(unsafe { coord_set_gradient(leaf.as_ptr(), gradient.as_ptr()) })
}

/// A backward pass from a non-scalar output, given the loss's gradient with respect to it.
pub fn backward_from(output: &Tensor, gradient: &Tensor) -> Result<(), TchError> {
    // SAFETY: both pointers are live `at::Tensor`s for the length of the call.
    outcome(unsafe { coord_backward(output.as_ptr(), gradient.as_ptr()) })
}

/// Equal for a tensor and its shallow clones, and for no other that exists.
pub fn identity(tensor: &Tensor) -> usize {
    // SAFETY: the tensor is live for the call.
    unsafe { coord_identity(tensor.as_ptr()) }.addr()
}

/// Whether no shallow clone, view or autograd graph refers to the tensor.
pub fn is_only_handle(tensor: &Tensor) -> bool {
    // SAFETY: the tensor is live for the call.
    unsafe { coord_use_count(tensor.as_ptr()) == 1 }
}
