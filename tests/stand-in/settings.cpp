// What the environment says about this process's card.

#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "card.h"
#include "machine.h"

namespace stand_in {
namespace {

std::vector<std::string> list_in(const char *variable) {
  const char *text = getenv(variable);
  std::istringstream stream(text ? text : "");
  std::vector<std::string> entries;
  for (std::string entry; std::getline(stream, entry, ',');) entries.push_back(entry);
  return entries;
}

}  // namespace

bool is_amd() {
  Dl_info own;
  dladdr(reinterpret_cast<void *>(&list_in), &own);
  return strstr(own.dli_fname, "libtorch_hip");
}

int visible_card() {
  const char *variable = is_amd() ? "ROCR_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
  const int first = is_amd() ? AMD_CARD : 0, end = is_amd() ? CARDS : NVIDIA_CARDS;
  if (!getenv(variable)) return first;
  const auto entries = list_in(variable);
  for (int card = first; card < end && !entries.empty(); card++)
    if (entries[0] == cards[card].uuid || entries[0] == std::to_string(card - first)) return card;
  return -1;
}

bool lacks(std::string_view feature) {
  static const auto features = list_in("STAND_IN_LACKS");
  return std::find(features.begin(), features.end(), feature) != features.end();
}

bool skips_arithmetic() {
  static const bool skips = [] {
    std::ifstream arguments("/proc/self/cmdline");
    for (std::string argument; std::getline(arguments, argument, '\0');)
      if (argument == "serve") return getenv("STAND_IN_SKIP_ARITHMETIC") != nullptr;
    return false;
  }();
  return skips;
}

std::string allocator_setting(std::string_view key) {
  // The first that is set hides the others (c10/cuda/CUDAAllocatorConfig.h).
  const char *variable = getenv("PYTORCH_CUDA_ALLOC_CONF")                ? "PYTORCH_CUDA_ALLOC_CONF"
                         : is_amd() && getenv("PYTORCH_HIP_ALLOC_CONF") ? "PYTORCH_HIP_ALLOC_CONF"
                                                                          : "PYTORCH_ALLOC_CONF";
  std::string value;
  for (const auto &entry : list_in(variable))
    if (entry.substr(0, entry.find(':')) == key) value = entry.substr(key.size() + 1);
  return value;
}

void trace(std::string_view event, std::string_view detail) {
  static const int file = [] {
    const char *folder = getenv("STAND_IN_TRACE");
    if (!folder) return -1;
    const auto path = c10::str(folder, "/", cards[visible_card()].id, ".", getpid());
    const int opened = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    TORCH_CHECK(opened >= 0, "cannot write ", path, "; STAND_IN_TRACE must name a folder");
    return opened;
  }();
  // Unbuffered, because a trainer exits without flushing.
  if (file >= 0) dprintf(file, "%.*s %.*s\n", int(event.size()), event.data(), int(detail.size()), detail.data());
}

}  // namespace stand_in
