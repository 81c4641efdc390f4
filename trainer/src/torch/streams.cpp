// GPU streams and events, through libtorch's interface for any kind of device.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "guarded.h"

namespace {

const c10::Device gpu(c10::kCUDA, 0);

// Null stands for the stream on which kernels run.
c10::Stream or_current(const c10::Stream *stream) {
  return stream ? *stream : c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu);
}

}  // namespace

extern "C" {

// libtorch's pooled streams are non-blocking: they do not wait for the default stream, nor it for them.
char *coord_stream_new(c10::Stream **stream) {
  return guarded([&] { *stream = new c10::Stream(c10::impl::VirtualGuardImpl(gpu.type()).getStreamFromGlobalPool(gpu)); });
}

void coord_stream_free(c10::Stream *stream) { delete stream; }

char *coord_stream_copy(const c10::Stream *stream, const at::Tensor *to, const at::Tensor *from) {
  return guarded([&] {
    const c10::StreamGuard guard(or_current(stream));
    to->copy_(*from, /*non_blocking=*/true);
  });
}

char *coord_stream_record(const c10::Stream *stream, c10::Event **recorded) {
  return guarded([&] {
    auto event = std::make_unique<c10::Event>(gpu.type());
    event->record(or_current(stream));
    *recorded = event.release();
  });
}

char *coord_stream_wait(const c10::Stream *stream, const c10::Event *event) {
  return guarded([&] { event->block(or_current(stream)); });
}

char *coord_event_synchronize(const c10::Event *event) {
  return guarded([&] { event->synchronize(); });
}

void coord_event_free(c10::Event *event) { delete event; }
}
