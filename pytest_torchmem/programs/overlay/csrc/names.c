/* Making and deleting folders, links, pipes and sockets. */
#include "overlay.h"

#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

/* The body of a function that makes an entry at `target` with the given call. */
#define CREATE(dirfd, path, may_be_folder, call)                         \
  struct entry entry;                                                    \
  const char *target;                                                    \
  LOCKED;                                                                \
  TRY(resolve(&entry, dirfd, path, NAME_ONLY));                          \
  if (!exists(&entry) && entry.ending && !may_be_folder) return -ENOENT; \
  TRY(begin_creating(&entry, may_create(&entry, false), &target));       \
  return end_creating(&entry, target, IN_REAL_PLACE, call)

static long make_folder(int dirfd, const char *path, mode_t mode) {
  CREATE(dirfd, path, true, SYS(mkdirat, AT_FDCWD, target, mode));
}
int mkdirat(int dirfd, const char *path, mode_t mode) {
  return with_errno(make_folder(dirfd, path, mode));
}
int mkdir(const char *path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }

static long make_symlink(const char *text, int dirfd, const char *path) {
  CREATE(dirfd, path, false, SYS(symlinkat, text, AT_FDCWD, target));
}
int symlinkat(const char *text, int dirfd, const char *path) {
  return with_errno(make_symlink(text, dirfd, path));
}
int symlink(const char *text, const char *path) { return symlinkat(text, AT_FDCWD, path); }

static long make_node(int dirfd, const char *path, mode_t mode, dev_t device) {
  CREATE(dirfd, path, false, SYS(mknodat, AT_FDCWD, target, mode, device));
}
int mknodat(int dirfd, const char *path, mode_t mode, dev_t device) {
  return with_errno(make_node(dirfd, path, mode, device));
}
int mknod(const char *path, mode_t mode, dev_t device) {
  return mknodat(AT_FDCWD, path, mode, device);
}
int mkfifoat(int at, const char *path, mode_t mode) { return mknodat(at, path, mode | S_IFIFO, 0); }
int mkfifo(const char *path, mode_t mode) { return mkfifoat(AT_FDCWD, path, mode); }
int __xmknodat(int version, int dirfd, const char *path, mode_t mode, dev_t *device) {
  return mknodat(dirfd, path, mode, *device);
}
int __xmknod(int version, const char *path, mode_t mode, dev_t *device) {
  return mknod(path, mode, *device);
}

static long delete(int dirfd, const char *path, int flags) {
  struct entry entry;
  LOCKED;
  TRY(resolve(&entry, dirfd, path, NAME_ONLY));
  if (!exists(&entry)) return -ENOENT;
  if (is_folder(&entry)) {
    if (!(flags & AT_REMOVEDIR)) return -EISDIR;
    if (entry.ending == '.') return -EINVAL;
    if (!is_empty(&entry)) return -ENOTEMPTY;
  } else if (flags & AT_REMOVEDIR || entry.ending) {
    return -ENOTDIR;
  }
  if (!may_change(&entry)) return hide(&entry);
  long result = SYS(unlinkat, AT_FDCWD, entry.path, flags);
  if (result) return entry.origin == MERGED ? hide(&entry) : result;
  return forget(&entry), clear_upper(&entry);
}
int unlinkat(int at, const char *path, int flags) { return with_errno(delete(at, path, flags)); }
int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
int remove(const char *path) { return !unlink(path) ? 0 : errno == EISDIR ? rmdir(path) : -1; }

static bool socket_path(const struct sockaddr *address, socklen_t size, char *path) {
  size_t start = offsetof(struct sockaddr_un, sun_path);
  if (!address || size <= start || size > sizeof(struct sockaddr_un)) return false;
  *(char *)mempcpy(path, (const char *)address + start, size - start) = 0;
  return address->sa_family == AF_UNIX && *path;
}

/* A socket's path may have 107 bytes. A longer one goes through a descriptor of its folder, which
 * bind leaves open as programs hand the result of getsockname to their clients. */
static long call_with_socket(long number, int fd, const char *path) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  int room = sizeof address.sun_path, folder = -1;
  if (snprintf(address.sun_path, room, "%s", path) >= room) {
    char parent[PATH_MAX], *name = strrchr(strcpy(parent, path), '/');
    *name++ = 0;
    TRY(folder = SYS(openat, AT_FDCWD, parent, O_PATH | O_CLOEXEC));
    if (snprintf(address.sun_path, room, "/proc/%d/fd/%d/%s", getpid(), folder, name) >= room)
      return SYS(close, folder), -ENAMETOOLONG;
  }
  long result = system_call(number, fd, (long)&address, sizeof address, 0, 0, 0);
  if (result || number != SYS_bind) SYS(close, folder);
  return result;
}

static long make_socket(int fd, const char *path) {
  CREATE(AT_FDCWD, path, false, call_with_socket(SYS_bind, fd, target));
}

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  char path[sizeof(struct sockaddr_un)];
  if (!socket_path(address.__sockaddr__, size, path)) return NEXT(bind)(fd, address, size);
  long result = make_socket(fd, path);
  return with_errno(result == -EEXIST ? -EADDRINUSE : result);
}

int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  struct entry entry;
  char given[sizeof(struct sockaddr_un)];
  const char *path = given;
  if (socket_path(address.__sockaddr__, size, given) &&
      with_errno(view(&entry, AT_FDCWD, &path, FOLLOW)))
    return -1;
  if (path == given) return NEXT(connect)(fd, address, size);
  return with_errno(call_with_socket(SYS_connect, fd, path));
}
