/* libc's syscall(), by which Rust and libuv make the calls that an older libc has no name for. */
#include "overlay.h"

#define OPENAT2 437
#define FACCESSAT2 439
#define FCHMODAT2 452

long syscall(long number, ...) {
  va_list rest;
  long n[6];
  void *p[6];
  va_start(rest, number);
  for (int index = 0; index < 6; index++) p[index] = (void *)(n[index] = va_arg(rest, long));
  va_end(rest);
  switch (number) {
#ifdef SYS_open
    case SYS_open:
      return open(p[0], n[1], n[2]);
    case SYS_creat:
      return creat(p[0], n[1]);
    case SYS_mkdir:
      return mkdir(p[0], n[1]);
    case SYS_rename:
      return rename(p[0], p[1]);
    case SYS_unlink:
      return unlink(p[0]);
    case SYS_rmdir:
      return rmdir(p[0]);
#endif
    case SYS_openat:
      return openat(n[0], p[1], n[2], n[3]);
    case SYS_mkdirat:
      return mkdirat(n[0], p[1], n[2]);
    case SYS_renameat:
      return renameat(n[0], p[1], n[2], p[3]);
    case SYS_renameat2:
      return renameat2(n[0], p[1], n[2], p[3], n[4]);
    case SYS_linkat:
      return linkat(n[0], p[1], n[2], p[3], n[4]);
    case SYS_unlinkat:
      return unlinkat(n[0], p[1], n[2]);
    case SYS_truncate:
      return truncate(p[0], n[1]);
    case SYS_ftruncate:
      return ftruncate(n[0], n[1]);
    case SYS_utimensat:
      return p[1] ? utimensat(n[0], p[1], p[2], n[3]) : futimens(n[0], p[2]);
    case SYS_statx:
      return statx(n[0], p[1], n[2], n[3], p[4]);
    case SYS_copy_file_range:
      return copy_file_range(n[0], p[1], n[2], p[3], n[4], n[5]);
    /* Callers are prepared for a kernel that lacks these. */
    case OPENAT2:
    case FACCESSAT2:
    case FCHMODAT2:
      return with_errno(-ENOSYS);
    default:
      return with_errno(system_call(number, n[0], n[1], n[2], n[3], n[4], n[5]));
  }
}
