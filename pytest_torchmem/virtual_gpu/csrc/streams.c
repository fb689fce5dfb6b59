/* Streams, events and graphs. Work is over at once, so only capture has any state. */
#include "stand_in.h"

#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>

/* A capture is known by its number, which is also its graph's handle. 0 is none. */
struct CUstream_st {
  size_t capture;
  int priority;
  struct CUstream_st *next;
};

struct CUevent_st {
  size_t capture;
};

static struct CUstream_st *streams;

/* 0, 1 and 2 name the default streams, which cannot be captured. */
static bool is_default(cudaStream_t stream) { return (uintptr_t)stream <= 2; }

static size_t capture_of(cudaStream_t stream) {
  if (is_default(stream)) return 0;
  vgpu_lock();
  size_t capture = stream->capture;
  vgpu_unlock();
  return capture;
}

static bool is_running(size_t capture) {
  bool found = false;
  vgpu_lock();
  for (cudaStream_t one = streams; one && !found; one = one->next)
    found = one->capture && (!capture || one->capture == capture);
  vgpu_unlock();
  return found;
}

static void join(cudaStream_t stream, size_t capture) {
  vgpu_lock();
  stream->capture = capture;
  vgpu_unlock();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  if (!(*stream = malloc(sizeof **stream))) return vgpu_fail(cudaErrorMemoryAllocation);
  vgpu_lock();
  **stream = (struct CUstream_st){0, priority, streams};
  streams = *stream;
  vgpu_unlock();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  vgpu_lock();
  cudaStream_t *link = &streams;
  while (*link && *link != stream) link = &(*link)->next;
  if (*link) *link = stream->next, free(stream);
  vgpu_unlock();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  return *priority = is_default(stream) ? 0 : stream->priority, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return vgpu_fail(capture_of(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaDeviceSynchronize(void) {
  vgpu_open_context(vgpu_current);
  return vgpu_fail(is_running(0) ? cudaErrorStreamCaptureUnsupported : cudaSuccess);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
  return function(data), cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void *data,
                                  unsigned flags) {
  return function(stream, cudaSuccess, data), cudaSuccess;
}

/* Events */

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  *event = calloc(1, sizeof **event);
  return vgpu_fail(*event ? cudaSuccess : cudaErrorMemoryAllocation);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return event->capture = capture_of(stream), cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, flags & cudaEventRecordExternal ? NULL : stream);
}

/* A stream that waits for a captured event joins the capture. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (event && event->capture && !is_default(stream) && is_running(event->capture))
    join(stream, event->capture);
  return cudaSuccess;
}

/* Constant, so that autotuners choose alike in every run, and not 0, which they divide by. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = 1, cudaSuccess;
}

/* Graphs */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (is_default(stream)) return vgpu_fail(cudaErrorStreamCaptureUnsupported);
  if (capture_of(stream)) return vgpu_fail(cudaErrorIllegalState);
  return join(stream, vgpu_new_handle()), cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  size_t capture = capture_of(stream);
  *graph = (cudaGraph_t)capture;
  vgpu_lock();
  for (cudaStream_t one = streams; one; one = one->next)
    if (one->capture == capture) one->capture = 0;
  vgpu_unlock();
  return vgpu_fail(capture ? cudaSuccess : cudaErrorIllegalState);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *dependency_count) {
  if (id) *id = capture_of(stream);
  if (graph) *graph = (cudaGraph_t)capture_of(stream);
  if (dependencies) *dependencies = NULL;
#if CUDART_VERSION >= 13000
  if (edges) *edges = NULL;
#endif
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  static __thread enum cudaStreamCaptureMode current;
  enum cudaStreamCaptureMode previous = current;
  current = *mode;
  return *mode = previous, cudaSuccess;
}

/* One node, because torch warns of an empty graph. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  if (nodes && *count) *nodes = (cudaGraphNode_t)graph;
  return *count = 1, cudaSuccess;
}

/* The driver keeps an executable graph in device memory, outside torch's allocator. */
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  vgpu_report(__func__);
  return *executable = (cudaGraphExec_t)graph, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}
