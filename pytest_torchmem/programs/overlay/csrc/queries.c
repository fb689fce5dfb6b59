/* Calls that look at a path and change nothing. */
#include "overlay.h"

#include <sys/inotify.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#define VIEW(dirfd, how) \
  struct entry entry;    \
  if (with_errno(view(&entry, dirfd, &path, how))) return -1

int fstatat(int dirfd, const char *path, struct stat *status, int flags) {
  VIEW(dirfd, following(flags));
  if (with_errno(SYS(newfstatat, dirfd, path, status, flags))) return -1;
  /* Python's import system lists a folder again only when this time has changed. */
  struct timespec *real = &status->st_mtim, *upper = &entry.status.st_mtim;
  if (entry.origin == MERGED && S_ISDIR(status->st_mode) &&
      (upper->tv_sec - real->tv_sec ?: upper->tv_nsec - real->tv_nsec) > 0)
    *real = *upper;
  return 0;
}
int stat(const char *path, struct stat *status) { return fstatat(AT_FDCWD, path, status, 0); }
int lstat(const char *path, struct stat *status) {
  return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALIAS(fstatat64, fstatat);
ALIAS(stat64, stat);
ALIAS(lstat64, lstat);

/* What code calls that was built for glibc before 2.33, as wheels are. */
int __fxstatat(int version, int dirfd, const char *path, struct stat *status, int flags) {
  return fstatat(dirfd, path, status, flags);
}
int __xstat(int version, const char *path, struct stat *status) {
  return __fxstatat(version, AT_FDCWD, path, status, 0);
}
int __lxstat(int version, const char *path, struct stat *status) {
  return __fxstatat(version, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALIAS(__fxstatat64, __fxstatat);
ALIAS(__xstat64, __xstat);
ALIAS(__lxstat64, __lxstat);

int statx(int dirfd, const char *path, int flags, unsigned mask, struct statx *status) {
  VIEW(dirfd, following(flags));
  return NEXT(statx)(dirfd, path, flags, mask, status);
}

int faccessat(int dirfd, const char *path, int mode, int flags) {
  VIEW(dirfd, following(flags));
  if (flags) return NEXT(faccessat)(dirfd, path, mode, flags);
  return with_errno(SYS(faccessat, dirfd, path, mode));
}
int access(const char *path, int mode) { return faccessat(AT_FDCWD, path, mode, 0); }
int euidaccess(const char *path, int mode) { return faccessat(AT_FDCWD, path, mode, AT_EACCESS); }
ALIAS(eaccess, euidaccess);

ssize_t readlinkat(int dirfd, const char *path, char *buffer, size_t size) {
  char text[PATH_MAX];
  VIEW(dirfd, 0);
  long length = with_errno(SYS(readlinkat, dirfd, path, text, sizeof text - 1));
  if (length < 0) return -1;
  text[length] = 0;
  const char *target = without_upper(text); /* For the links in /proc. */
  return memcpy(buffer, target, length = strnlen(target, size)), length;
}
ssize_t readlink(const char *path, char *buffer, size_t size) {
  return readlinkat(AT_FDCWD, path, buffer, size);
}
ALIAS(__readlinkat_chk, readlinkat);
ALIAS(__readlink_chk, readlink);

char *realpath(const char *path, char *buffer) {
  struct entry entry;
  long result = path ? resolve(&entry, AT_FDCWD, path, FOLLOW | TO_CHANGE) : -EINVAL;
  if (with_errno(result ?: exists(&entry) ? 0 : -ENOENT)) return NULL;
  path = *entry.path ? entry.path : "/";
  return buffer ? strcpy(buffer, path) : strdup(path);
}
char *canonicalize_file_name(const char *path) { return realpath(path, NULL); }
ALIAS(__realpath_chk, realpath);

char *getcwd(char *buffer, size_t size) {
  char text[PATH_MAX];
  if (SYS(getcwd, text, sizeof text) < 0 || !(follow_moves(text) || without_upper(text) != text))
    return NEXT(getcwd)(buffer, size);
  const char *path = without_upper(text);
  if (!buffer && !size) return strdup(path);
  if (strlen(path) >= size) return errno = ERANGE, NULL;
  return buffer || (buffer = malloc(size)) ? strcpy(buffer, path) : NULL;
}
char *get_current_dir_name(void) { return getcwd(NULL, 0); }
ALIAS(__getcwd_chk, getcwd);

int chdir(const char *path) {
  VIEW(AT_FDCWD, FOLLOW);
  return with_errno(SYS(chdir, path));
}

#define FORWARD(type, name, how, parameters, ...) \
  type name parameters {                          \
    VIEW(AT_FDCWD, how);                          \
    return NEXT(name)(__VA_ARGS__);               \
  }
FORWARD(int, statfs, FOLLOW, (const char *path, struct statfs *out), path, out)
FORWARD(int, statvfs, FOLLOW, (const char *path, struct statvfs *out), path, out)
FORWARD(long, pathconf, FOLLOW, (const char *path, int name), path, name)
FORWARD(int, inotify_add_watch, FOLLOW, (int fd, const char *path, uint32_t mask), fd, path, mask)
FORWARD(ssize_t, listxattr, FOLLOW, (const char *path, char *out, size_t size), path, out, size)
FORWARD(ssize_t, llistxattr, 0, (const char *path, char *out, size_t size), path, out, size)
FORWARD(ssize_t, getxattr, FOLLOW, (const char *path, const char *name, void *out, size_t size),
        path, name, out, size)
FORWARD(ssize_t, lgetxattr, 0, (const char *path, const char *name, void *out, size_t size), path,
        name, out, size)
ALIAS(statfs64, statfs);
ALIAS(statvfs64, statvfs);
