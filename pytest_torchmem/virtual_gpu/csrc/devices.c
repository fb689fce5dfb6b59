/* Which devices there are, and what they say about themselves. */
#include "stand_in.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct gpu vgpu;
__thread int vgpu_current;

void vgpu_configure(const char *name, size_t total_memory, size_t context_memory, int major,
                    int minor, int multiprocessors, int count) {
  vgpu = (struct gpu){"", total_memory, context_memory, major, minor, multiprocessors, count};
  snprintf(vgpu.name, sizeof vgpu.name, "%s", name);
}

void vgpu_uuid(int index, char bytes[16]) {
  memcpy(bytes, "\0torchmem-device", 16);
  bytes[0] = (char)index;
}

void vgpu_uuid_text(int index, char text[41]) {
  char bytes[16];
  vgpu_uuid(index, bytes);
  text += sprintf(text, "GPU");
  for (int i = 0; i < 16; i++) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) *text++ = '-';
    text += sprintf(text, "%02x", (unsigned char)bytes[i]);
  }
}

static int visible[MAX_DEVICES], visible_count;

static int named_device(const char *entry) {
  char *end, uuid[41];
  long number = strtol(entry, &end, 10);
  if (end != entry) return number >= 0 && number < vgpu.count ? (int)number : -1;
  size_t length = strcspn(entry, ",");
  for (int index = 0; index < vgpu.count; index++) {
    vgpu_uuid_text(index, uuid);
    if (length > strlen("GPU-") && !strncmp(entry, uuid, length)) return index;
  }
  return -1;
}

/* As in CUDA, the list ends at its first invalid entry, and a repeated one empties it. */
static void read_visible_devices(void) {
  const char *entry = getenv("CUDA_VISIBLE_DEVICES");
  for (; !entry && visible_count < vgpu.count; visible_count++)
    visible[visible_count] = visible_count;
  for (int index; entry && (index = named_device(entry)) >= 0;) {
    for (int i = 0; i < visible_count; i++)
      if (visible[i] == index) {
        visible_count = 0;
        return;
      }
    visible[visible_count++] = index;
    if ((entry = strchr(entry, ','))) entry++;
  }
}

int vgpu_visible_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_visible_devices);
  return visible_count;
}

int vgpu_index(int ordinal) {
  return ordinal >= 0 && ordinal < vgpu_visible_count() ? visible[ordinal] : -1;
}

/* From the CUDA programming guide's table of compute capabilities. torch sizes its grids, and so
   the buffers of its reductions, by these. */
struct limits {
  int threads, blocks, shared_kib;
};

static struct limits multiprocessor_limits(void) {
  switch (vgpu.major * 10 + vgpu.minor) {
    case 70: return (struct limits){2048, 32, 96};
    case 75: return (struct limits){1024, 16, 64};
    case 80: return (struct limits){2048, 32, 164};
    case 86: return (struct limits){1536, 16, 100};
    case 87: return (struct limits){1536, 16, 164};
    case 90: case 100: case 103: return (struct limits){2048, 32, 228};
    default: return (struct limits){1536, 24, 100};
  }
}

static int attribute_value(int attribute, int index) {
  struct limits limits = multiprocessor_limits();
  int reserved_shared = vgpu.major >= 8 ? 1024 : 0;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return vgpu.major;
    case cudaDevAttrComputeCapabilityMinor: return vgpu.minor;
    case cudaDevAttrMultiProcessorCount: return vgpu.multiprocessors;
    case cudaDevAttrPciBusId: return index + 1;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX:
    case cudaDevAttrMaxPitch: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return limits.threads;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return limits.blocks;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return limits.shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return (limits.shared_kib << 10) - reserved_shared;
    case cudaDevAttrReservedSharedMemoryPerBlock: return reserved_shared;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
    case cudaDevAttrTotalConstantMemory: return 64 << 10;
    case cudaDevAttrTextureAlignment: return 512;
    /* An A100's, on every device. Callers estimate speed from them, and divide by them. */
    case cudaDevAttrClockRate: return 1410000;
    case cudaDevAttrMemoryClockRate: return 1593000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 40 << 20;
    case cudaDevAttrClusterLaunch: return vgpu.major >= 9;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrHostRegisterSupported:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrManagedMemory:
    case cudaDevAttrStreamPrioritiesSupported:
    case 102: /* Virtual memory management, which only the driver has a name for. */
      return 1;
    default: return 0; /* The rest are features, which the device lacks. */
  }
}

/* The runtime and the driver number their attributes alike. */
int vgpu_attribute(int attribute, int ordinal, int *value) {
  if (vgpu_index(ordinal) < 0) return cudaErrorInvalidDevice;
  *value = attribute_value(attribute, vgpu_index(ordinal));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *device, int ordinal) {
  int index = vgpu_index(ordinal);
  if (index < 0) return vgpu_fail(cudaErrorInvalidDevice);
#define VALUE(name) attribute_value(cudaDevAttr##name, index)
  *device = (struct cudaDeviceProp){
      .totalGlobalMem = vgpu.total_memory,
      .major = vgpu.major,
      .minor = vgpu.minor,
      .multiProcessorCount = vgpu.multiprocessors,
      .pciBusID = VALUE(PciBusId),
      .warpSize = VALUE(WarpSize),
      .maxThreadsPerBlock = VALUE(MaxThreadsPerBlock),
      .maxThreadsDim = {VALUE(MaxBlockDimX), VALUE(MaxBlockDimY), VALUE(MaxBlockDimZ)},
      .maxGridSize = {VALUE(MaxGridDimX), VALUE(MaxGridDimY), VALUE(MaxGridDimZ)},
      .memPitch = VALUE(MaxPitch),
      .maxThreadsPerMultiProcessor = VALUE(MaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = VALUE(MaxBlocksPerMultiprocessor),
      .sharedMemPerBlock = VALUE(MaxSharedMemoryPerBlock),
      .sharedMemPerMultiprocessor = VALUE(MaxSharedMemoryPerMultiprocessor),
      .sharedMemPerBlockOptin = VALUE(MaxSharedMemoryPerBlockOptin),
      .reservedSharedMemPerBlock = VALUE(ReservedSharedMemoryPerBlock),
      .regsPerBlock = VALUE(MaxRegistersPerBlock),
      .regsPerMultiprocessor = VALUE(MaxRegistersPerMultiprocessor),
      .totalConstMem = VALUE(TotalConstantMemory),
      .textureAlignment = VALUE(TextureAlignment),
      .memoryBusWidth = VALUE(GlobalMemoryBusWidth),
      .l2CacheSize = VALUE(L2CacheSize),
      .clusterLaunch = VALUE(ClusterLaunch),
      .unifiedAddressing = VALUE(UnifiedAddressing),
      .canMapHostMemory = VALUE(CanMapHostMemory),
      .hostRegisterSupported = VALUE(HostRegisterSupported),
      .concurrentKernels = VALUE(ConcurrentKernels),
      .cooperativeLaunch = VALUE(CooperativeLaunch),
      .managedMemory = VALUE(ManagedMemory),
      .streamPrioritiesSupported = VALUE(StreamPrioritiesSupported),
#if CUDART_VERSION < 13000
      .clockRate = VALUE(ClockRate),
      .memoryClockRate = VALUE(MemoryClockRate),
#endif
  };
  memcpy(device->name, vgpu.name, sizeof device->name);
  vgpu_uuid(index, device->uuid.bytes);
  return cudaSuccess;
}
