/* Opening files, and guarding the few writable descriptors that lead to protected ones. */
#include "overlay.h"

#include <sys/mman.h>

/* A larger file that is opened for update is copied only once it is written to. Until then its
 * descriptor is read-only with O_DSYNC, a pair that means nothing else and survives dup and exec.
 */
#define LARGE (64L << 20)
#define DEFERRED (O_RDONLY | O_DSYNC)

bool is_deferred(int fd) { return (SYS(fcntl, fd, F_GETFL) & (O_ACCMODE | O_DSYNC)) == DEFERRED; }

/* SQLite refuses to go on once its file has changed its inode. */
static bool is_database(int fd) {
  char start[16];
  return SYS(pread64, fd, start, 16, 0) == 16 && !memcmp(start, "SQLite format 3", 16);
}

static long create(struct entry *entry, int flags, mode_t mode) {
  const char *target;
  if (!(flags & O_CREAT)) return -ENOENT;
  enum reason reason = flags & O_APPEND ? APPENDED_LOG : intent == TEXT ? TEXT_FILE : IN_REAL_PLACE;
  bool is_log = reason != IN_REAL_PLACE && intent != CHECKPOINT;
  TRY(begin_creating(entry, may_create(entry, is_log), &target));
  return end_creating(entry, target, reason, SYS(openat, AT_FDCWD, target, flags | O_EXCL, mode));
}

static bool is_written_for_real(const struct entry *entry, int flags) {
  bool appends = (flags & (O_APPEND | O_TRUNC)) == O_APPEND;
  if (!is_in_place(entry)) return false;
  if (place_of(entry->path) != PROTECTED) return may_change(entry);
  if (!may_change(entry)) return appends && intent <= TEXT;
  /* Programs try a path with an empty text file before they save weights to it. */
  return appends || intent == TEXT || (intent == UNKNOWN && entry->status.st_size);
}

static long open_to_write(struct entry *entry, int flags, bool may_defer) {
  if (entry->is_output && entry->origin == REAL && !may_change(entry))
    return SYS(openat, AT_FDCWD, entry->lower, (flags & ~O_TRUNC) | O_APPEND);
  if (entry->origin != WITHHELD && !is_written_for_real(entry, flags)) {
    TRY(SYS(faccessat, AT_FDCWD, entry->lower, W_OK));
    may_defer &= entry->status.st_size > LARGE && !(flags & O_TRUNC);
    if (may_defer && is_in_place(entry) && !reason_for(entry)) {
      long fd = SYS(openat, AT_FDCWD, entry->lower, (flags & ~O_ACCMODE) | DEFERRED);
      if (fd >= 0 && !is_database(fd)) return fd;
      SYS(close, fd);
    }
    TRY(copy_up(entry, !(flags & O_TRUNC)));
  }
  return SYS(openat, AT_FDCWD, on_disk(entry), flags);
}

static long open_file(int dirfd, const char *path, int flags, mode_t mode, bool may_defer) {
  struct entry entry;
  bool is_exclusive = flags & O_CREAT && flags & O_EXCL, writes = flags & (O_ACCMODE | O_TRUNC);
  int how = is_exclusive || flags & O_NOFOLLOW ? 0 : FOLLOW;
  if (flags & O_PATH || !(writes || flags & O_CREAT)) {
    TRY(view(&entry, dirfd, &path, flags & O_NOFOLLOW ? 0 : FOLLOW));
    return SYS(openat, dirfd, path, flags);
  }
  {
    LOCKED;
    if (flags & O_CREAT) how |= NAME_ONLY;
    TRY(resolve(&entry, dirfd, path, how | TO_CHANGE));
    if (flags & O_CREAT && entry.ending == '/') return -EISDIR;
    if (!exists(&entry)) {
      long fd = create(&entry, flags, mode);
      if (fd != -EEXIST || is_exclusive) return fd;
      TRY(resolve(&entry, dirfd, path, how | TO_CHANGE)); /* Another program was faster. */
      if (!exists(&entry)) return fd;
    }
    if (is_exclusive) return -EEXIST;
    if (is_folder(&entry) && flags & O_CREAT) return -EISDIR;
    flags &= ~O_CREAT;
    if (S_ISREG(entry.status.st_mode) && writes) return open_to_write(&entry, flags, may_defer);
  }
  if ((flags & O_TMPFILE) == O_TMPFILE && is_folder(&entry) && place_of(entry.path) == PROTECTED)
    return SYS(openat, AT_FDCWD, state_path(entry.lower, "staging"), flags, mode);
  /* Not under the lock, as a pipe waits here for its reader. */
  return SYS(openat, AT_FDCWD, on_disk(&entry), flags & ~O_TRUNC, mode);
}

