// Stands in for NCCL and RCCL, and is compiled against the real nccl.h. Ranks meet in files in one folder,
// where a test can also leave `fail-init`, `fail-reduce`, `hang` or `hang-abort`, and read in `calls` what
// was done. As in the real one, a call that has lost a rank never ends.
//
// With ON_CARD it takes only the stand-in card's memory, and a collective blocks that card's stream.
// Otherwise it takes host memory, and the folder is FOLDER.
#define _GNU_SOURCE
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#ifdef ON_CARD
#define FOLDER getenv("STAND_IN_NCCL")
void *stand_in_host_address(const void *address);
void stand_in_enqueue(int (*poll)(void *), void *communicator);
#else
#define stand_in_host_address(address) (address)
#endif

struct ncclComm {
  ncclUniqueId id;
  int ranks, rank, call, root, is_pending, is_on_stream;
  ncclResult_t error;
  float *to;
  size_t count;
};

static int is_set(const char *fault) {
  char path[4096];
  sprintf(path, "%s/%s", FOLDER, fault);
  return !access(path, F_OK);
}

static void note(const char *call) {
  char path[4096];
  sprintf(path, "%s/calls", FOLDER);
  FILE *calls = fopen(path, "a");
  fprintf(calls, "%s\n", call);
  fclose(calls);
}

static char *place(ncclComm_t comm, int call, int rank, char *path) {
  sprintf(path, "%s/%s-%d-%d", FOLDER, comm->id.internal, call, rank);
  return path;
}

static ncclResult_t begin(ncclComm_t comm, const void *from, void *to, size_t count, int root) {
  char draft[4096], path[4096];
  if (comm->is_pending) return ncclInvalidUsage;
  // Every rank has finished reading the call before the previous one, so its file can go.
  unlink(place(comm, ++comm->call - 2, comm->rank, path));
  FILE *file = fopen(place(comm, -1, comm->rank, draft), "w");
  fwrite(from, sizeof(float), count, file);
  fclose(file);
  rename(draft, place(comm, comm->call, comm->rank, path));
  comm->to = to, comm->count = count, comm->root = root, comm->is_pending = 1;
  return ncclInProgress;
}

// Finishes the pending call if every rank has begun it, and says whether it has.
static int finish(void *communicator) {
  char path[4096];
  ncclComm_t comm = communicator;
  if (is_set("hang")) return 0;
  for (int rank = 0; rank < comm->ranks; rank++)
    if (access(place(comm, comm->call, rank, path), F_OK)) return 0;
  float *part = malloc(sizeof(float) * comm->count + 1);
  for (size_t at = 0; at < comm->count; at++) comm->to[at] = 0;
  for (int rank = 0; rank < comm->ranks; rank++) {
    FILE *file = fopen(place(comm, comm->call, rank, path), "r");
    if (fread(part, sizeof(float), comm->count, file) != comm->count) comm->error = ncclInvalidArgument;
    fclose(file);
    for (size_t at = 0; at < comm->count && (comm->root < 0 || comm->root == rank); at++)
      comm->to[at] = comm->root < 0 ? comm->to[at] + part[at] : part[at];
  }
  free(part);
  comm->is_pending = 0;
  return 1;
}

static ncclResult_t enqueue(ncclComm_t comm, const void *from, void *to, size_t count, int root) {
  from = stand_in_host_address(from), to = stand_in_host_address(to);
  if (!from || !to) return ncclInvalidArgument;
  const ncclResult_t result = begin(comm, from, to, count, root);
#ifdef ON_CARD
  comm->is_on_stream = 1;
  if (result == ncclInProgress) stand_in_enqueue(finish, comm);
#endif
  return result;
}

// A call that is on the card's stream counts as done here, as in the real library.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  *state = comm->error ? comm->error : comm->is_pending && !comm->is_on_stream ? ncclInProgress : ncclSuccess;
  if (*state == ncclInProgress) finish(comm);
  return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) {
  *version = VERSION;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  unsigned long random;
  if (getrandom(&random, sizeof random, 0) < 0) return ncclSystemError;
  // The last byte shows whether all of an id has arrived.
  memset(id, 7, sizeof *id);
  sprintf(id->internal, "%lx", random);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  if (config->magic != initial.magic || config->blocking || id.internal[NCCL_UNIQUE_ID_BYTES - 1] != 7)
    return ncclInvalidArgument;
  note("init");
  ncclComm_t comm = *out = calloc(1, sizeof *comm);
  comm->id = id, comm->ranks = ranks, comm->rank = rank;
  if (rank == 1 && is_set("fail-init")) comm->error = ncclSystemError;
  return comm->error ? ncclInProgress : begin(comm, "", NULL, 0, -1);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32 || op != ncclSum || stream) return ncclInvalidArgument;
  note("reduce");
  if (comm->rank == 1 && is_set("fail-reduce")) comm->error = ncclRemoteError;
  return comm->error ? ncclInProgress : enqueue(comm, from, to, count, -1);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32 || stream) return ncclInvalidArgument;
  note("broadcast");
  return enqueue(comm, from, to, count, root);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  note(comm->is_pending ? "abort in mid-call" : "abort");
  while (is_set("hang-abort")) sleep(1);
#ifdef ON_CARD
  stand_in_enqueue(NULL, NULL);
#endif
  free(comm);
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error" : "unhandled system error";
}
