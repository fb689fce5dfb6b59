/* Device memory is address space of the host. A page costs memory only once it is written. */
#include "stand_in.h"

#include <driver_types.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* Among free blocks of one size, torch's allocator takes the one with the lowest address, so the
   order of addresses decides `reserved`. Each new block goes right under the lowest living one,
   in a range that Linux leaves empty. Then the order depends on nothing but the blocks' ages. */
#define HIGHEST ((uintptr_t)0x500000000000)
#define LOWEST ((uintptr_t)0x010000000000)
#define ALIGNMENT (2 * MIB)

static struct block *blocks; /* From the highest address to the lowest. */
static size_t block_count, block_capacity;
static size_t charged[MAX_DEVICES];
static bool has_context[MAX_DEVICES];

void vgpu_open_context(int ordinal) {
  if (vgpu_index(ordinal) >= 0) __atomic_store_n(&has_context[vgpu_index(ordinal)], true, 0);
}

bool vgpu_has_context(int index) { return __atomic_load_n(&has_context[index], 0); }

size_t vgpu_used(int index) {
  vgpu_lock();
  size_t used = charged[index] + (vgpu_has_context(index) ? vgpu.context_memory : 0);
  vgpu_unlock();
  return used;
}

/* With an overdraft, a device never runs out. torch frees its cache when it is refused, and asks
   again: only that second request goes past the limit, which then stays as high as it had to be. */
static bool has_overdraft;
static size_t usable, most_charged[MAX_DEVICES];
static __thread bool is_retry;

void vgpu_start_overdraft(size_t limit) {
  vgpu_lock();
  has_overdraft = true;
  usable = limit;
  memcpy(most_charged, charged, sizeof charged);
  vgpu_unlock();
}

size_t vgpu_most_charged(int ordinal) {
  return vgpu_index(ordinal) < 0 ? 0 : most_charged[vgpu_index(ordinal)];
}

void vgpu_end_request(void) { is_retry = false; }

int vgpu_charge(int ordinal, size_t size) {
  int index = vgpu_index(ordinal);
  if (index < 0) return cudaErrorInvalidDevice;
  vgpu_open_context(ordinal);
  vgpu_lock();
  size_t limit = has_overdraft ? usable : vgpu.total_memory - vgpu.context_memory;
  if (most_charged[index] > limit) limit = most_charged[index];
  bool fits = size <= limit - charged[index] || (is_retry && size < HIGHEST - LOWEST);
  is_retry = has_overdraft && (is_retry || !fits);
  if (fits) charged[index] += size;
  if (charged[index] > most_charged[index]) most_charged[index] = charged[index];
  vgpu_unlock();
  return fits ? cudaSuccess : cudaErrorMemoryAllocation;
}

void vgpu_refund(int ordinal, size_t size) {
  vgpu_lock();
  charged[vgpu_index(ordinal)] -= size;
  vgpu_unlock();
}

/* vm.overcommit_memory=2 and `ulimit -d` count all of a private mapping, and of a file in memory
   only the pages in use. Otherwise a private one is better: reading it is free. */
static bool needs_file;

__attribute__((constructor)) static void read_host_limits(void) {
  struct rlimit data;
  needs_file = !getrlimit(RLIMIT_DATA, &data) && data.rlim_cur != RLIM_INFINITY;
  FILE *overcommit = fopen("/proc/sys/vm/overcommit_memory", "r");
  if (overcommit) needs_file |= fgetc(overcommit) == '2', fclose(overcommit);
}

static void *map(void *at, size_t size, bool accessible, int flags) {
  int access = accessible ? PROT_READ | PROT_WRITE : PROT_NONE;
  void *start = MAP_FAILED;
  if (!needs_file || !accessible)
    start = mmap(at, size, access, flags | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    int file = memfd_create("virtual-gpu", MFD_CLOEXEC);
    if (file < 0) return NULL;
    if (!ftruncate(file, (off_t)size)) start = mmap(at, size, access, flags | MAP_SHARED, file, 0);
    close(file);
  }
  if (start == MAP_FAILED) return NULL;
  /* One written byte must not cost a huge page, nor a crash a core file of the GPU's size. */
  madvise(start, size, MADV_NOHUGEPAGE);
  madvise(start, size, MADV_DONTDUMP);
  return start;
}

