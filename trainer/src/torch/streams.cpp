// GPU streams and events, through libtorch's interface for any kind of device, and calls into its back end's graphs.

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

char *coord_stream_exchange(c10::Stream *stream) {
  return guarded([&] { *stream = c10::impl::VirtualGuardImpl(gpu.type()).exchangeStream(*stream); });
}

char *coord_stream_native_handle(const c10::Stream *stream, void **handle) {
  return guarded([&] { *handle = or_current(stream).native_handle(); });
}

char *coord_stream_copy(const c10::Stream *stream, const at::Tensor *to, const at::Tensor *from) {
  return guarded([&] {
    const c10::StreamGuard guard(or_current(stream));
    to->copy_(*from, /*non_blocking=*/true);
  });
}

char *coord_stream_record(const c10::Stream *stream, bool is_timed, c10::Event **recorded) {
  return guarded([&] {
    auto event = std::make_unique<c10::Event>(gpu.type(), is_timed ? c10::EventFlag::BACKEND_DEFAULT : c10::EventFlag::PYTORCH_DEFAULT);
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

char *coord_event_milliseconds(const c10::Event *start, const c10::Event *end, double *milliseconds) {
  return guarded([&] { *milliseconds = start->elapsedTime(*end); });
}

void coord_event_free(c10::Event *event) { delete event; }

// These take methods of at::cuda::CUDAGraph, whose header needs a vendor's. They catch what the methods throw.

char *coord_graph_construct(void (*construct)(void *, bool), void *graph) {
  return guarded([&] { construct(graph, /*keep_graph=*/false); });
}

char *coord_graph_begin(void (*begin)(void *, c10::MempoolId_t, int), void *graph, uint64_t pool) {
  // Both vendors give the thread-local mode this number. It lets other threads call the driver during a capture.
  constexpr int THREAD_LOCAL = 1;
  return guarded([&] { begin(graph, {0, pool}, THREAD_LOCAL); });
}

char *coord_graph_call(void (*method)(void *), void *graph) {
  return guarded([&] { method(graph); });
}
}
