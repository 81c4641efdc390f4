// The libtorch settings and statistics that tch does not expose. No vendor's header is included, so one object file
// serves CUDA and ROCm.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/AutogradState.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "guarded.h"

namespace {

// Sends large host allocations to the pool on the Rust side.
struct PooledAllocator final : c10::Allocator {
  static inline size_t threshold;
  static inline void *(*pool_allocate)(size_t);
  static inline bool (*pool_deallocate)(void *);

  static void release(void *data) {
    if (!pool_deallocate(data)) c10::free_cpu(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void *data = bytes < threshold ? c10::alloc_cpu(bytes) : pool_allocate(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data || bytes == 0, "out of memory: ", bytes, " more bytes were needed");
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" {

struct GpuMemory {
  uint64_t allocated, peak_allocated, peak_reserved, failed_allocations;
};

char *coord_use_host_pool(size_t threshold, void *(*pool_allocate)(size_t), bool (*pool_deallocate)(void *)) {
  return guarded([&] {
    PooledAllocator::threshold = threshold;
    PooledAllocator::pool_allocate = pool_allocate;
    PooledAllocator::pool_deallocate = pool_deallocate;
    c10::SetCPUAllocator(new PooledAllocator(), 1);
  });
}

char *coord_forbid_tf32() {
  return guarded([] {
    at::globalContext().setAllowTF32CuDNN(false);
    at::globalContext().setAllowTF32CuBLAS(false);
  });
}

char *coord_allow_attention(bool cudnn, bool fused) {
  return guarded([&] {
    at::globalContext().setSDPUseCuDNN(cudnn);
    at::globalContext().setSDPUseFlash(fused);
    at::globalContext().setSDPUseMemEfficient(fused);
  });
}

char *coord_backward_on_this_thread() {
  return guarded([] { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); });
}

char *coord_set_gradient(const at::Tensor *leaf, const at::Tensor *gradient) {
  return guarded([&] { leaf->mutable_grad() = *gradient; });
}

char *coord_backward(const at::Tensor *output, const at::Tensor *gradient) {
  return guarded([&] { output->backward(*gradient); });
}

const void *coord_identity(const at::Tensor *tensor) { return tensor->unsafeGetTensorImpl(); }

size_t coord_use_count(const at::Tensor *tensor) { return tensor->use_count(); }

char *coord_gpu_memory(GpuMemory *memory) {
  return guarded([&] {
    const auto stats = at::accelerator::getDeviceStats(0);
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    *memory = {static_cast<uint64_t>(stats.allocated_bytes[all].current),
               static_cast<uint64_t>(stats.allocated_bytes[all].peak),
               static_cast<uint64_t>(stats.reserved_bytes[all].peak), static_cast<uint64_t>(stats.num_ooms)};
  });
}

char *coord_gpu_free_and_total(uint64_t bytes[2]) {
  return guarded([&] { std::tie(bytes[0], bytes[1]) = at::accelerator::getMemoryInfo(0); });
}

char *coord_gpu_is_idle(bool *is_idle) {
  return guarded([&] { *is_idle = at::accelerator::getCurrentStream(0).query(); });
}

char *coord_gpu_empty_cache(bool reset_peak) {
  return guarded([&] {
    at::accelerator::emptyCache();
    at::accelerator::resetAccumulatedStats(0);
    if (reset_peak) at::accelerator::resetPeakStats(0);
  });
}
}