/* The host's limit must not pass for the GPU's, so this is not "out of memory". */
static int out_of_address_space(void) {
  return vgpu_refuse("more address space than the host allows (see `ulimit -v`)",
                     cudaErrorNotSupported);
}

int vgpu_map(void *start, size_t size, bool accessible) {
  return map(start, size, accessible, MAP_FIXED) ? cudaSuccess : out_of_address_space();
}

/* The position of the first block that starts at or under the address. */
static size_t position(uintptr_t address) {
  size_t low = 0, high = block_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if ((uintptr_t)blocks[middle].start > address) low = middle + 1;
    else high = middle;
  }
  return low;
}

static bool insert(struct block block) {
  if (block_count == block_capacity) {
    struct block *grown = realloc(blocks, (2 * block_capacity + 64) * sizeof *blocks);
    if (!grown) return false;
    blocks = grown;
    block_capacity = 2 * block_capacity + 64;
  }
  size_t at = position((uintptr_t)block.start);
  memmove(blocks + at + 1, blocks + at, (block_count++ - at) * sizeof *blocks);
  blocks[at] = block;
  return true;
}

static size_t aligned(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

/* NULL, which lets Linux choose, once the range is used up. */
static void *next_address(size_t size) {
  size_t under = position(LOWEST);
  uintptr_t lowest = under ? (uintptr_t)blocks[under - 1].start : HIGHEST;
  if (lowest > HIGHEST) lowest = HIGHEST;
  return lowest - LOWEST > size ? (void *)(lowest - size) : NULL;
}

int vgpu_allocate(void **start, size_t size, enum memory_kind kind) {
  *start = NULL;
  if (!size) return cudaSuccess;
  int status = kind == DEVICE ? vgpu_charge(vgpu_current, size) : cudaSuccess;
  if (status) return status;
  if (kind == DEVICE) vgpu_end_request();
  vgpu_lock();
  void *at = map(next_address(aligned(size)), aligned(size), kind != RESERVED, 0);
  if (at && insert((struct block){at, size, kind, vgpu_current})) *start = at;
  vgpu_unlock();
  if (*start) return cudaSuccess;
  if (at) munmap(at, aligned(size));
  if (kind == DEVICE) vgpu_refund(vgpu_current, size);
  return out_of_address_space();
}

int vgpu_register(void *start, size_t size) {
  struct block known;
  if (vgpu_find(start, &known)) return cudaErrorHostMemoryAlreadyRegistered;
  vgpu_lock();
  bool kept = insert((struct block){start, size, REGISTERED, vgpu_current});
  vgpu_unlock();
  return kept ? cudaSuccess : cudaErrorMemoryAllocation;
}

int vgpu_free(void *start) {
  if (!start) return cudaSuccess;
  vgpu_lock();
  size_t at = position((uintptr_t)start);
  bool known = at < block_count && blocks[at].start == start;
  struct block block = known ? blocks[at] : (struct block){0};
  if (known) {
    memmove(blocks + at, blocks + at + 1, (--block_count - at) * sizeof *blocks);
    if (block.kind != REGISTERED) munmap(start, aligned(block.size));
  }
  vgpu_unlock();
  if (known && block.kind == DEVICE) vgpu_refund(block.ordinal, block.size);
  return known ? cudaSuccess : cudaErrorInvalidValue;
}

bool vgpu_find(const void *address, struct block *found) {
  vgpu_lock();
  size_t at = position((uintptr_t)address);
  bool inside =
      at < block_count && (uintptr_t)address - (uintptr_t)blocks[at].start < blocks[at].size;
  if (inside) *found = blocks[at];
  vgpu_unlock();
  return inside;
}
