// The hooks through which libtorch's core asks a back end about its devices.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "card.h"

namespace stand_in {
namespace {

struct Event {
  Clock point;
  std::optional<double> milliseconds;
};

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
  void *getStreamNativeHandle(const c10::Stream stream) const override { return reinterpret_cast<void *>(stream.id()); }
  bool queryStream(const c10::Stream &) const override { return refuse_in_capture("a query"), is_idle(); }
  void synchronizeStream(const c10::Stream &) const override { synchronize("stream"); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize("device"); }

  void record(void **event, const c10::Stream &stream, c10::DeviceIndex, c10::EventFlag flag) const override {
    const auto time = flag == c10::EventFlag::BACKEND_DEFAULT ? std::optional(milliseconds()) : std::nullopt;
    delete static_cast<Event *>(std::exchange(*event, new Event{now(stream.id()), time}));
  }
  void block(void *event, const c10::Stream &stream) const override {
    if (event) wait_in_stream(stream.id(), static_cast<Event *>(event)->point);
  }
  void synchronizeEvent(void *event) const override {
    trace("event-wait", "host");
    if (event) synchronize_until(static_cast<Event *>(event)->point);
  }
  // An event has happened only once the host has waited for it, which puts it before all later work in every stream.
  bool queryEvent(void *event) const override {
    const auto &point = static_cast<Event *>(event)->point;
    for (size_t stream = 0; stream < point.size(); stream++)
      if (!std::equal(point.begin(), point.end(), now(stream).begin(), std::less_equal())) return false;
    return true;
  }
  double elapsedTime(void *start, void *end, c10::DeviceIndex) const override {
    return static_cast<Event *>(end)->milliseconds.value() - static_cast<Event *>(start)->milliseconds.value();
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override { delete static_cast<Event *>(event); }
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
