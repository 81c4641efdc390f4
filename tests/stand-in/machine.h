// The simulated machine's cards, and the memory that each process holds on them. The driver and the
// libtorch back end share this through files in the folder that STAND_IN_MACHINE names.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { NVIDIA_CARDS = 2, AMD_CARD = 2, CARDS = 3, MAX_PROCESSES = 256 };

// The AMD card's UUID repeats the `unique_id` that `run` writes into the KFD topology.
static const struct {
  const char *id, *uuid;
} cards[CARDS] = {
    {"nvidia-0", "GPU-5afe0000-0000-0000-0000-000000000000"},
    {"nvidia-1", "GPU-5afe1111-0000-0000-0000-000000000000"},
    {"amd-0", "GPU-0000000000000a3d"},
};

typedef struct {
  int64_t process, bytes;
} Usage;

static inline int64_t card_total_bytes(void) {
  const char *mebibytes = getenv("STAND_IN_MEMORY_MIB");
  return (mebibytes ? atoll(mebibytes) : 8192) << 20;
}

// One entry for each process that has opened the card. The caller unmaps it.
static inline Usage *map_usage(int card) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s.usage", getenv("STAND_IN_MACHINE"), cards[card].id);
  const int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, MAX_PROCESSES * sizeof(Usage))) perror(path), abort();
  void *table = mmap(NULL, MAX_PROCESSES * sizeof(Usage), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return (Usage *)table;
}

static inline int is_running(const Usage *entry) { return entry->process && !kill(entry->process, 0); }

static inline int64_t used_bytes(const Usage *table) {
  int64_t used = 0;
  for (int at = 0; at < MAX_PROCESSES; at++) used += is_running(&table[at]) ? table[at].bytes : 0;
  return used;
}
