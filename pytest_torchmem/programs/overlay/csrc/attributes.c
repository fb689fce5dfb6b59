/* Changing a mode, an owner, times or extended attributes. A read-only descriptor allows it too. */
#include "overlay.h"

#include <sys/time.h>
#include <sys/xattr.h>
#include <utime.h>

/* Leaves on_disk(entry) safe to change. Returns 1 if the program has deleted its open file. */
static long prepare(struct entry *entry, int dirfd, const char *path, int flags) {
  char link[32];
  bool is_open = flags & AT_EMPTY_PATH && path && !*path;
  if (is_open && dirfd != AT_FDCWD) TRY(SYS(fcntl, dirfd, F_GETFD));
  if (is_open) path = dirfd == AT_FDCWD ? "." : descriptor_link(link, dirfd), flags = 0;
  long result = resolve(entry, dirfd, path, following(flags) | TO_CHANGE);
  if (result || !exists(entry)) return is_open ? 1 : result ?: -ENOENT;
  return may_change(entry) ? 0 : copy_up(entry, true);
}

#define CHANGE(dirfd, path, flags, call)                  \
  struct entry entry;                                     \
  LOCKED;                                                 \
  long result = prepare(&entry, dirfd, path, flags);      \
  if (result) return result > 0 ? 0 : with_errno(result); \
  const char *target = on_disk(&entry);                   \
  bool is_link = S_ISLNK(entry.status.st_mode);           \
  return with_errno(call)

#define NOT_THROUGH_LINK (is_link ? AT_SYMLINK_NOFOLLOW : 0)

int fchmodat(int dirfd, const char *path, mode_t mode, int flags) {
  CHANGE(dirfd, path, flags, is_link ? -EOPNOTSUPP : SYS(fchmodat, AT_FDCWD, target, mode));
}
int chmod(const char *path, mode_t mode) { return fchmodat(AT_FDCWD, path, mode, 0); }
int lchmod(const char *path, mode_t mode) {
  return fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW);
}
int fchmod(int fd, mode_t mode) { return fchmodat(fd, "", mode, AT_EMPTY_PATH); }

int fchownat(int dirfd, const char *path, uid_t user, gid_t group, int flags) {
  CHANGE(dirfd, path, flags, SYS(fchownat, AT_FDCWD, target, user, group, NOT_THROUGH_LINK));
}
int chown(const char *path, uid_t user, gid_t group) {
  return fchownat(AT_FDCWD, path, user, group, 0);
}
int lchown(const char *path, uid_t user, gid_t group) {
  return fchownat(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW);
}
int fchown(int fd, uid_t user, gid_t group) { return fchownat(fd, "", user, group, AT_EMPTY_PATH); }

int utimensat(int dirfd, const char *path, const struct timespec times[2], int flags) {
  CHANGE(dirfd, path, flags, SYS(utimensat, AT_FDCWD, target, times, NOT_THROUGH_LINK));
}
int futimens(int fd, const struct timespec times[2]) {
  return utimensat(fd, "", times, AT_EMPTY_PATH);
}

static int set_times(int dirfd, const char *path, int flags, const struct timeval times[2]) {
  if (!times) return utimensat(dirfd, path, NULL, flags);
  struct timespec exact[] = {{times[0].tv_sec, times[0].tv_usec * 1000},
                             {times[1].tv_sec, times[1].tv_usec * 1000}};
  return utimensat(dirfd, path, exact, flags);
}
int futimes(int fd, const struct timeval times[2]) {
  return set_times(fd, "", AT_EMPTY_PATH, times);
}
int futimesat(int dirfd, const char *path, const struct timeval times[2]) {
  return path ? set_times(dirfd, path, 0, times) : futimes(dirfd, times);
}
int utimes(const char *path, const struct timeval times[2]) {
  return set_times(AT_FDCWD, path, 0, times);
}
int lutimes(const char *path, const struct timeval times[2]) {
  return set_times(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, times);
}
int utime(const char *path, const struct utimbuf *times) {
  return utimes(path, times ? (struct timeval[]){{times->actime, 0}, {times->modtime, 0}} : NULL);
}

static int set_attribute(int dirfd, const char *path, int flags, const char *name,
                         const void *value, size_t size, int mode) {
  CHANGE(dirfd, path, flags,
         is_link ? SYS(lsetxattr, target, name, value, size, mode)
                 : SYS(setxattr, target, name, value, size, mode));
}
int setxattr(const char *path, const char *name, const void *value, size_t size, int mode) {
  return set_attribute(AT_FDCWD, path, 0, name, value, size, mode);
}
int lsetxattr(const char *path, const char *name, const void *value, size_t size, int mode) {
  return set_attribute(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, name, value, size, mode);
}
int fsetxattr(int fd, const char *name, const void *value, size_t size, int mode) {
  return set_attribute(fd, "", AT_EMPTY_PATH, name, value, size, mode);
}

static int remove_attribute(int dirfd, const char *path, int flags, const char *name) {
  CHANGE(dirfd, path, flags,
         is_link ? SYS(lremovexattr, target, name) : SYS(removexattr, target, name));
}
int removexattr(const char *path, const char *name) {
  return remove_attribute(AT_FDCWD, path, 0, name);
}
int lremovexattr(const char *path, const char *name) {
  return remove_attribute(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, name);
}
int fremovexattr(int fd, const char *name) { return remove_attribute(fd, "", AT_EMPTY_PATH, name); }
