//! A worker's sum, as a collective sees it.

use coord_collective::Device;
use tch::{Kind, Tensor};

use super::shim;

/// 32 MiB, which the memory plan's allowance covers.
const STAGING_VALUES: i64 = 1 << 23;

pub struct Reducible {
    sum: Tensor,
    staging: Tensor,
}

impl Reducible {
    /// Only a vendor's library needs the staging.
    pub fn new(sum: Tensor, is_staged: bool) -> Self {
        let staged = if is_staged { STAGING_VALUES.min(sum.numel() as i64) } else { 0 };
        Self {
            staging: Tensor::empty([staged], (Kind::Float, sum.device())),
            sum: sum.to_kind(Kind::Float).contiguous(),
        }
    }
}

fn download(from: &Tensor, to: &mut [f32]) {
    // SAFETY: the view is of exactly the slice, and is gone before the borrow ends.
    let mut view = unsafe {
        Tensor::from_blob(
            to.as_mut_ptr().cast_const().cast(),
            &[to.len() as i64],
            &[1],
            Kind::Float,
            tch::Device::Cpu,
        )
    };
    view.copy_(&from.narrow(0, 0, to.len() as i64));
}

// SAFETY: both tensors are contiguous fp32, and `Exchange` keeps them for longer than its collective.
// The trainer never leaves the default stream.
unsafe impl Device for Reducible {
    fn sum(&self) -> *const f32 {
        self.sum.data_ptr().cast()
    }

    fn sum_values(&self) -> usize {
        self.sum.numel()
    }

    fn staging(&self) -> *mut f32 {
        self.staging.data_ptr().cast()
    }

    fn staging_values(&self) -> usize {
        self.staging.numel()
    }

    fn is_idle(&self) -> Result<bool, String> {
        if self.sum.device().is_cuda() {
            shim::gpu_is_idle().map_err(|error| error.to_string())
        } else {
            Ok(true)
        }
    }

    fn copy_sum(&self, to: &mut [f32]) {
        crate::watchdog::busy("copy", || download(&self.sum, to));
    }

    fn copy_staging(&self, to: &mut [f32]) {
        download(&self.staging, to);
    }

    fn fill_staging(&self, from: &[f32]) {
        self.staging.narrow(0, 0, from.len() as i64).copy_(&Tensor::from_slice(from));
    }
}
