/* The kernel names a descriptor, or the working directory, by its place on the real disk. If the
 * program has renamed that, replaying its renames tells where it believes the file to be. */
#include "overlay.h"

#include <sys/mman.h>
#include <sys/uio.h>

void record_move(const char *from, const char *to) {
  char path[PATH_MAX];
  struct iovec parts[] = {{(char *)from, strlen(from) + 1}, {(char *)to, strlen(to) + 1}};
  int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
  int fd = SYS(openat, AT_FDCWD, state_path(path, "moves"), flags, 0600);
  SYS(writev, fd, parts, 2), SYS(close, fd);
}

static bool is_still_there(const char *path) {
  struct entry entry;
  return !resolve(&entry, AT_FDCWD, path, 0) && is_in_place(&entry);
}

/* Returns whether it has changed the path, which has room for PATH_MAX bytes. */
bool follow_moves(char *path) {
  char moved[PATH_MAX];
  struct stat status;
  if (without_upper(path) != path || LSTAT(state_path(moved, "moves"), &status)) return false;
  int fd = SYS(openat, AT_FDCWD, moved, O_RDONLY | O_CLOEXEC);
  long address = SYS(mmap, NULL, status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
  SYS(close, fd);
  if (address < 0) return false;
  strcpy(moved, path);
  const char *from = (char *)address, *end = from + status.st_size, *to, *last;
  for (; (to = memchr(from, 0, end - from)) && (to++, last = memchr(to, 0, end - to));
       from = last + 1) {
    if (!is_under(moved, from)) continue;
    const char *rest = moved + strlen(from);
    if (strlen(to) + strlen(rest) >= PATH_MAX) break;
    memmove(moved + strlen(to), rest, strlen(rest) + 1);
    memcpy(moved, to, strlen(to));
  }
  SYS(munmap, address, status.st_size);
  return strcmp(moved, path) && !is_still_there(path) && strcpy(path, moved);
}
