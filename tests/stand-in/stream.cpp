// The card's work, as the host sees it. Kernels finish at once, but copies through pinned memory and collectives keep
// the order of a real stream, so code that forgets to wait for them gets wrong values or an error.

#include <unistd.h>

#include <cstring>
#include <mutex>

#include "card.h"

namespace stand_in {
namespace {

struct Copy {
  char *pinned;
  std::string bytes;
  bool is_to_host;
  c10::StreamId stream = current_stream();
  int64_t operation = now(stream)[stream];
};

std::mutex mutex;
std::vector<Copy> copies;
std::string sticky_error;
bool has_work = false;
std::atomic<int64_t> microseconds;
// The collective at the head of the stream: a function that says whether it has finished.
std::atomic<int (*)(void *)> poll_collective;
void *communicator;

bool collective_is_running() {
  const auto poll = poll_collective.load();
  if (poll && poll(communicator)) poll_collective = nullptr;
  return poll_collective;
}

void wait_for_collective() {
  TORCH_CHECK(sticky_error.empty(), sticky_error);
  while (collective_is_running()) usleep(200);
}

}  // namespace

void launch(std::string_view operation, int64_t duration) {
  if (is_capturing()) return;
  wait_for_collective();
  if (!is_replaying()) trace("operation", operation);
  microseconds += is_replaying() && !lacks("fast-graphs") ? 1 : duration;
  has_work = true;
}

double milliseconds() { return microseconds / 1000.0; }

void fail_later(const std::string &message) { sticky_error = c10::str(is_amd() ? "HIP" : "CUDA", " error: ", message); }

void fail_for_good(const std::string &message) {
  fail_later(message);
  C10_THROW_ERROR(Error, sticky_error);
}

void synchronize(std::string_view reason) {
  Clock everything;
  for (size_t stream = 0; stream < everything.size(); stream++) everything[stream] = now(stream)[stream];
  // Only `device` and `empty-cache` wait for other streams.
  synchronize_until(reason == "device" || reason == "empty-cache" ? everything : now(current_stream()));
  trace("synchronisation", reason);
  has_work = false;
}

void synchronize_until(const Clock &point) {
  refuse_in_capture("a synchronisation");
  wait_for_collective();
  note_finished(point);
  const std::lock_guard lock(mutex);
  for (auto &copy : std::exchange(copies, {})) {
    if (copy.operation > point[copy.stream]) {
      copies.push_back(std::move(copy));
    } else if (copy.is_to_host) {
      memcpy(copy.pinned, copy.bytes.data(), copy.bytes.size());
    } else if (memcmp(copy.pinned, copy.bytes.data(), copy.bytes.size())) {
      fail_for_good("the host changed pinned memory while the card was copying from it");
    }
  }
}

// Polling until the stream is idle is a wait like any other.
bool is_idle() {
  if (collective_is_running()) return false;
  if (has_work) synchronize("poll");
  return true;
}

void deliver_later(void *pinned, size_t bytes) {
  const std::lock_guard lock(mutex);
  copies.push_back({static_cast<char *>(pinned), std::string(static_cast<char *>(pinned), bytes), true});
  memset(pinned, 0xff, bytes);
}

void deliver_for_copy(const void *pinned, size_t bytes) {
  const auto clock = now(current_stream());
  const std::lock_guard lock(mutex);
  const auto start = static_cast<const char *>(pinned);
  for (const auto &copy : copies)
    if (copy.is_to_host && copy.pinned < start + bytes && start < copy.pinned + copy.bytes.size() && copy.operation <= clock[copy.stream])
      memcpy(copy.pinned, copy.bytes.data(), copy.bytes.size());
}

void expect_unchanged(const void *pinned, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto start = const_cast<char *>(static_cast<const char *>(pinned));
  copies.push_back({start, std::string(start, bytes), false});
}

void allow_overwriting(const void *pinned, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto start = static_cast<const char *>(pinned);
  const auto has_read = [&](const Copy &copy) {
    const bool overlaps = copy.pinned < start + bytes && start < copy.pinned + copy.bytes.size();
    return overlaps && !copy.is_to_host && copy.stream == current_stream() && !memcmp(copy.pinned, copy.bytes.data(), copy.bytes.size());
  };
  copies.erase(std::remove_if(copies.begin(), copies.end(), has_read), copies.end());
}

void forget_copies(const void *block, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto start = static_cast<const char *>(block);
  const auto is_within = [&](const Copy &copy) { return copy.pinned >= start && copy.pinned < start + bytes; };
  copies.erase(std::remove_if(copies.begin(), copies.end(), is_within), copies.end());
}

}  // namespace stand_in

// For the stand-in NCCL. Nothing else runs until `poll(communicator)` is true, or this is called with null.
extern "C" void stand_in_enqueue(int (*poll)(void *), void *communicator) {
  if (poll) stand_in::launch("collective");
  stand_in::communicator = communicator;
  stand_in::poll_collective = poll;
}
