/* Decides what may happen on the real disk. */
#include "overlay.h"

#include <sys/mman.h>

#define PLACES_SIZE 65536 /* overlay.py makes the file this long. */

__thread enum intent intent;

int torchmem_overlay_set_intent(int next) {
  int previous = intent;
  return intent = next, previous;
}

/* Strings that follow each other, up to an empty one: a digit for an `enum place`, and a folder. */
static const char *listed_places(void) {
  static const char *places;
  char path[PATH_MAX];
  if (places) return places;
  int fd = SYS(openat, AT_FDCWD, state_path(path, "places"), O_RDONLY | O_CLOEXEC);
  long address = SYS(mmap, NULL, PLACES_SIZE, PROT_READ, MAP_SHARED, fd, 0);
  SYS(close, fd);
  return address < 0 ? "" : (places = (const char *)address);
}

void torchmem_overlay_add_cache(const char *folder) {
  LOCKED;
  char line[PATH_MAX] = {'0' + CACHE};
  const char *start = listed_places(), *end = start;
  if (append(line, folder, strlen(folder))) return;
  for (; *end; end += strlen(end) + 1)
    if (!strcmp(end, line)) return;
  if (end - start + PATH_MAX < PLACES_SIZE) SYS(pwrite64, lock, line, strlen(line), end - start);
}

static const char *hub_repository(const char *path) {
  return strstr(path, "/models--") ?: strstr(path, "/datasets--");
}

static enum place listed_place(const char *path) {
  enum place found = hub_repository(path) ? CACHE : PROTECTED;
  for (const char *line = listed_places(); *line; line += strlen(line) + 1)
    if (*line - '0' > (int)found && is_under(path, line + 1)) found = *line - '0';
  return found;
}

static bool is_bytecode(const char *path) {
  const char *found = strstr(path, "/__pycache__");
  return found && is_under(found, "/__pycache__");
}

enum place place_of(const char *path) {
  enum place place = listed_place(path);
  if (place == PROTECTED && is_bytecode(path)) place = CACHE;
  return place == CACHE && intent == CHECKPOINT ? PROTECTED : place;
}

/* Each real entry that the program made has a record. Some network file systems make up their
 * inode numbers, so the path must match as well. */
static char *record_path(char *buffer, const char *path, const struct stat *status) {
  unsigned long hash = 0;
  char name[64];
  while (*path) hash = (hash ^ (unsigned char)*path++) * 1099511628211;
  sprintf(name, "created/%lu-%lx", status->st_ino, hash);
  return state_path(buffer, name);
}

enum reason reason_for(const struct entry *entry) {
  char record[PATH_MAX], text[PATH_MAX];
  struct stat status;
  if (!is_in_place(entry) || LSTAT(entry->path, &status)) return NOT_OURS;
  if (read_link(record_path(record, entry->path, &status), text) < 0) return NOT_OURS;
  return strcmp(text + 1, entry->path) ? NOT_OURS : *text;
}

void remember(const char *path, enum reason reason) {
  char record[PATH_MAX], text[PATH_MAX + 1];
  struct stat status;
  enum place place = place_of(path);
  if (place == TEMPORARY || LSTAT(path, &status)) return;
  *text = place == WRITABLE ? IN_REAL_PLACE : reason;
  strcpy(text + 1, path);
  SYS(symlinkat, text, AT_FDCWD, record_path(record, path, &status));
}

void forget(const struct entry *entry) {
  char record[PATH_MAX];
  SYS(unlinkat, AT_FDCWD, record_path(record, entry->path, &entry->status), 0);
}

/* What a cache must be able to replace. It may also hold the only copy of a model, and a
 * variable such as TRITON_CACHE_DIR may name a folder that holds much else. */
static bool is_disposable(const struct entry *file) {
  const char *path = file->path, *suffix = strrchr(path, '.') ?: "";
  const char *repository = hub_repository(path);
  if (is_bytecode(path)) return !strcmp(suffix, ".pyc");
  if (!strcmp(suffix, ".incomplete")) return true;
  bool is_ref = repository && is_under(strchrnul(repository + 1, '/'), "/refs");
  /* These hold a commit's hash or a process's number at most, unlike uv.lock. */
  return (is_ref || !strcmp(suffix, ".lock")) && file->status.st_size < 100;
}

/* Whether an entry that exists may be rewritten, renamed or deleted for real. */
bool may_change(const struct entry *entry) {
  if (!is_in_place(entry)) return false;
  enum place place = place_of(entry->path);
  if (place >= WRITABLE) return true;
  if (place == CACHE && !is_folder(entry) && is_disposable(entry)) return true;
  return intent != CHECKPOINT && reason_for(entry);
}

/* A cache may lie in new folders, which were withheld as nothing told what they were for. */
static bool make_folders_real(struct entry *entry) {
  struct entry folder;
  for (char *slash = entry->path; (slash = strchr(slash + 1, '/'));) {
    *slash = 0;
    long result = resolve(&folder, AT_FDCWD, entry->path, 0);
    *slash = '/';
    if (result) return false;
    if (is_in_place(&folder)) continue;
    if (folder.origin != WITHHELD || SYS(mkdirat, AT_FDCWD, folder.path, folder.status.st_mode))
      return false;
    remember(folder.path, IN_REAL_PLACE);
    if (link_to_lower(folder.upper, folder.path, false)) return false;
  }
  return true;
}

/* Whether a new entry is to be made for real. If so, its folder really exists afterwards. */
bool may_create(struct entry *entry, bool is_log) {
  if (entry->origin != MISSING) return false;
  if (place_of(entry->path) == PROTECTED) return is_log && entry->folder_is_real;
  return entry->folder_is_real || (listed_place(entry->path) && make_folders_real(entry));
}
