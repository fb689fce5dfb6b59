/* The CUDA driver, which torch uses for expandable segments, and Triton to launch kernels. */
#include "stand_in.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

/* Finding functions */

/* Callers ask for `cuMemGetInfo`, and mean the version that cuda.h gives that name. */
static void *find_function(const char *name) {
  void *self = dlopen("libcuda.so.1", RTLD_NOLOAD | RTLD_LAZY), *found = dlsym(self, name);
  for (int version = 4; version >= 2 && !found; version--) {
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v%d", name, version);
    found = dlsym(self, versioned);
  }
  dlclose(self);
  return found;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *result) {
  *function = find_function(name);
  if (result)
    *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  return (int)cuGetProcAddress(name, function, version, flags, (void *)result);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION, flags, result);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  return *text = cudaGetErrorString((int)error), CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  return *name = cudaGetErrorName((int)error), CUDA_SUCCESS;
}

/* Devices and contexts. A context's handle is its device's ordinal plus one. */

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = vgpu_visible_count(), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = vgpu_current, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return vgpu_index(ordinal) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return vgpu_attribute(attribute, device, value);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  return snprintf(name, size, "%s", vgpu.name), CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  return vgpu_uuid(vgpu_index(device), uuid->bytes), CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device) {
  return *size = vgpu.total_memory, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  if (vgpu_index(device) < 0) return CUDA_ERROR_INVALID_DEVICE;
  return *flags = 0, *active = vgpu_has_context(vgpu_index(device)), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  vgpu_open_context(device);
  return *context = (CUcontext)((size_t)device + 1), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return *context = (CUcontext)((size_t)vgpu_current + 1), CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return context ? (int)cudaSetDevice((int)(size_t)context - 1) : CUDA_SUCCESS;
}

/* Triton asks, to see whether printf has room. */
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 8 * MIB, CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) { return (int)cudaStreamSynchronize(stream); }

/* Kernels */

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads,
                                                     size_t shared) {
  return (int)cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

/* Memory */

CUresult cuMemGetInfo(size_t *available, size_t *total) {
  return (int)cudaMemGetInfo(available, total);
}

CUresult cuMemAlloc(CUdeviceptr *start, size_t size) {
  return vgpu_allocate((void **)start, size, DEVICE);
}

CUresult cuMemFree(CUdeviceptr start) { return vgpu_free((void *)start); }

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
  struct block block;
  if (!vgpu_find((void *)address, &block)) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = (CUdeviceptr)block.start;
  if (size) *size = block.size;
  return CUDA_SUCCESS;
}

/* Triton relies on the failure to reject a CPU tensor. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  struct block block;
  if (!vgpu_find((void *)address, &block)) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address;
  else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = block.ordinal;
  else return vgpu_refuse(__func__, CUDA_ERROR_NOT_SUPPORTED);
  return CUDA_SUCCESS;
}

/* Virtual memory. Physical memory is only a charge, and the pages belong to the mapping. */

struct physical_memory {
  int ordinal;
  size_t size;
};

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
  return *size = 2 * MIB, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  return vgpu_allocate((void **)start, size, RESERVED);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) { return cuMemFree(start); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  struct physical_memory *memory = malloc(sizeof *memory);
  int status = memory ? vgpu_charge(properties->location.id, size) : CUDA_ERROR_OUT_OF_MEMORY;
  if (status) return free(memory), status;
  *memory = (struct physical_memory){properties->location.id, size};
  return *handle = (CUmemGenericAllocationHandle)memory, CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  struct physical_memory *memory = (struct physical_memory *)handle;
  vgpu_refund(memory->ordinal, memory->size);
  return free(memory), CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  vgpu_end_request();
  return vgpu_map((void *)start, size, true);
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) { return vgpu_map((void *)start, size, false); }
