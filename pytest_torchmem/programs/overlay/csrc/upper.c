/* Builds the upper tree. Readers take no lock, so an entry is renamed into place when complete. */
#include "overlay.h"

#include <sys/ioctl.h>

#define CLONE_FILE _IOW(0x94, 9, int) /* FICLONE, whose header clashes with libc's. */

static void copy_times(const char *path, const struct stat *status) {
  struct timespec times[] = {status->st_atim, status->st_mtim};
  SYS(utimensat, AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

long link_to_lower(const char *folder, const char *lower, bool has_attributes) {
  char link[PATH_MAX], target[PATH_MAX] = {has_attributes ? '+' : '='}, staged[PATH_MAX];
  TRY(append(strcpy(link, folder), "/" HIDDEN, sizeof HIDDEN));
  TRY(append(target, lower, strlen(lower)));
  TRY(SYS(symlinkat, target, AT_FDCWD, staging_path(staged)));
  return RENAME(staged, link);
}

/* Gives a real folder its counterpart. The folder above must have one. */
long merge(struct entry *folder) {
  char staged[PATH_MAX];
  if (folder->origin != REAL) return 0;
  TRY(SYS(mkdirat, AT_FDCWD, staging_path(staged), 0700));
  TRY(SYS(fchmodat, AT_FDCWD, staged, (folder->status.st_mode & 07777) | 0700));
  TRY(link_to_lower(staged, folder->lower, false));
  copy_times(staged, &folder->status);
  TRY(RENAME(staged, folder->upper));
  return folder->origin = MERGED, 0;
}

static long merge_folder_of(struct entry *entry, int access) {
  struct entry folder;
  char *slash = strrchr(entry->path, '/');
  if (!slash) return -EBUSY;
  *slash = 0;
  long result = resolve(&folder, AT_FDCWD, *entry->path ? entry->path : "/", MERGE_ALL);
  *slash = '/';
  TRY(result);
  if (!is_folder(&folder)) return -ENOENT;
  TRY(SYS(faccessat, AT_FDCWD, on_disk(&folder), access));
  return merge(&folder);
}

/* Before a name is added to a folder or taken from it. Fails where that would really fail. */
long prepare_folder(struct entry *entry) { return merge_folder_of(entry, W_OK); }

static long copy_contents(const char *from, int to, off_t size) {
  long source = SYS(openat, AT_FDCWD, from, O_RDONLY | O_CLOEXEC), result = 0;
  TRY(source);
  if (SYS(ioctl, to, CLONE_FILE, source)) {
    result = SYS(ftruncate, to, size);
    for (off_t start = 0, end; start < size && result >= 0; start = end) {
      off_t data = SYS(lseek, source, start, SEEK_DATA);
      if (data == -ENXIO) break;
      if (data >= 0) start = data;
      if ((end = SYS(lseek, source, start, SEEK_HOLE)) <= start) end = size;
      result = copy_data(source, start, to, start, end - start);
    }
  }
  return SYS(close, source), result;
}

/* Copies a file or a symlink to a path that is free. */
long copy_file(const char *from, const char *to, bool with_data) {
  char target[PATH_MAX];
  struct stat status;
  TRY(LSTAT(from, &status));
  if (S_ISLNK(status.st_mode)) {
    TRY(read_link(from, target));
    TRY(SYS(symlinkat, target, AT_FDCWD, to));
  } else if (S_ISREG(status.st_mode)) {
    long copy = SYS(openat, AT_FDCWD, to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    TRY(copy);
    long result = with_data ? copy_contents(from, copy, status.st_size) : 0;
    SYS(fchmod, copy, status.st_mode & 07777);
    SYS(close, copy);
    if (result < 0) return SYS(unlinkat, AT_FDCWD, to, 0), result;
  } else {
    TRY(SYS(mknodat, AT_FDCWD, to, status.st_mode, status.st_rdev));
  }
  return copy_times(to, &status), 0;
}

/* Makes on_disk(entry) safe to change. A real file that the program made leaves the real disk. */
long copy_up(struct entry *entry, bool with_data) {
  char staged[PATH_MAX];
  if (entry->origin == WITHHELD) return 0;
  TRY(merge_folder_of(entry, F_OK));
  if (is_folder(entry)) {
    TRY(merge(entry));
    if (!entry->has_attributes) TRY(link_to_lower(entry->upper, entry->lower, true));
    return entry->has_attributes = true, 0;
  }
  bool is_ours = reason_for(entry) || (is_in_place(entry) && place_of(entry->path) == TEMPORARY);
  if (!is_ours || RENAME(entry->lower, entry->upper)) {
    TRY(copy_file(entry->lower, staging_path(staged), with_data));
    TRY(RENAME(staged, entry->upper));
    if (is_ours) SYS(unlinkat, AT_FDCWD, entry->lower, 0);
  }
  if (is_ours) forget(entry), entry->covers = false;
  return entry->origin = WITHHELD, 0;
}

/* Makes the entry stand for a real file, or with "", for none. */
long put_link(const struct entry *entry, const char *lower) {
  char target[PATH_MAX] = HIDDEN, staged[PATH_MAX];
  TRY(append(target, lower, strlen(lower)));
  TRY(SYS(symlinkat, target, AT_FDCWD, staging_path(staged)));
  return RENAME(staged, entry->upper);
}

/* A folder that looks empty may still hold our links, so it is moved out of the way. */
long clear_upper(const struct entry *entry) {
  char staged[PATH_MAX];
  if (entry->origin == MISSING || entry->origin == REAL) return 0;
  if (!is_folder(entry)) return SYS(unlinkat, AT_FDCWD, entry->upper, 0);
  SYS(fchmodat, AT_FDCWD, entry->upper, 0700);
  return RENAME(entry->upper, staging_path(staged));
}

long hide(struct entry *entry) {
  TRY(prepare_folder(entry));
  if (is_folder(entry) || !entry->covers) TRY(clear_upper(entry));
  return entry->covers ? put_link(entry, "") : 0;
}

/* The caller makes the entry at `target`, and passes the result to end_creating. */
long begin_creating(struct entry *entry, bool is_real, const char **target) {
  if (exists(entry)) return -EEXIST;
  *target = is_real ? entry->path : entry->upper;
  if (is_real) return 0;
  TRY(prepare_folder(entry));
  return clear_upper(entry);
}

long end_creating(const struct entry *entry, const char *target, enum reason reason, long result) {
  if (result < 0 && entry->origin == DELETED) put_link(entry, "");
  if (result >= 0 && target == entry->path) remember(target, reason);
  return result;
}
