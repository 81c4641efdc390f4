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

  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, device, id); }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(current_stream()); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(next_pooled_stream()); }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override { return stream(std::exchange(current_stream(), next.id())); }
  bool queryStream(const c10::Stream &) const override { return is_idle(); }
  void synchronizeStream(const c10::Stream &) const override { synchronize("stream"); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize("device"); }

  void record(void **event, const c10::Stream &stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock *>(std::exchange(*event, new Clock(now(stream.id()))));
  }
  void block(void *event, const c10::Stream &stream) const override {
    if (event) wait_in_stream(stream.id(), *static_cast<Clock *>(event));
  }
  void synchronizeEvent(void *event) const override {
    trace("event-wait", "host");
    if (event) synchronize_until(*static_cast<Clock *>(event));
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock *>(event); }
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
