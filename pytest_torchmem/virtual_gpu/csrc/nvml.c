/* NVML. Its header does not come with torch, so the types here follow nvidia-ml-py's. */
#include "stand_in.h"

#include <cuda.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE };

/* A device's handle is its index plus one, and so is its PCI bus. */
typedef size_t nvmlDevice_t;

static bool exists(nvmlDevice_t device) { return device >= 1 && device <= (size_t)vgpu.count; }

static int write_text(char *to, unsigned size, const char *text) {
  return snprintf(to, size, "%s", text) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlInit(void) { return SUCCESS; }
ALIAS(nvmlInit_v2, nvmlInit);
ALIAS(nvmlInitWithFlags, nvmlInit);
ALIAS(nvmlShutdown, nvmlInit);

const char *nvmlErrorString(int error) {
  return error == NOT_SUPPORTED ? vgpu_refusal() : error ? "Invalid Argument" : "Success";
}

int nvmlSystemGetCudaDriverVersion(int *version) { return *version = CUDA_VERSION, SUCCESS; }
ALIAS(nvmlSystemGetCudaDriverVersion_v2, nvmlSystemGetCudaDriverVersion);

/* The first drivers for CUDA 13.0 and 12.8. */
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  return write_text(text, size, CUDA_VERSION >= 13000 ? "580.65.06" : "570.26");
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = vgpu.count, SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
  return exists(*device = (size_t)index + 1) ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice_t *device) {
  return sscanf(id, "%*x:%zx", device) == 1 && exists(*device) ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, nvmlDevice_t *device) {
  char uuid[41];
  for (*device = 1; exists(*device); ++*device) {
    vgpu_uuid_text((int)*device - 1, uuid);
    if (!strcmp(uuid, wanted)) return SUCCESS;
  }
  return NOT_FOUND;
}

int nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
  return *index = device - 1, SUCCESS;
}

int nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned size) {
  char uuid[41];
  vgpu_uuid_text((int)device - 1, uuid);
  return write_text(text, size, uuid);
}

int nvmlDeviceGetName(nvmlDevice_t device, char *text, unsigned size) {
  return write_text(text, size, vgpu.name);
}

int nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
  return *major = vgpu.major, *minor = vgpu.minor, SUCCESS;
}

struct memory_info {
  unsigned long long total, free, used;
};

int nvmlDeviceGetMemoryInfo(nvmlDevice_t device, struct memory_info *memory) {
  if (!exists(device)) return INVALID_ARGUMENT;
  size_t used = vgpu_used((int)device - 1);
  *memory = (struct memory_info){vgpu.total_memory, vgpu.total_memory - used, used};
  return SUCCESS;
}

struct memory_info_v2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, struct memory_info_v2 *memory) {
  struct memory_info plain = {0};
  int status = nvmlDeviceGetMemoryInfo(device, &plain);
  *memory = (struct memory_info_v2){memory->version, plain.total, 0, plain.free, plain.used};
  return status;
}

/* The first version of this structure ends after `used`. */
struct process_info {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance, compute_instance;
};

static int list_processes(nvmlDevice_t device, unsigned *count, void *processes, size_t size) {
  if (!exists(device)) return INVALID_ARGUMENT;
  unsigned room = processes ? *count : 0;
  *count = vgpu_has_context((int)device - 1);
  if (*count > room) return INSUFFICIENT_SIZE;
  struct process_info self = {getpid(), vgpu_used((int)device - 1), ~0u, ~0u};
  if (*count) memcpy(processes, &self, size);
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count, void *processes) {
  return list_processes(device, count, processes, offsetof(struct process_info, gpu_instance));
}

int nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count, void *processes) {
  return list_processes(device, count, processes, sizeof(struct process_info));
}
ALIAS(nvmlDeviceGetComputeRunningProcesses_v3, nvmlDeviceGetComputeRunningProcesses_v2);

int nvmlDeviceGetUtilizationRates(nvmlDevice_t device, unsigned rates[2]) {
  return rates[0] = rates[1] = 0, SUCCESS;
}

int nvmlDeviceGetP2PStatus(nvmlDevice_t device, nvmlDevice_t peer, int capability, int *status) {
  return *status = 0 /* supported */, SUCCESS;
}

struct fabric_info {
  unsigned version;
  unsigned char cluster[16];
  unsigned status, clique;
  unsigned char state;
};

/* torch asks before it makes an expandable segment, and fails unless it gets an answer. */
int nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, struct fabric_info *fabric) {
  return *fabric = (struct fabric_info){.version = fabric->version}, SUCCESS;
}

/* torch insists that these exist. For any other, nvidia-ml-py raises "Function Not Found". */
#define REFUSED(name) int name(void) { return vgpu_refuse(#name, NOT_SUPPORTED); }
REFUSED(nvmlDeviceGetNvLinkRemoteDeviceType)
REFUSED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
