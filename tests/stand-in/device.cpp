// The hooks through which libtorch's core asks a back end about its devices.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "card.h"

namespace stand_in {
namespace {

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return device; }
  c10::Device exchangeDevice(c10::Device wanted) const override { return setDevice(wanted), device; }
  void setDevice(c10::Device wanted) const override {
    TORCH_CHECK(wanted.index() <= 0 && visible_card() >= 0, "CUDA error: invalid device ordinal");
  }

  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(device); }
  bool queryStream(const c10::Stream &) const override { return is_idle(); }
  void synchronizeStream(const c10::Stream &) const override { synchronize("stream"); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize("device"); }

  // The autograd engine orders streams with events, and one stream needs none.
  void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void *, const c10::Stream &) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct CUDAHooks final : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs) { c10::SetAllocator(c10::kCUDA, card_allocator()); }
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool hasCUDART() const override { return !is_amd(); }
  bool hasROCM() const override { return is_amd(); }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return deviceCount(); }
  c10::DeviceIndex deviceCount() const override { return visible_card() >= 0; }
  void deviceSynchronize(c10::DeviceIndex) const override { synchronize("device"); }
  bool isPinnedPtr(const void *address) const override { return is_pinned(address); }
  c10::Allocator *getPinnedMemoryAllocator() const override { return pinned_allocator(); }
};

}  // namespace
}  // namespace stand_in

namespace at {
using stand_in::CUDAHooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
