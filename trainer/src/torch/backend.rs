//! Opens the process's device, and reports and limits its memory.

use anyhow::{Context, Result, bail, ensure};
use coord_platform::library_file;
use coord_proto::v1::Vendor;
use libloading::Library;
use tch::{Device, Kind, Tensor};

use super::{catch_panic, failure, host_pool, process, shim};

/// More than cuBLAS, cuDNN or MIOpen take for a handle and its kernels.
const NEARLY_FULL_BYTES: u64 = 512 << 20;

/// The one device of this process. The agent has hidden every other GPU from it.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    pub vendor: Vendor,
    pub device: Device,
}

fn library_name(vendor: Vendor) -> Result<String> {
    match vendor {
        Vendor::Nvidia => Ok(library_file("torch_cuda")),
        Vendor::Amd => Ok(library_file("torch_hip")),
        Vendor::Cpu | Vendor::Unspecified => bail!("no kind of GPU was named"),
    }
}

/// The binary links only libtorch's CPU core. Loading a back end registers its kernels there.
pub(super) fn load_library(vendor: Vendor) -> Result<&'static Library> {
    // SAFETY: it is libtorch's own library, and is never unloaded.
    let loaded = unsafe { Library::new(library_name(vendor)?) }.with_context(|| {
        format!("this libtorch has no working back end for {} cards; run `coord setup`", vendor.name())
    })?;
    Ok(Box::leak(Box::new(loaded)))
}

impl Backend {
    /// Opens the vendor's device, and never falls back to another. Call it before any tensor is made.
    pub fn open(vendor: Vendor) -> Result<Self> {
        host_pool::install()?;
        if vendor == Vendor::Cpu {
            return Ok(Self { vendor, device: Device::Cpu });
        }
        load_library(vendor)?;
        let library = library_name(vendor)?;
        ensure!(tch::utils::has_cudart() || vendor == Vendor::Amd, "{library} did not register itself");
        // ROCm's devices are called CUDA too.
        let count = catch_panic(|| Ok(tch::Cuda::device_count()))?;
        ensure!(
            count > 0,
            "{library} loaded, but it finds no {} card; check that the driver is installed and that this \
             user may open the card",
            vendor.name()
        );
        shim::forbid_tf32()?;
        shim::backward_on_this_thread()?;
        // Initializes the allocator now, before another thread can ask for its statistics.
        let backend = Self { vendor, device: Device::Cuda(0) };
        match catch_panic(|| Ok(Tensor::zeros([1], (Kind::Float, backend.device)))) {
            Ok(_) => Ok(backend),
            Err(error) if backend.is_out_of_memory(&error) => {
                Err(error.context("memory ran out; free some by closing other programs that use the card"))
            }
            Err(error) => Err(error.context("the card cannot run a kernel")),
        }
    }

    pub fn is_gpu(self) -> bool {
        self.device != Device::Cpu
    }

    /// A GPU's limit is set by the agent, through the allocator's environment variable.
    pub fn limit_memory(self, bytes: u64) {
        host_pool::pool().limit = (!self.is_gpu() && bytes > 0).then_some(bytes);
    }

    /// Peak memory: on a CPU the whole process's, and on a GPU what libtorch has reserved, without driver overhead.
    pub fn peak_bytes(self) -> u64 {
        if self.is_gpu() {
            shim::gpu_memory().map_or(0, |memory| memory.peak_reserved)
        } else {
            process::peak_resident_bytes()
        }
    }

    /// A GPU's free and total memory, in bytes.
    pub fn gpu_memory(self) -> Result<(u64, u64)> {
        Ok(shim::gpu_free_and_total()?)
    }

    pub fn is_out_of_memory(self, error: &anyhow::Error) -> bool {
        // Either libtorch's allocator failed to allocate a workspace, or the driver has little left for a library.
        let is_full = || {
            shim::gpu_memory().is_ok_and(|memory| memory.failed_allocations > 0)
                || self.gpu_memory().is_ok_and(|(free, _)| free < NEARLY_FULL_BYTES)
        };
        failure::is_out_of_memory(error, || self.is_gpu() && is_full())
    }

    /// Returns memory that no tensor uses to the system.
    pub fn release_cache(self) -> Result<()> {
        host_pool::pool().shrink_idle_to(0);
        if self.is_gpu() {
            shim::gpu_empty_cache(false)?;
        }
        Ok(())
    }

    /// The peak bytes of tensors that `work` allocates. Resets the peak statistics.
    pub fn measure(self, work: impl FnOnce() -> Result<()>) -> Result<u64> {
        if self.is_gpu() {
            shim::gpu_empty_cache(true)?;
            let before = shim::gpu_memory()?.allocated;
            work()?;
            return Ok(shim::gpu_memory()?.peak_allocated.saturating_sub(before));
        }
        let before = {
            let mut pool = host_pool::pool();
            pool.peak_used_bytes = pool.used_bytes;
            pool.used_bytes
        };
        work()?;
        Ok(host_pool::pool().peak_used_bytes - before)
    }

    /// Waits for the work that has been queued.
    pub fn synchronize(self) {
        if self.is_gpu() {
            tch::Cuda::synchronize(0);
        }
    }
}

/// libtorch picks one attention kernel for a shape and tries no other if that fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum AttentionKernels {
    #[default]
    All,
    NoCudnn,
    Unfused,
}

impl AttentionKernels {
    pub fn allow(self) -> Result<()> {
        Ok(shim::allow_attention(self == Self::All, self != Self::Unfused)?)
    }
}
