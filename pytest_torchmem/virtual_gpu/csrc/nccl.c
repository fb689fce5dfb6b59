/* NCCL, for a process that plays one rank. Every other rank holds what this one holds. */
#include "stand_in.h"

#include <nccl.h>
#include <stdlib.h>

#include "nccl_numbers.h"

struct ncclComm {
  int size, rank;
  bool is_local;           /* All ranks are devices of this process, as in nn.DataParallel. */
  const char *unknown_size; /* The call that made it without saying how many ranks it has. */
};

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, 0; }
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { return *id = (ncclUniqueId){{0}}, 0; }
const char *ncclGetLastError(ncclComm_t comm) { return ""; }

/* Communicators. A real one holds buffers outside torch's allocator, sized by the network. */

static ncclResult_t create(ncclComm_t *comm, struct ncclComm value) {
  vgpu_report("ncclCommInitRank");
  if (!(*comm = malloc(sizeof **comm))) return ncclSystemError;
  return **comm = value, 0;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  return create(comm, (struct ncclComm){.size = size, .rank = rank});
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  return create(comm, (struct ncclComm){.size = size, .rank = rank});
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config) {
  return create(comm, (struct ncclComm){.size = size, .rank = rank});
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices) {
  ncclResult_t status = 0;
  for (int rank = 0; rank < size && !status; rank++)
    status = create(comms + rank, (struct ncclComm){.size = size, .rank = rank, .is_local = true});
  return status;
}

/* Only the other ranks know whether they chose this colour. One rank overflows no buffer. */
ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t *comm,
                           ncclConfig_t *config) {
  if (colour == NCCL_SPLIT_NOCOLOR) return *comm = NULL, 0;
  return create(comm, (struct ncclComm){.size = 1, .unknown_size = __func__});
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return free(comm), 0; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return free(comm), 0; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = 0; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, 0; }

static int size_of(ncclComm_t comm) {
  if (comm->unknown_size) vgpu_report(comm->unknown_size);
  return comm->size;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return *size = size_of(comm), 0; }

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *start, size_t size, void **handle) {
  return *handle = start, 0;
}

ncclResult_t ncclMemAlloc(void **start, size_t size) {
  return vgpu_allocate(start, size, DEVICE) ? ncclUnhandledCudaError : 0;
}

ncclResult_t ncclMemFree(void *start) { return vgpu_free(start) ? ncclInvalidArgument : 0; }

/* Groups. A later call of a group may need the buffer of an earlier one. */

static __thread int group_depth;
static __thread struct {
  void *start;
  size_t size;
} earlier;

ncclResult_t ncclGroupStart(void) { return group_depth++, 0; }

ncclResult_t ncclGroupEnd(void) {
  if (group_depth && !--group_depth) earlier.start = NULL;
  return 0;
}

static void remember(const void *start, size_t size) {
  if (group_depth) earlier.start = (void *)start, earlier.size = size;
}

static void *recall(size_t size) { return earlier.size == size ? earlier.start : NULL; }

/* Code may take a size from what it receives, so that is never left as it was. */
static void receive(void *to, size_t size, const char *name) {
  if (recall(size)) vgpu_copy(to, recall(size), size);
  else vgpu_fill(to, 0, size), vgpu_report(name);
}

/* Reductions */

#define FACTORS 1024 /* torch destroys a factor right after its collective. */
static long double factors[FACTORS];

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  size_t slot = vgpu_new_handle() % FACTORS;
  factors[slot] = load(factor, 0, type);
  return *op = ncclNumOps + slot, 0;
}

static void reduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                   int ranks) {
  vgpu_copy(to, from, count * width(type));
  bool keeps_value = op == ncclMin || op == ncclMax || op == ncclAvg;
  if (keeps_value || !vgpu_is_copied(count * width(type))) return;
  long double factor = op >= ncclNumOps ? ranks * factors[op - ncclNumOps] : ranks;
  for (size_t i = 0; i < count; i++) {
    long double value = load(to, i, type);
    if (value) store(to, i, type, op == ncclProd ? powl(value, ranks) : value * factor);
  }
}

/* Devices of one process hold different values, which only nn.DataParallel's collectives follow. */
static int ranks_alike(ncclComm_t comm, const char *name) {
  if (comm->is_local) vgpu_report(name);
  return size_of(comm);
}

#define ON_STREAM ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ON_STREAM) {
  return reduce(from, to, count, type, op, ranks_alike(comm, __func__)), 0;
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ON_STREAM) {
  const char *share = (const char *)from + comm->rank * count * width(type);
  return reduce(share, to, count, type, op, ranks_alike(comm, __func__)), 0;
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ON_STREAM) {
  size_t size = count * width(type);
  if (comm->rank == root) {
    reduce(from, to, count, type, op, comm->is_local ? 1 : size_of(comm));
    remember(to, size);
  } else if (comm->is_local && (op != ncclSum || !recall(size))) {
    vgpu_report(__func__);
  } else if (comm->is_local && vgpu_is_copied(size)) {
    for (size_t i = 0; i < count; i++)
      store(earlier.start, i, type, load(earlier.start, i, type) + load(from, i, type));
  }
  return 0;
}

/* Copies */

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ON_STREAM) {
  size_t size = count * width(type);
  if (comm->rank == root) vgpu_copy(to, from, size), remember(to, size);
  else if (comm->is_local) receive(to, size, __func__);
  else vgpu_report(__func__); /* The buffer stays, though it may only be a place for the root's. */
  return 0;
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ON_STREAM) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ON_STREAM) {
  size_t size = count * width(type), ranks = ranks_alike(comm, __func__);
  for (size_t rank = 0; rank < ranks && vgpu_is_copied(ranks * size); rank++)
    vgpu_copy((char *)to + rank * size, from, size);
  return 0;
}

/* Each peer sends what it is sent, so the sizes of an all-to-all agree with its splits. */
ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ON_STREAM) {
  return remember(from, count * width(type)), 0;
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ON_STREAM) {
  return receive(to, count * width(type), __func__), 0;
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type,
                          ON_STREAM) {
  return vgpu_copy(to, from, ranks_alike(comm, __func__) * count * width(type)), 0;
}

ncclResult_t ncclGather(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                        ON_STREAM) {
  return comm->rank == root ? ncclAllGather(from, to, count, type, comm, stream) : 0;
}
