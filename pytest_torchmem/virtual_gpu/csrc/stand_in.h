/* What the files of the stand-in share. Include it before any other header. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>

/* The signatures are NVIDIA's, and a device that computes nothing has no use for most arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define WEAK __attribute__((weak))
#define ALIAS(name, original) extern __typeof__(original) name __attribute__((alias(#original)))
#define MAX_DEVICES 64
#define MIB ((size_t)1 << 20)

/* process.c */
void vgpu_lock(void);
void vgpu_unlock(void);
size_t vgpu_new_handle(void);
/* Tells Python of a call whose use of memory is unknown. The name must live for good. */
void vgpu_report(const char *name);
/* Reports a call that is about to fail, and returns `status`. */
int vgpu_refuse(const char *name, int status);
/* A message that names the call that this thread was last refused. */
const char *vgpu_refusal(void);

/* devices.c. An ordinal counts the devices in CUDA_VISIBLE_DEVICES, and an index all of them. */
struct gpu {
  char name[256];
  size_t total_memory, context_memory;
  int major, minor, multiprocessors, count;
};
extern struct gpu vgpu;
extern __thread int vgpu_current;
int vgpu_visible_count(void);
/* The index of the device with this ordinal, or -1. */
int vgpu_index(int ordinal);
int vgpu_attribute(int attribute, int ordinal, int *value);
void vgpu_uuid(int index, char bytes[16]);
void vgpu_uuid_text(int index, char text[41]);

/* memory.c */
enum memory_kind { DEVICE, RESERVED, MANAGED, PINNED, REGISTERED };
struct block {
  char *start;
  size_t size;
  enum memory_kind kind;
  int ordinal;
};
/* These return a status, in the numbers that the runtime and the driver share. */
int vgpu_allocate(void **start, size_t size, enum memory_kind kind);
int vgpu_register(void *start, size_t size);
int vgpu_free(void *start);
int vgpu_map(void *start, size_t size, bool accessible);
int vgpu_charge(int ordinal, size_t size);
/* The charges for one request of torch's allocator are over, and were granted. */
void vgpu_end_request(void);
void vgpu_refund(int ordinal, size_t size);
bool vgpu_find(const void *address, struct block *found);
/* Gives the process a context on the device, as the first use of a real one does. */
void vgpu_open_context(int ordinal);
/* What the process holds on a device, with its context. */
size_t vgpu_used(int index);
bool vgpu_has_context(int index);

/* copies.c */
bool vgpu_is_copied(size_t size);
void vgpu_copy(void *to, const void *from, size_t size);
void vgpu_fill(void *to, int byte, size_t size);
void vgpu_clear_info(int *info, int batch_size);

/* runtime.c: keeps a failure for cudaGetLastError, and returns `status`. */
int vgpu_fail(int status);
