// Stands in for NCCL on host memory. It is compiled against the real nccl.h. Ranks meet in files in
// the library's own folder, where a test can also leave `fail-init`, `fail-reduce` or `hang`, and
// read in `calls` what was done. As in the real one, a call that has lost a rank never ends.
#define _GNU_SOURCE
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

struct ncclComm {
  ncclUniqueId id;
  int ranks, rank, call, root, is_pending;
  ncclResult_t error;
  float *to;
  size_t count;
};

static void note(const char *call) {
  FILE *calls = fopen(FOLDER "/calls", "a");
  fprintf(calls, "%s\n", call);
  fclose(calls);
}

static char *place(ncclComm_t comm, int call, int rank, char *path) {
  sprintf(path, FOLDER "/%s-%d-%d", comm->id.internal, call, rank);
  return path;
}

static ncclResult_t begin(ncclComm_t comm, const void *from, void *to, size_t count, int root) {
  char draft[4096], path[4096];
  if (comm->is_pending) return ncclInvalidUsage;
  // Whoever is in this call has read all of the one before the last.
  unlink(place(comm, ++comm->call - 2, comm->rank, path));
  FILE *file = fopen(place(comm, -1, comm->rank, draft), "w");
  fwrite(from, sizeof(float), count, file);
  fclose(file);
  rename(draft, place(comm, comm->call, comm->rank, path));
  comm->to = to, comm->count = count, comm->root = root, comm->is_pending = 1;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  char path[4096];
  *state = comm->error ? comm->error : comm->is_pending ? ncclInProgress : ncclSuccess;
  if (*state != ncclInProgress || !access(FOLDER "/hang", F_OK)) return ncclSuccess;
  for (int rank = 0; rank < comm->ranks; rank++)
    if (access(place(comm, comm->call, rank, path), F_OK)) return ncclSuccess;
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
  if (rank == 1 && !access(FOLDER "/fail-init", F_OK)) comm->error = ncclSystemError;
  return comm->error ? ncclInProgress : begin(comm, "", NULL, 0, -1);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32 || op != ncclSum || stream) return ncclInvalidArgument;
  note("reduce");
  if (comm->rank == 1 && !access(FOLDER "/fail-reduce", F_OK)) comm->error = ncclRemoteError;
  return comm->error ? ncclInProgress : begin(comm, from, to, count, -1);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32 || stream) return ncclInvalidArgument;
  note("broadcast");
  return begin(comm, from, to, count, root);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  note(comm->is_pending ? "abort in mid-call" : "abort");
  free(comm);
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error" : "unhandled system error";
}
