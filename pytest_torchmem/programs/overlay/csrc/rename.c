/* Renaming and hard links, which may cross between what is real and what is withheld. */
#include "overlay.h"

/* Whether a real entry may get its new name on the real disk. */
static bool stays_real(const struct entry *from, struct entry *to) {
  if (from->origin != REAL || !may_change(from)) return false;
  enum place source = place_of(from->path), place = place_of(to->path);
  enum reason reason = reason_for(from);
  bool is_log = reason == TEXT_FILE || reason == APPENDED_LOG;
  if (place == PROTECTED && !is_log) return false;
  if (place == CACHE && !reason && source != CACHE) return false;
  if (place == TEMPORARY && !reason && source != TEMPORARY) return false;
  return exists(to) ? to->origin == REAL && may_change(to) : may_create(to, is_log);
}

static long check_rename(const struct entry *from, const struct entry *to, unsigned flags) {
  if (from->ending == '.' || to->ending == '.') return -EBUSY;
  if (!exists(from)) return -ENOENT;
  if (flags & RENAME_NOREPLACE && exists(to)) return -EEXIST;
  if (!is_folder(from) && (from->ending || to->ending)) return -ENOTDIR;
  if (!strcmp(from->path, to->path)) return 0;
  if (is_under(to->path, from->path)) return -EINVAL;
  if (is_under(from->path, to->path)) return -ENOTEMPTY;
  if (!exists(to)) return 0;
  if (is_folder(from) != is_folder(to)) return is_folder(to) ? -EISDIR : -ENOTDIR;
  return is_folder(to) && !is_empty(to) ? -ENOTEMPTY : 0;
}

/* Into a folder that the user wants written. Callers copy a folder when they get EXDEV. */
static long publish(struct entry *from, const struct entry *to) {
  char staged[PATH_MAX], unique[PATH_MAX];
  if (is_folder(from)) return -EXDEV;
  TRY(prepare_folder(from));
  strrchr(strcpy(staged, to->path), '/')[1] = 0;
  const char *name = strrchr(staging_path(unique), '/') + 1;
  TRY(append(staged, name, strlen(name)));
  TRY(copy_file(on_disk(from), staged, true));
  long result = RENAME(staged, to->path);
  if (result) return SYS(unlinkat, AT_FDCWD, staged, 0), result;
  remember(to->path, IN_REAL_PLACE);
  return may_change(from) ? SYS(unlinkat, AT_FDCWD, from->path, 0) : hide(from);
}

/* No data is copied: the new name points at the real file or folder. */
static long rename_in_upper(struct entry *from, struct entry *to) {
  TRY(prepare_folder(from));
  TRY(prepare_folder(to));
  if (is_folder(from)) {
    TRY(merge(from));
    TRY(clear_upper(to));
  } else if (from->origin == REAL) {
    bool is_ours = reason_for(from) || (may_change(from) && place_of(from->path) == TEMPORARY);
    TRY(is_ours ? copy_up(from, true) : put_link(from, from->lower));
  }
  bool replaces_ours = !is_folder(to) && reason_for(to);
  TRY(RENAME(from->upper, to->upper));
  if (is_folder(from) || from->origin != WITHHELD) record_move(from->path, to->path);
  if (replaces_ours) SYS(unlinkat, AT_FDCWD, to->path, 0), forget(to);
  return from->covers ? put_link(from, "") : 0;
}

static long move(int from_fd, const char *old, int to_fd, const char *new, unsigned flags) {
  struct entry from, to;
  LOCKED;
  /* Callers expect that a file system may lack RENAME_EXCHANGE. */
  if (flags & ~RENAME_NOREPLACE) return -EINVAL;
  TRY(resolve(&from, from_fd, old, NAME_ONLY));
  TRY(resolve(&to, to_fd, new, NAME_ONLY));
  TRY(check_rename(&from, &to, flags));
  bool are_links = exists(&to) && from.status.st_nlink > 1 && !is_folder(&from) &&
                   from.status.st_ino == to.status.st_ino && from.status.st_dev == to.status.st_dev;
  if (are_links || !strcmp(from.path, to.path)) return 0;
  if (stays_real(&from, &to)) {
    enum reason reason = reason_for(&from);
    long result = RENAME(from.path, to.path);
    if (!result && reason) forget(&from), remember(to.path, reason);
    /* Without us, TMPDIR might have been on the same file system. */
    if (result != -EXDEV || place_of(from.path) != TEMPORARY) return result;
  }
  if (place_of(to.path) == WRITABLE &&
      (to.origin == REAL ? may_change(&to) : may_create(&to, false)))
    return publish(&from, &to);
  return rename_in_upper(&from, &to);
}

int renameat2(int from_fd, const char *old, int to_fd, const char *new, unsigned flags) {
  return with_errno(move(from_fd, old, to_fd, new, flags));
}
int renameat(int from_fd, const char *old, int to_fd, const char *new) {
  return renameat2(from_fd, old, to_fd, new, 0);
}
int rename(const char *old, const char *new) { return renameat(AT_FDCWD, old, AT_FDCWD, new); }

static long add_name(int from_fd, const char *old, int to_fd, const char *new, int flags) {
  struct entry from, to;
  const char *target;
  char link[32];
  if (flags & AT_EMPTY_PATH && old && !*old)
    old = descriptor_link(link, from_fd), flags = AT_SYMLINK_FOLLOW;
  LOCKED;
  TRY(resolve(&from, from_fd, old, flags & AT_SYMLINK_FOLLOW ? FOLLOW | TO_CHANGE : 0));
  if (!exists(&from)) return -ENOENT;
  TRY(resolve(&to, to_fd, new, NAME_ONLY));
  if (exists(&to)) return -EEXIST;
  if (to.ending) return -ENOENT;
  if (is_folder(&from)) return -EPERM;
  enum reason reason = reason_for(&from) ?: IN_REAL_PLACE;
  bool is_real = stays_real(&from, &to);
  /* A link to the real file would be a way to write to it. */
  if (!is_real && !(may_change(&from) && place_of(from.path) >= WRITABLE))
    TRY(copy_up(&from, true));
  is_real |= place_of(to.path) == WRITABLE && may_create(&to, false);
  TRY(begin_creating(&to, is_real, &target));
  long result = SYS(linkat, AT_FDCWD, on_disk(&from), AT_FDCWD, target, flags & AT_SYMLINK_FOLLOW);
  return end_creating(&to, target, reason, result);
}

int linkat(int from_fd, const char *old, int to_fd, const char *new, int flags) {
  return with_errno(add_name(from_fd, old, to_fd, new, flags));
}
int link(const char *old, const char *new) { return linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }
