// A stand-in for libtorch_cuda.so and libtorch_hip.so. It registers a device under libtorch's CUDA key
// and runs the CPU's kernels for it. docs/gpu-checks.md lists its settings and its limits.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <array>
#include <functional>
#include <string_view>

namespace stand_in {

inline const c10::Device device(c10::kCUDA, 0);

// settings.cpp

// Whether this copy of the library is the one for AMD.
bool is_amd();
// The position in `cards` of the first card that this process may see, or -1.
int visible_card();
// Whether STAND_IN_LACKS lists the feature.
bool lacks(std::string_view feature);
// Whether STAND_IN_SKIP_ARITHMETIC is set, and this process is a trainer that serves a job.
bool skips_arithmetic();
// A key's value in the variable from which libtorch's allocator takes its settings; empty if it is unset.
std::string allocator_setting(std::string_view key);
// Appends a line to this process's file under STAND_IN_TRACE.
void trace(std::string_view event, std::string_view detail);

// memory.cpp

c10::Allocator *card_allocator();
c10::Allocator *pinned_allocator();
bool is_pinned(const void *address);
// Maps a card address to one that the host can access. Reading the card address itself crashes.
void *host_address(const void *address);
// The start and the size of the allocation that holds a card address. Fails if there is none.
std::pair<const void *, int64_t> block_of(const void *address);
// A graph's pool keeps its addresses and its reserved memory from the first capture until its last graph is gone.
void hold_pool(uint64_t pool);
void release_pool(uint64_t pool);
// This thread's allocations come from the pool. Zero stands for none.
void allocate_from(uint64_t pool);
bool is_in_pool(const void *block);
void poison_pool(uint64_t pool);

// graph.cpp

bool is_capturing();
bool is_replaying();
// During a capture, this fails and spoils the graph, as a driver does.
void refuse_in_capture(std::string_view what);
// Adds to the graph that is being captured.
void record(std::function<void()> operation);
// A capture must leave memory as it was, and a graph is wrong once a block that it uses has been freed.
void note_captured_use(const void *block, size_t bytes, bool is_write);
void note_freed(const void *block);

// ordering.cpp

// For each stream, how many of its operations are known to have finished: a vector clock (Fidge, 1988).
using Clock = std::array<int64_t, 33>;

c10::StreamId &current_stream();
c10::StreamId next_pooled_stream();
// The point after all that has been queued in a stream.
Clock now(c10::StreamId stream);
void wait_in_stream(c10::StreamId stream, const Clock &point);
// Notes that the host has waited for the point, so that all later work in any stream comes after it.
void note_finished(const Clock &point);
// Notes that the current stream's next operation uses these bytes of the card. Fails if another stream's may run at the
// same time and either writes.
void note_access(const void *block, int64_t offset, int64_t bytes, bool is_write);
// libtorch hands a freed block to the default stream's next allocation at once.
void note_release(const void *block);
void note_allocation(const void *block, int64_t bytes);

// stream.cpp

// Called before each kernel and copy.
void launch(std::string_view operation, int64_t microseconds = 10);
// A simulated clock, which only launches advance. Within a graph, each takes one microsecond.
double milliseconds();
// Fails this and every later call, as a driver does after a kernel has faulted.
[[noreturn]] void fail_for_good(const std::string &message);
// The same from the next call on, for a caller that may not throw.
void fail_later(const std::string &message);
// The host waits for the card: for all streams, or until `point`.
void synchronize(std::string_view reason);
void synchronize_until(const Clock &point);
bool is_idle();
// A copy from the card that the host did not wait for arrives at the next synchronisation.
void deliver_later(void *pinned, size_t bytes);
// It also arrives for a copy back to the card that comes after it.
void deliver_for_copy(const void *pinned, size_t bytes);
// A copy to the card that the host did not wait for may read its source until the next synchronisation.
void expect_unchanged(const void *pinned, size_t bytes);
// A later copy from the card in the same stream may overwrite that source, since it runs afterwards.
void allow_overwriting(const void *pinned, size_t bytes);
// libtorch keeps a pinned block from being reused until its copies are done.
void forget_copies(const void *block, size_t bytes);

}  // namespace stand_in
