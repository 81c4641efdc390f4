// The card's memory, and pinned host memory.
//
// One file is mapped twice. Tensors get addresses in the mapping that allows no access, so host code
// that reads one crashes as it would with a real card. The kernels use the other mapping.

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "card.h"
#include "machine.h"

namespace stand_in {
namespace {

constexpr int64_t ADDRESS_SPACE = int64_t(512) << 30, POOL_SPACE = int64_t(32) << 30;
// libtorch's allocator rounds a tensor up to BLOCK bytes, and reserves at least SEGMENT from the driver.
constexpr int64_t BLOCK = 512, SEGMENT = 2 << 20;
// The bytes that a driver takes for each process's context.
constexpr int64_t CONTEXT = 300 << 20;

int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

// First-fit placement within a range of the card's addresses.
class Arena {
 public:
  char *const on_card;

  Arena(void *start, int64_t bytes) : on_card(static_cast<char *>(start)), length(bytes), gaps{{0, bytes}} {}

  bool contains(const void *address) const { return address >= on_card && address < on_card + length; }

  void *take(int64_t bytes) {
    const auto gap = std::find_if(gaps.begin(), gaps.end(), [&](auto &gap) { return gap.second >= bytes; });
    const auto [start, room] = *gap;
    gaps.erase(gap);
    if (room > bytes) gaps[start + bytes] = room - bytes;
    extent = std::max(extent, start + bytes);
    taken[start] = bytes;
    return on_card + start;
  }

  // Returns the block's size.
  int64_t give_back(void *address) {
    const auto block = taken.extract(static_cast<char *>(address) - on_card);
    auto gap = gaps.emplace(block.key(), block.mapped()).first;
    if (gap != gaps.begin() && std::prev(gap)->first + std::prev(gap)->second == gap->first) join_next(--gap);
    if (std::next(gap) != gaps.end() && gap->first + gap->second == std::next(gap)->first) join_next(gap);
    return block.mapped();
  }

  std::pair<const void *, int64_t> block_of(const void *address) const {
    const auto offset = static_cast<const char *>(address) - on_card;
    auto block = taken.upper_bound(offset);
    TORCH_CHECK(block != taken.begin() && (--block, offset < block->first + block->second), "an illegal memory access was encountered");
    return {on_card + block->first, block->second};
  }

  // How far into the range blocks have ever reached.
  int64_t extent = 0;

 private:
  const int64_t length;
  // Both map an offset to a length.
  std::map<int64_t, int64_t> gaps, taken;

  void join_next(std::map<int64_t, int64_t>::iterator gap) { gap->second += gaps.extract(std::next(gap)).mapped(); }
};

struct Mappings {
  char *on_card, *on_host;

  Mappings() {
    const int file = memfd_create("card", MFD_CLOEXEC);
    TORCH_CHECK(file >= 0 && !ftruncate(file, ADDRESS_SPACE), "cannot make the stand-in's memory");
    const auto map = [&](int access) { return static_cast<char *>(mmap(nullptr, ADDRESS_SPACE, access, MAP_SHARED, file, 0)); };
    on_card = map(PROT_NONE), on_host = map(PROT_READ | PROT_WRITE);
  }
};

// Memory that is reserved for one pool cannot serve another.
struct Pool {
  Arena arena;
  int64_t allocated = 0, reserved = 0, graphs = 0;
};

thread_local uint64_t current_pool = 0;

// Like libtorch's caching allocator, this keeps reserved memory until emptyCache is called.
class CardAllocator final : public c10::DeviceAllocator {
 public:
  const Mappings mappings;
  std::mutex mutex;
  // Pool 0 is for all that no graph captures. It holds the others' addresses too.
  std::map<uint64_t, Pool> pools{{0, Pool{{mappings.on_card, ADDRESS_SPACE}}}};

  Pool &pool_of(const void *block) {
    return std::find_if(pools.rbegin(), pools.rend(), [&](auto &pool) { return pool.second.arena.contains(block); })->second;
  }

