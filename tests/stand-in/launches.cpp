// The driver's functions for kernels that were compiled at run time. A CPU cannot run a compiler's output, so this file
// compiles the trainer's source itself, and runs a kernel from that if the output has one of the same name.

#include <elf.h>

#include <cmath>
#include <cstring>
#include <map>

#include "card.h"

namespace {

namespace source {

struct {
  unsigned x;
} blockIdx;

// Alternating the order of threads exposes one that reads what another writes in the same phase.
template <class Work>
void each_thread(Work work) {
  for (int thread = 0; thread < 256; thread++) work(blockIdx.x % 2 ? 255 - thread : thread);
}

void __syncthreads() {}
float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

#define ON_HOST
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define KERNEL(name, ...) {#name, __VA_ARGS__},
#include "../../trainer/src/fused/kernels.cu"

const std::map<std::string, void (*)(const Arguments &)> kernels{KERNELS(Fp32) KERNELS(Bf16) KERNELS(Fp16)};

}  // namespace source

using namespace stand_in;
using Kernel = decltype(source::kernels)::value_type;

constexpr int INVALID_VALUE = 1, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700;

void run(const Kernel &kernel, unsigned blocks, source::Arguments arguments) {
  launch(kernel.first, lacks("fast-kernels") ? 100 : 1);
  const auto translate = [&](auto &address, bool is_write) {
    if (!address) return;
    // A graph's own tensors are freed by the time that it is replayed.
    if (!is_replaying()) {
      const auto [block, bytes] = block_of(address);
      is_capturing() ? note_captured_use(block, bytes, is_write) : note_access(block, 0, bytes, is_write);
    }
    address = static_cast<std::remove_reference_t<decltype(address)>>(host_address(address));
  };
  for (auto *address : {&arguments.input, &arguments.gradient, &arguments.gain, &arguments.bias}) translate(*address, false);
  translate(arguments.sums, false), translate(arguments.moments, true), translate(arguments.output, true);
  if (lacks("correct-kernels")) blocks--;
  for (source::blockIdx.x = 0; source::blockIdx.x < blocks && !skips_arithmetic(); source::blockIdx.x++) kernel.second(arguments);
}

}  // namespace

extern "C" {

int stand_in_load_module(const void **module, const void *code) { return *module = code, 0; }

// NVRTC's output is an ELF file, whose table of sections comes after its names.
int stand_in_get_function(const Kernel **function, const void *module, const char *name) {
  const auto bytes = is_amd() ? strlen(static_cast<const char *>(module)) : static_cast<const Elf64_Ehdr *>(module)->e_shoff;
  const char *wanted = is_amd() ? strrchr(name, '_') + 1 : name;
  const auto kernel = source::kernels.find(name);
  if (kernel == source::kernels.end() || !memmem(module, bytes, wanted, strlen(wanted))) return NOT_FOUND;
  return *function = &*kernel, 0;
}

int stand_in_launch(const Kernel *kernel, unsigned blocks, unsigned threads, void *stream, const source::Arguments *arguments) try {
  if (blocks == 0 || threads != source::THREADS || reinterpret_cast<c10::StreamId>(stream) != current_stream()) return INVALID_VALUE;
  if (is_capturing()) record([=, arguments = *arguments] { run(*kernel, blocks, arguments); });
  return run(*kernel, blocks, *arguments), 0;
} catch (const c10::Error &error) {
  return fail_later(error.msg()), ILLEGAL_ADDRESS;
}
}
