// The drivers, as an agent sees them. It is preloaded under NVML's name, so opening NVML finds it, and
// it redirects the paths of AMD's kernel driver into STAND_IN_MACHINE.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

#include "machine.h"

static int64_t card_used_bytes(int card) {
  Usage *table = map_usage(card);
  const int64_t used = used_bytes(table);
  munmap(table, MAX_PROCESSES * sizeof(Usage));
  return used;
}

// NVML. A handle is the card's position plus one.

typedef struct {
  unsigned version;
  unsigned long long total, reserved, free, used;
} Memory;

int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.65.06"), 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 13000, 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = NVIDIA_CARDS, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) { return *handle = index + 1, 0; }
int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) { return *major = 8, *minor = 6, 0; }
int nvmlDeviceGetName(intptr_t handle, char *text, unsigned size) { return snprintf(text, size, "NVIDIA stand-in"), 0; }

int nvmlDeviceGetUUID(intptr_t handle, char *text, unsigned size) {
  return snprintf(text, size, "%s", cards[handle - 1].uuid), 0;
}

int nvmlDeviceGetMemoryInfo_v2(intptr_t handle, Memory *memory) {
  const int64_t total = card_total_bytes(), used = card_used_bytes(handle - 1);
  *memory = (Memory){memory->version, total, 0, total - used, used};
  return 0;
}

// sysfs and /dev, through the three calls that Rust's standard library uses for them.

static const char *redirect(const char *path, char buffer[4096]) {
  static const char *const prefixes[] = {"/sys/class/kfd", "/sys/class/drm", "/dev/kfd", "/dev/dri"};
  for (size_t at = 0; path && at < sizeof prefixes / sizeof *prefixes; at++)
    if (!strncmp(path, prefixes[at], strlen(prefixes[at])))
      return snprintf(buffer, 4096, "%s%s", getenv("STAND_IN_MACHINE"), path), buffer;
  return path;
}

static int file_with(int64_t number) {
  const int file = memfd_create("sysfs", MFD_CLOEXEC);
  dprintf(file, "%ld\n", number);
  lseek(file, 0, SEEK_SET);
  return file;
}

// STAND_IN_RAM_MIB: a machine of that size, of which other programs use 4 GiB.
static int memory_info(int64_t mebibytes) {
  const int file = memfd_create("meminfo", MFD_CLOEXEC);
  dprintf(file, "MemTotal: %ld kB\nMemFree: 0 kB\nMemAvailable: %ld kB\n", mebibytes << 10, (mebibytes - 4096) << 10);
  lseek(file, 0, SEEK_SET);
  return file;
}

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

int open64(const char *path, int flags, ...) {
  char buffer[4096];
  const char *redirected = redirect(path, buffer);
  if (redirected != path && strstr(path, "/mem_info_vram_total")) return file_with(card_total_bytes());
  if (redirected != path && strstr(path, "/mem_info_vram_used")) return file_with(card_used_bytes(AMD_CARD));
  const char *ram = getenv("STAND_IN_RAM_MIB");
  if (ram && !strcmp(path, "/proc/meminfo")) return memory_info(atoll(ram));
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  return REAL(open64)(redirected, flags, mode);
}

DIR *opendir(const char *path) {
  char buffer[4096];
  return REAL(opendir)(redirect(path, buffer));
}

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status) {
  char buffer[4096];
  return REAL(statx)(folder, redirect(path, buffer), flags, mask, status);
}