  c10::DataPtr allocate(size_t wanted) override {
    if (wanted == 0) return {nullptr, device};
    const std::lock_guard lock(mutex);
    const int64_t bytes = round_up(wanted, BLOCK);
    trace("allocation", std::to_string(bytes));
    auto &pool = pools.at(current_pool);
    if (is_chosen_to_fail(++allocations) || !reserve(pool, pool.allocated + bytes)) refuse(bytes);
    allocated.increase(bytes), pool.allocated += bytes;
    void *address = pool.arena.take(bytes);
    note_allocation(address, bytes);
    return {address, address, release, device};
  }

  void copy_data(void *to, const void *from, size_t bytes) const override {
    memcpy(host_address(to), host_address(from), bytes);
  }

  void emptyCache(c10::MempoolId_t) override {
    synchronize("empty-cache");
    const std::lock_guard lock(mutex);
    for (auto entry = pools.begin(); entry != pools.end();) {
      auto &[id, pool] = *entry;
      if (pool.graphs == 0) set_reserved(pool, round_up(pool.allocated, SEGMENT));
      const bool is_unused = id != 0 && pool.graphs == 0 && pool.allocated == 0;
      if (is_unused) pools.at(0).arena.give_back(pool.arena.on_card);
      entry = is_unused ? pools.erase(entry) : std::next(entry);
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    const std::lock_guard lock(mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = allocated, stats.reserved_bytes[0] = reserved, stats.num_ooms = refusals;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    const std::lock_guard lock(mutex);
    trace("query", "memory");
    return {free_bytes(), card_total_bytes()};
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr &, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override { refusals = 0; }
  void resetPeakStats(c10::DeviceIndex) override { allocated.reset_peak(), reserved.reset_peak(); }

 private:
  c10::CachingAllocator::Stat allocated, reserved;
  int64_t allocations = 0, refusals = 0;
  Usage *table = nullptr, *own = nullptr;

  static void release(void *address) {
    auto &self = *static_cast<CardAllocator *>(card_allocator());
    note_freed(address);
    const std::lock_guard lock(self.mutex);
    note_release(address);
    auto &pool = self.pool_of(address);
    const auto bytes = pool.arena.give_back(address);
    self.allocated.decrease(bytes), pool.allocated -= bytes;
  }

  // STAND_IN_FAIL_ALLOCATION is `N`, or `N+` for that one and all after it.
  static bool is_chosen_to_fail(int64_t number) {
    static const char *chosen = getenv("STAND_IN_FAIL_ALLOCATION");
    return chosen && (strchr(chosen, '+') ? number >= atoll(chosen) : number == atoll(chosen));
  }

  int64_t free_bytes() {
    if (!table) open_card();
    return std::max<int64_t>(card_total_bytes() - used_bytes(table), 0);
  }

  void open_card() {
    table = map_usage(visible_card());
    for (own = table;; own++) {
      TORCH_CHECK(own < table + MAX_PROCESSES, "too many processes use the stand-in card");
      const auto previous = own->process;
      if (!is_running(own) && __sync_bool_compare_and_swap(&own->process, previous, getpid())) break;
    }
    own->bytes = CONTEXT;
  }

  bool reserve(Pool &pool, int64_t bytes) {
    if (bytes <= pool.reserved) return true;
    TORCH_CHECK(!lacks("expandable-segments") || allocator_setting("expandable_segments") != "True",
                "CUDA driver error: operation not supported");
    static const auto fraction = allocator_setting("per_process_memory_fraction");
    const auto more = round_up(bytes, SEGMENT) - pool.reserved;
    if (!fraction.empty() && reserved.current + more > std::stod(fraction) * card_total_bytes()) return false;
    // Windows' driver moves what does not fit into host memory, and reports no error.
    if (more > free_bytes() && !lacks("hard-limit")) return false;
    set_reserved(pool, pool.reserved + more);
    return true;
  }

  void set_reserved(Pool &pool, int64_t for_pool) {
    const auto bytes = reserved.current + for_pool - std::exchange(pool.reserved, for_pool);
    if (bytes != reserved.current) trace("usage", std::to_string(CONTEXT + bytes));
    if (bytes > reserved.current) reserved.increase(bytes - reserved.current);
    if (bytes < reserved.current) reserved.decrease(reserved.current - bytes);
    if (own) own->bytes = CONTEXT + bytes;
  }

  [[noreturn]] void refuse(int64_t bytes) {
    refusals++;
    trace("refusal", std::to_string(bytes));
    const char *text = getenv("STAND_IN_FAILURE_TEXT");
    TORCH_CHECK(!text, text);
    C10_THROW_ERROR(OutOfMemoryError, c10::str(is_amd() ? "HIP" : "CUDA", " out of memory. Tried to allocate ",
                                               c10::CachingAllocator::format_size(bytes), "."));
  }
};

struct PinnedAllocator final : c10::Allocator {
  std::mutex mutex;
  std::map<const char *, size_t> blocks;

  c10::DataPtr allocate(size_t bytes) override {
    void *block = aligned_alloc(BLOCK, round_up(bytes + 1, BLOCK));
    const std::lock_guard lock(mutex);
    blocks[static_cast<char *>(block)] = bytes;
    return {block, block, release, c10::kCPU};
  }

  static void release(void *block) {
    auto &self = *static_cast<PinnedAllocator *>(pinned_allocator());
    std::unique_lock lock(self.mutex);
    const auto bytes = self.blocks.extract(static_cast<char *>(block)).mapped();
    lock.unlock();
    forget_copies(block, bytes);
    free(block);
  }

  void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

// Neither allocator is destroyed, since tensors may outlive static objects.
c10::Allocator *card_allocator() {
  static const auto allocator = new CardAllocator();
  return allocator;
}

c10::Allocator *pinned_allocator() {
  static const auto allocator = new PinnedAllocator();
  return allocator;
}

bool is_pinned(const void *address) {
  auto &pinned = *static_cast<PinnedAllocator *>(pinned_allocator());
  const std::lock_guard lock(pinned.mutex);
  const auto after = pinned.blocks.upper_bound(static_cast<const char *>(address));
  return after != pinned.blocks.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

static CardAllocator &card() { return *static_cast<CardAllocator *>(card_allocator()); }

void *host_address(const void *address) {
  const auto offset = static_cast<const char *>(address) - card().mappings.on_card;
  return offset >= 0 && offset < ADDRESS_SPACE ? card().mappings.on_host + offset : nullptr;
}

std::pair<const void *, int64_t> block_of(const void *address) {
  TORCH_CHECK(host_address(address), "a kernel was given a host address");
  const std::lock_guard lock(card().mutex);
  return card().pool_of(address).arena.block_of(address);
}

void hold_pool(uint64_t id) {
  const std::lock_guard lock(card().mutex);
  auto &pools = card().pools;
  TORCH_CHECK(!pools.count(id) || pools.at(id).graphs > 0, "a pool cannot be used again after its last graph");
  if (!pools.count(id)) pools.emplace(id, Pool{{pools.at(0).arena.take(POOL_SPACE), POOL_SPACE}});
  pools.at(id).graphs++;
}

void release_pool(uint64_t id) {
  const std::lock_guard lock(card().mutex);
  card().pools.at(id).graphs--;
}

void allocate_from(uint64_t id) { current_pool = id; }

bool is_in_pool(const void *block) {
  const std::lock_guard lock(card().mutex);
  return &card().pool_of(block) != &card().pools.at(0);
}

void poison_pool(uint64_t id) {
  const std::lock_guard lock(card().mutex);
  const auto &arena = card().pools.at(id).arena;
  if (!skips_arithmetic()) memset(host_address(arena.on_card), 0xff, arena.extent);
}

}  // namespace stand_in

// For the stand-in NCCL. Null if the address is not on the card.
extern "C" void *stand_in_host_address(const void *address) { return stand_in::host_address(address); }
