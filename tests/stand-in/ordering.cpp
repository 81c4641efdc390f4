// The order between streams. Every operation runs at once here, so a missing wait would go unnoticed. Instead, two uses
// of the same memory are an error unless events order them, which makes a race fail every time.

#include <mutex>
#include <unordered_map>

#include "card.h"

namespace stand_in {
namespace {

struct Access {
  c10::StreamId stream;
  int64_t operation, begin, end;
  bool is_write;
};

std::mutex mutex;
std::array<Clock, std::tuple_size_v<Clock>> clocks{};
// Never destroyed, since tensors may outlive static objects.
auto &accesses = *new std::unordered_map<const void *, std::vector<Access>>();

void advance(Clock &clock, const Clock &point) {
  for (size_t stream = 0; stream < clock.size(); stream++) clock[stream] = std::max(clock[stream], point[stream]);
}

}  // namespace

c10::StreamId &current_stream() {
  thread_local c10::StreamId stream = 0;
  return stream;
}

// Like libtorch's pool, this hands out 32 streams in turn.
c10::StreamId next_pooled_stream() {
  TORCH_CHECK(!lacks("streams"), "CUDA error: operation not supported");
  static std::atomic<c10::StreamId> count = 0;
  return 1 + count++ % (clocks.size() - 1);
}

Clock now(c10::StreamId stream) {
  const std::lock_guard lock(mutex);
  return clocks[stream];
}

void wait_in_stream(c10::StreamId stream, const Clock &point) {
  const std::lock_guard lock(mutex);
  advance(clocks[stream], point);
}

void note_finished(const Clock &point) {
  const std::lock_guard lock(mutex);
  for (auto &clock : clocks) advance(clock, point);
}

void note_access(const void *block, int64_t offset, int64_t bytes, bool is_write) {
  const std::lock_guard lock(mutex);
  auto &clock = clocks[current_stream()];
  const Access access{current_stream(), ++clock[current_stream()], offset, offset + bytes, is_write};
  auto &earlier = accesses[block];
  for (const auto &other : earlier) {
    const bool overlaps = other.begin < access.end && access.begin < other.end;
    if (!overlaps || !(is_write || other.is_write) || other.operation <= clock[other.stream]) continue;
    fail_for_good(access.stream == 0 ? "a kernel uses memory before another stream's copy of it has ended"
                                     : "a copy in another stream may run before a kernel that uses the same memory has ended");
  }
  const auto is_superseded = [&](const Access &other) {
    return access.begin <= other.begin && other.end <= access.end && (is_write || (other.stream == access.stream && !other.is_write));
  };
  earlier.erase(std::remove_if(earlier.begin(), earlier.end(), is_superseded), earlier.end());
  earlier.push_back(access);
}

void note_release(const void *block) {
  const std::lock_guard lock(mutex);
  for (const auto &access : accesses[block])
    if (access.operation > clocks[0][access.stream]) fail_later("memory was freed before another stream's copy of it had ended");
  accesses.erase(block);
}

// The default stream may still have kernels queued for the block's previous tensor.
void note_allocation(const void *block, int64_t bytes) {
  const std::lock_guard lock(mutex);
  accesses[block] = {{0, ++clocks[0][0], 0, bytes, true}};
}

}  // namespace stand_in
