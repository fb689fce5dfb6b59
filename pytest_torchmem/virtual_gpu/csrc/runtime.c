/* The CUDA runtime: errors, devices, memory and kernels. Its streams are in streams.c. */
#include "stand_in.h"

#include <cuda_runtime_api.h>
#include <stdio.h>

static __thread cudaError_t last_error;

int vgpu_fail(int status) {
  if (status) last_error = status;
  return status;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

#define ERRORS(X)                                                                           \
  X(cudaSuccess, "no error")                                                                \
  X(cudaErrorInvalidValue, "invalid argument")                                              \
  X(cudaErrorMemoryAllocation, "out of memory")                                             \
  X(cudaErrorNoDevice, "no CUDA-capable device is detected")                                \
  X(cudaErrorInvalidDevice, "invalid device ordinal")                                       \
  X(cudaErrorIllegalState, "the operation cannot be performed in the present state")        \
  X(cudaErrorHostMemoryAlreadyRegistered, "the memory range is already mapped")             \
  X(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing")  \
  X(cudaErrorNotSupported, vgpu_refusal())
#define NAME(error, text) case error: return #error;
#define TEXT(error, text) case error: return text;

const char *cudaGetErrorName(cudaError_t error) {
  switch (error) { ERRORS(NAME) default: return "cudaErrorUnknown"; }
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) { ERRORS(TEXT) default: return "unknown error"; }
}

/* Devices */

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetDevice(int *ordinal) { return *ordinal = vgpu_current, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *count) {
  *count = vgpu_visible_count();
  return vgpu_fail(*count ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int ordinal) {
  if (vgpu_index(ordinal) < 0) return vgpu_fail(cudaErrorInvalidDevice);
  vgpu_open_context(vgpu_current = ordinal);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal) {
  return vgpu_fail(vgpu_attribute(attribute, ordinal, value));
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int ordinal) {
  snprintf(text, size, "0000:%02X:00.0", vgpu_index(ordinal) + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int ordinal, int peer) {
  return *can = ordinal != peer, cudaSuccess;
}

/* Memory */

cudaError_t cudaMalloc(void **start, size_t size) {
  return vgpu_fail(vgpu_allocate(start, size, DEVICE));
}

/* The driver moves managed pages between the device and the host as it sees fit. */
cudaError_t cudaMallocManaged(void **start, size_t size, unsigned flags) {
  vgpu_report(__func__);
  return vgpu_fail(vgpu_allocate(start, size, MANAGED));
}

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
  vgpu_open_context(vgpu_current);
  return vgpu_fail(vgpu_allocate(start, size, PINNED));
}

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
  return vgpu_fail(vgpu_register(start, size));
}

cudaError_t cudaMallocHost(void **start, size_t size) { return cudaHostAlloc(start, size, 0); }
cudaError_t cudaFree(void *start) { return vgpu_fail(vgpu_free(start)); }
cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }
cudaError_t cudaHostUnregister(void *start) { return cudaFree(start); }

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
  return *on_device = on_host, cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  if (vgpu_index(vgpu_current) < 0) return vgpu_fail(cudaErrorNoDevice);
  vgpu_open_context(vgpu_current);
  size_t used = vgpu_used(vgpu_index(vgpu_current));
  *total = vgpu.total_memory;
  *available = used < *total ? *total - used : 0;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  struct block block;
  *found = (struct cudaPointerAttributes){.device = cudaInvalidDeviceId};
  if (!vgpu_find(address, &block)) return found->hostPointer = (void *)address, cudaSuccess;
  found->type = block.kind >= PINNED    ? cudaMemoryTypeHost
                : block.kind == MANAGED ? cudaMemoryTypeManaged
                                        : cudaMemoryTypeDevice;
  found->device = block.ordinal;
  found->devicePointer = (void *)address;
  found->hostPointer = block.kind >= MANAGED ? (void *)address : NULL;
  return cudaSuccess;
}

/* Thrust computes addresses from what its kernels return. One that is wrong because no kernel ran
   must give an error, as in CUDA, and not a crash. */
static bool is_allocated(const void *start, size_t size) {
  struct block block;
  if (!size) return true;
  return vgpu_find(start, &block) && size <= block.size - (size_t)((char *)start - block.start);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if ((to_device && !is_allocated(to, size)) || (from_device && !is_allocated(from, size)))
    return vgpu_fail(cudaErrorInvalidValue);
  return vgpu_copy(to, from, size), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream) {
  return cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  for (size_t row = 0; !status && row < height && vgpu_is_copied(width * height); row++)
    status = cudaMemcpy((char *)to + row * to_pitch, (char *)from + row * from_pitch, width, kind);
  return status;
}

cudaError_t cudaMemset(void *to, int byte, size_t size) {
  if (!is_allocated(to, size)) return vgpu_fail(cudaErrorInvalidValue);
  return vgpu_fill(to, byte, size), cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
  return cudaMemset(to, byte, size);
}

/* Kernels */

/* nvcc gives each `__device__` variable a twin on the host, which is what names it here. */
cudaError_t cudaGetSymbolAddress(void **address, const void *symbol) {
  return *address = (void *)symbol, cudaSuccess;
}

/* CUB refuses a version that it was not compiled for, and torch has none of its own for Ada. */
static int kernel_version;

void vgpu_set_kernel_version(int version) { kernel_version = version; }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
  int version = kernel_version ? kernel_version : vgpu.major * 10 + vgpu.minor;
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024,
                                       .numRegs = 32,
                                       .ptxVersion = version,
                                       .binaryVersion = version,
                                       .maxDynamicSharedSizeBytes = 48 << 10};
  return cudaSuccess;
}

/* The true answer also depends on the kernel's registers, which only its machine code tells. */
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel,
                                                          int threads, size_t shared) {
  int most_threads = 0, most_blocks = 0;
  vgpu_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, vgpu_current, &most_threads);
  vgpu_attribute(cudaDevAttrMaxBlocksPerMultiprocessor, vgpu_current, &most_blocks);
  *blocks = threads * most_blocks > most_threads ? most_threads / threads : most_blocks;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

/* Code from nvcc calls these, which no header that comes with torch declares. */
#define DOES_NOTHING(name) int name(void) { return 0; }
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaRegisterFunction)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(__cudaRegisterHostVar)
DOES_NOTHING(__cudaInitModule)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(cudaProfilerStart)
DOES_NOTHING(cudaProfilerStop)
size_t __cudaRegisterFatBinary(void) { return vgpu_new_handle(); }
