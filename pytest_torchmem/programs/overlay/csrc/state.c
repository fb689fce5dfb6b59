/* The folder that all processes of the program share, and the means to reach it past ourselves. */
#include "overlay.h"

#include <sys/file.h>
#include <time.h>

/* libc's own wrappers would lead back to us, and dlsym may not be usable yet. */
long system_call(long number, long a, long b, long c, long d, long e, long f) {
#if defined(__x86_64__)
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
#elif defined(__aarch64__)
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
  register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
  register long x5 __asm__("x5") = f;
  __asm__ volatile("svc 0"
                   : "+r"(x0)
                   : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                   : "memory");
  return x0;
#else
#error "Only x86-64 and AArch64 are supported."
#endif
}

long with_errno(long result) { return result < 0 && result > -4096 ? errno = -result, -1 : result; }

static char library[PATH_MAX], state[PATH_MAX], upper[PATH_MAX], scratch[PATH_MAX];

/* We are loaded as SCRATCH/HIDDEN/overlay.so, so LD_PRELOAD is all that a child must inherit.
 * Another library's constructor may call us before this has run by itself. */
__attribute__((constructor)) static void locate(void) {
  static bool is_done;
  Dl_info info;
  if (is_done) return;
  if (!dladdr(library, &info) || !strstr(info.dli_fname, "/" HIDDEN "/")) abort();
  *strrchr(strcpy(state, strcpy(library, info.dli_fname)), '/') = 0;
  *strrchr(strcpy(scratch, state), '/') = 0;
  strcat(strcpy(upper, state), "/upper");
  is_done = true;
}

const char *library_path(void) { return locate(), library; }
const char *upper_root(void) { return locate(), upper; }
const char *torchmem_overlay_scratch(void) { return locate(), scratch; }

char *state_path(char *buffer, const char *name) {
  return locate(), strcat(strcat(strcpy(buffer, state), "/"), name);
}

/* An unused name, at which to build an entry before renaming it into place. */
char *staging_path(char *buffer) {
  static long count;
  struct timespec now;
  char name[96];
  SYS(clock_gettime, CLOCK_MONOTONIC, &now);
  sprintf(name, "staging/%ld-%ld-%ld", SYS(getpid, 0), now.tv_nsec,
          __sync_add_and_fetch(&count, 1));
  return state_path(buffer, name);
}

long append(char *buffer, const char *text, size_t length) {
  size_t used = strlen(buffer);
  if (used + length >= PATH_MAX) return -ENAMETOOLONG;
  *(char *)mempcpy(buffer + used, text, length) = 0;
  return 0;
}

long read_link(const char *path, char *target) {
  long length = SYS(readlinkat, AT_FDCWD, path, target, PATH_MAX - 1);
  target[length < 0 ? 0 : length] = 0;
  return length;
}

char *descriptor_link(char buffer[32], int fd) {
  return sprintf(buffer, "/proc/self/fd/%d", fd), buffer;
}

bool is_under(const char *path, const char *folder) {
  size_t length = strlen(folder);
  return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

bool is_in_scratch(int fd) {
  char link[32], path[PATH_MAX];
  read_link(descriptor_link(link, fd), path);
  return is_under(path, torchmem_overlay_scratch());
}

static __thread int lock_depth;

/* The kernel releases the lock of a process that is killed. It only keeps the view consistent,
 * so we go on if it cannot be had. */
int take_lock(void) {
  char path[PATH_MAX];
  if (lock_depth++) return -1;
  int fd = SYS(openat, AT_FDCWD, state_path(path, "places"), O_RDWR | O_CLOEXEC);
  /* A program may count on open to return the lowest free descriptor. */
  int high = SYS(fcntl, fd, F_DUPFD_CLOEXEC, 200);
  if (high >= 0) SYS(close, fd), fd = high;
  while (SYS(flock, fd, LOCK_EX) == -EINTR) continue;
  return fd;
}

void release_lock(int *lock) {
  /* Closing is not enough if another thread has forked meanwhile. */
  if (*lock >= 0) SYS(flock, *lock, LOCK_UN), SYS(close, *lock);
  lock_depth--;
}
