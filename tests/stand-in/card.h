// A stand-in for libtorch_cuda.so and libtorch_hip.so. It registers a device under libtorch's CUDA key
// and runs the CPU's kernels for it. docs/gpu-checks.md lists its settings and its limits.
#pragma once

#include <c10/core/Allocator.h>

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

// stream.cpp

// Called before each kernel and copy.
void launch(std::string_view operation);
// Fails this and every later call, as a driver does after a kernel has faulted.
[[noreturn]] void fail_for_good(const std::string &message);
void synchronize(std::string_view reason);
bool is_idle();
// A copy from the card that the host did not wait for arrives at the next synchronisation.
void deliver_later(void *pinned, size_t bytes);
// A copy to the card that the host did not wait for may read its source until the next synchronisation.
void expect_unchanged(const void *pinned, size_t bytes);
// libtorch keeps a pinned block from being reused until its copies are done.
void forget_copies(const void *block, size_t bytes);

}  // namespace stand_in