/* For a caller whose writes we will not see, such as stdio. */
long open_now(const char *path, int flags, mode_t mode) {
  return open_file(AT_FDCWD, path, flags, mode, false);
}

#define MODE_ARGUMENT                                                    \
  ({                                                                     \
    va_list rest;                                                        \
    va_start(rest, flags);                                               \
    bool has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; \
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                   \
    va_end(rest);                                                        \
    mode;                                                                \
  })

int openat(int dirfd, const char *path, int flags, ...) {
  return with_errno(open_file(dirfd, path, flags, MODE_ARGUMENT, true));
}
int open(const char *path, int flags, ...) { return openat(AT_FDCWD, path, flags, MODE_ARGUMENT); }
int creat(const char *path, mode_t mode) { return open(path, O_WRONLY | O_CREAT | O_TRUNC, mode); }
ALIAS(openat64, openat);
ALIAS(__openat_2, openat);
ALIAS(__openat64_2, openat);
ALIAS(open64, open);
ALIAS(__open, open);
ALIAS(__open64, open);
ALIAS(__open_2, open);
ALIAS(__open64_2, open);
ALIAS(creat64, creat);

/* If the descriptor is a log's or a deferred one, or is about to get a checkpoint, makes it lead
 * to a withheld copy. */
long detach(int fd) {
  struct entry entry;
  struct stat status;
  char link[32], path[PATH_MAX];
  long flags = SYS(fcntl, fd, F_GETFL);
  bool is_guarded = is_deferred(fd) || (flags & O_APPEND && flags & O_ACCMODE);
  if (flags < 0 || !(is_guarded || intent == CHECKPOINT)) return 0;
  TRY(SYS(fstat, fd, &status));
  if (!S_ISREG(status.st_mode) || !status.st_nlink || is_in_scratch(fd)) return 0;

  LOCKED;
  TRY(read_link(descriptor_link(link, fd), path));
  bool is_found =
      !resolve(&entry, AT_FDCWD, link, FOLLOW | TO_CHANGE) && S_ISREG(entry.status.st_mode);
  if (is_found && entry.origin != WITHHELD && !strcmp(entry.lower, path)) {
    if (may_change(&entry) || !(is_guarded || reason_for(&entry))) return 0;
    TRY(copy_up(&entry, true));
  } else if (!is_guarded) {
    return 0;
  } else if (!is_found || entry.origin != WITHHELD) {
    TRY(copy_file(path, staging_path(entry.upper), true)); /* The program has deleted it. */
  }
  long copy = SYS(openat, AT_FDCWD, entry.upper, O_RDWR | O_CLOEXEC | (flags & O_APPEND));
  TRY(copy);
  SYS(lseek, copy, SYS(lseek, fd, 0, SEEK_CUR), SEEK_SET);
  long result = SYS(dup3, copy, fd, SYS(fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
  return SYS(close, copy), result;
}

int torchmem_overlay_detach(int fd) { return detach(fd); }

int ftruncate(int fd, off_t size) {
  long result = detach(fd);
  return with_errno(result < 0 ? result : SYS(ftruncate, fd, size));
}
ALIAS(ftruncate64, ftruncate);

int truncate(const char *path, off_t size) {
  long fd = open_now(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC | (size ? 0 : O_TRUNC), 0);
  if (fd < 0) return with_errno(fd);
  int result = ftruncate(fd, size);
  return SYS(close, fd), result;
}
ALIAS(truncate64, truncate);

void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
  long result = 0;
  if (flags & MAP_SHARED && !(flags & MAP_ANONYMOUS) && protection & PROT_WRITE) {
    /* np.memmap opens a data set for update by default, and seldom writes to it. */
    if (is_deferred(fd))
      flags = (flags & ~MAP_TYPE) | MAP_PRIVATE | MAP_NORESERVE;
    else
      result = detach(fd);
  }
  if (result >= 0) result = SYS(mmap, address, size, protection, flags, fd, offset);
  return (void *)with_errno(result);
}
ALIAS(mmap64, mmap);
