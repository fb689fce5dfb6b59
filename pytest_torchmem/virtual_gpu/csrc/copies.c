/* Copies and fills that write as few pages as they can, since each one costs host memory. */
#include "stand_in.h"

#include <stdint.h>
#include <string.h>

#define PAGE 4096

static size_t copy_limit = 16 * MIB;

void vgpu_set_copy_limit(size_t size) { copy_limit = size; }

bool vgpu_is_copied(size_t size) { return size <= copy_limit; }

/* Reading a page that was never written is free, so equal bytes are left alone. */
static void write_pages(char *to, const char *from, size_t size, bool repeat) {
  for (size_t done = 0, part; done < size; done += part) {
    part = PAGE - (uintptr_t)(to + done) % PAGE;
    if (part > size - done) part = size - done;
    const char *source = repeat ? from : from + done;
    if (memcmp(to + done, source, part)) memmove(to + done, source, part);
  }
}

void vgpu_copy(void *to, const void *from, size_t size) {
  if (vgpu_is_copied(size) && to != from) write_pages(to, from, size, false);
}

void vgpu_fill(void *to, int byte, size_t size) {
  char page[PAGE];
  if (vgpu_is_copied(size)) write_pages(to, memset(page, byte, PAGE), size, true);
}

/* On the device there is one status for each matrix, and on the host one for the call. */
void vgpu_clear_info(int *info, int batch_size) {
  struct block block;
  if (!info) return;
  bool on_device = vgpu_find(info, &block) && block.kind < PINNED;
  memset(info, 0, sizeof *info * (on_device && batch_size > 0 ? batch_size : 1));
}
