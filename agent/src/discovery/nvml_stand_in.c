/* Stands in for libnvidia-ml.so.1 in tests: a T4, a card that has dropped off the bus, and an RTX 3060.
   With MIG defined, the last is an A100 with two slices. */
#include <stdio.h>

#define MIB (1024ULL * 1024)
enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, GPU_IS_LOST = 15 };

typedef struct {
  const char *name, *uuid;
  int major, minor;
  unsigned long long total, reserved, used;
} Card;

typedef struct {
  unsigned version;
  unsigned long long total, reserved, free, used;
} Memory;

static Card cards[] = {
    {"Tesla T4", "GPU-aaaa1111-0000", 7, 5, 15360 * MIB, 388 * MIB, 1032 * MIB},
    {0},
#ifndef MIG
    {"NVIDIA GeForce RTX 3060", "GPU-bbbb2222-0000", 8, 6, 12288 * MIB, 368 * MIB, 114 * MIB},
};
#else
    {"NVIDIA A100", "GPU-cccc3333-0000", 8, 0, 40960 * MIB, 0, 0},
};

static Card slices[] = {
    {"NVIDIA A100 MIG 3g.20gb", "MIG-dddd4444-0000", 0, 0, 19968 * MIB, 0, 37 * MIB},
    {0},
    {"NVIDIA A100 MIG 2g.10gb", "MIG-eeee5555-0000", 0, 0, 9856 * MIB, 0, 25 * MIB},
};

int nvmlDeviceGetMigMode(Card *card, unsigned *current, unsigned *pending) {
  return *current = *pending = 1, card == &cards[2] ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Card *card, unsigned *count) { return *count = 3, SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned index, Card **slice) {
  return *slice = &slices[index], slices[index].name ? SUCCESS : NOT_FOUND;
}
#endif

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "535.54.03"), SUCCESS; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12020, SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 12020, SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 3, SUCCESS; }
int nvmlDeviceGetName(Card *card, char *text, unsigned size) { return snprintf(text, size, "%s", card->name), SUCCESS; }
int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) { return snprintf(text, size, "%s", card->uuid), SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
  *card = &cards[index];
  return cards[index].name ? SUCCESS : GPU_IS_LOST;
}

int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) {
  *major = card->major;
  *minor = card->minor;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Card *card, Memory *memory) {
  *memory = (Memory){memory->version, card->total, card->reserved, card->total - card->reserved - card->used, card->used};
  return SUCCESS;
}
