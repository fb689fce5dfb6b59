/* Follows a path through the program's view, a name at a time, as the kernel would. */
#include "overlay.h"

char *without_upper(char *path) {
  return is_under(path, upper_root()) ? path + strlen(upper_root()) : path;
}

/* A folder that has been renamed is opened in the upper tree, so that its descriptor tells
 * where the program believes it to be. */
const char *on_disk(const struct entry *entry) {
  if (entry->origin == WITHHELD) return entry->upper;
  if (entry->origin == MERGED && (entry->has_attributes || !is_in_place(entry)))
    return entry->upper;
  return *entry->lower ? entry->lower : "/";
}

static bool is_anything_withheld(void) {
  static bool is_known;
  return is_known || (is_known = !SYS(faccessat, AT_FDCWD, upper_root(), F_OK));
}

static void start_at_root(struct entry *entry) {
  entry->path = stpcpy(entry->upper, upper_root());
  *entry->lower = 0;
  entry->origin = is_anything_withheld() ? MERGED : REAL;
  entry->status = (struct stat){.st_mode = S_IFDIR | 0755};
  entry->folder_is_real = entry->covers = entry->has_attributes = false;
}

/* Tells what the entry that is at `upper` stands for. */
static long read_upper(struct entry *entry, char *link) {
  entry->origin = WITHHELD;
  if (is_folder(entry)) {
    char *end = strchr(entry->upper, 0);
    TRY(append(entry->upper, "/" HIDDEN, sizeof HIDDEN));
    if (read_link(entry->upper, link) > 0) {
      entry->origin = MERGED;
      entry->has_attributes = *link == '+';
      strcpy(entry->lower, link + 1);
    }
    *end = 0;
  } else if (S_ISLNK(entry->status.st_mode) && read_link(entry->upper, link) > 0 &&
             is_under(link, HIDDEN)) {
    strcpy(entry->lower, link + strlen(HIDDEN));
    entry->origin = *entry->lower && !LSTAT(entry->lower, &entry->status) ? RENAMED : DELETED;
  }
  return 0;
}

/* Moves from a folder to one of its entries. */
static long step(struct entry *entry, const char *name, size_t length, bool is_last, char *link) {
  bool has_upper = entry->origin != REAL, has_lower = entry->origin != WITHHELD;
  struct stat covered;
  entry->folder_is_real = is_in_place(entry);
  entry->covers = entry->has_attributes = false;
  if (length == strlen(HIDDEN) && !memcmp(name, HIDDEN, length))
    return entry->diverges = true, -ENOENT;
  TRY(append(entry->upper, "/", 1));
  TRY(append(entry->upper, name, length));
  TRY(append(entry->lower, "/", 1));
  TRY(append(entry->lower, name, length));

  long result = has_upper ? LSTAT(entry->upper, &entry->status) : -ENOENT;
  if (!result) {
    entry->covers = is_last && has_lower && !LSTAT(entry->lower, &covered);
    TRY(read_upper(entry, link));
    entry->diverges |= !is_in_place(entry) || entry->has_attributes;
  } else if (result == -ENOENT) {
    if (has_lower) result = LSTAT(entry->lower, &entry->status);
    entry->origin = result ? MISSING : REAL;
    entry->covers = !result;
  }
  if (!exists(entry)) entry->status.st_mode = 0;
  return result == -ENOENT ? 0 : result;
}

/* A link in /proc leads to an open file, which need not have a name. */
static bool is_left_to_kernel(struct entry *entry, const char *target, int how) {
  struct stat status;
  if (!is_under(entry->path, "/proc") || SYS(newfstatat, AT_FDCWD, entry->path, &status, 0))
    return false;
  bool is_file = S_ISREG(status.st_mode) || S_ISDIR(status.st_mode);
  if (how & TO_CHANGE && *target == '/' && is_file && status.st_nlink) {
    const char *name = strrchr(entry->path, '/');
    entry->is_output =
        entry->status.st_mode & S_IWUSR && (!strcmp(name, "/1") || !strcmp(name, "/2"));
    return false;
  }
  return entry->status = status, true;
}

static long make_absolute(struct entry *entry, char *absolute, int dirfd, const char *path) {
  char link[32];
  *absolute = 0;
  if (!path) return -EFAULT;
  if (!*path) return -ENOENT;
  if (*path != '/') {
    if (dirfd == AT_FDCWD)
      TRY(SYS(getcwd, absolute, PATH_MAX));
    else if (read_link(descriptor_link(link, dirfd), absolute) < 0)
      return -EBADF;
    if (*absolute != '/') return -ENOTDIR;
    entry->diverges = follow_moves(absolute);
    TRY(append(absolute, "/", 1));
  }
  return append(absolute, path, strlen(path));
}

/* Succeeds if the entry's folder exists, whether or not the entry does. */
long resolve(struct entry *entry, int dirfd, const char *path, int how) {
  char whole[PATH_MAX], link[PATH_MAX];
  int links = 0;
  entry->diverges = entry->is_output = false;
  TRY(make_absolute(entry, whole, dirfd, path));
restart:
  start_at_root(entry);
  entry->ending = 0;
  char *rest = without_upper(whole);
  entry->diverges |= rest != whole;
  while (*(rest += strspn(rest, "/"))) {
    if (!is_folder(entry)) return exists(entry) ? -ENOTDIR : -ENOENT;
    const char *name = rest;
    size_t length = strcspn(name, "/");
    rest += length;
    bool is_last = !rest[strspn(rest, "/")];
    entry->ending = *rest;
    if (length == 1 && *name == '.') {
      entry->ending = '.';
      continue;
    }
    bool is_parent = length == 2 && !memcmp(name, "..", 2);
    if (is_parent) {
      strcpy(link, ".");
    } else {
      if (how & MERGE_ALL) TRY(merge(entry));
      TRY(step(entry, name, length, is_last, link));
      if (!S_ISLNK(entry->status.st_mode)) continue;
      if (is_last && (*rest ? how & NAME_ONLY : !(how & FOLLOW))) break;
      TRY(read_link(on_disk(entry), link));
      if (is_last && !*rest && is_left_to_kernel(entry, link, how)) break;
      if (*link == '/' && is_under(entry->path, "/proc")) entry->diverges |= follow_moves(link);
      if (++links > 40) return -ELOOP;
    }
    TRY(append(link, rest, strlen(rest)));
    char *slash = strrchr(entry->path, '/');
    strcpy(whole, "/");
    if (*link != '/' && slash) TRY(append(whole, entry->path + 1, slash - entry->path));
    if (*link == '/') *whole = 0;
    TRY(append(whole, link, strlen(link)));
    goto restart;
  }
  return entry->ending && exists(entry) && !is_folder(entry) && !(how & NAME_ONLY) ? -ENOTDIR : 0;
}

/* For a call that changes nothing: points `path` at what the kernel is to be asked for. */
long view(struct entry *entry, int dirfd, const char **path, int how) {
  entry->origin = MISSING;
  entry->status.st_mode = 0;
  if (!is_anything_withheld()) return 0;
  long result = resolve(entry, dirfd, *path, how);
  if (result) entry->origin = MISSING;
  if (!entry->diverges) return 0;
  TRY(result);
  if (!exists(entry)) return -ENOENT;
  if (entry->origin == REAL && is_folder(entry) && !is_in_place(entry)) {
    LOCKED;
    TRY(resolve(entry, dirfd, *path, how | MERGE_ALL));
    if (!is_folder(entry)) return -ENOENT;
    TRY(merge(entry));
  }
  return *path = on_disk(entry), 0;
}
