/* Lists a merged folder. The program's DIR is libc's own, and our entries are kept beside it. */
#include "overlay.h"

/* On a 64-bit system, struct dirent is what getdents64 writes. */
struct listing {
  size_t size, position;
  char entries[];
};

#define MAX_DESCRIPTORS (1 << 20)
static struct listing *listings[MAX_DESCRIPTORS];

/* Settles the type of an entry of the upper tree, and returns whether the program sees it. */
static bool shows_from_upper(int upper, struct dirent *item) {
  char link[PATH_MAX];
  struct stat status;
  if (item->d_type != DT_LNK && item->d_type != DT_UNKNOWN) return true;
  long length = SYS(readlinkat, upper, item->d_name, link, sizeof link - 1);
  link[length < 0 ? 0 : length] = 0;
  if (!is_under(link, HIDDEN)) return true;
  if (LSTAT(link + strlen(HIDDEN), &status)) return false;
  return item->d_type = IFTODT(status.st_mode), item->d_ino = status.st_ino, true;
}

static long add_entries(struct listing **listing, int fd, int upper) {
  char batch[8192] __attribute__((aligned(8)));
  struct stat status;
  long size;
  while ((size = SYS(getdents64, fd, batch, sizeof batch)) > 0) {
    struct listing *grown = realloc(*listing, sizeof *grown + (*listing)->size + size);
    if (!grown) return -ENOMEM;
    *listing = grown;
    for (struct dirent *item = (void *)batch; (char *)item < batch + size;
         item = (void *)((char *)item + item->d_reclen)) {
      if (!strcmp(item->d_name, HIDDEN)) continue;
      if (fd == upper ? !shows_from_upper(upper, item)
                      : !SYS(newfstatat, upper, item->d_name, &status, AT_SYMLINK_NOFOLLOW))
        continue;
      memcpy(grown->entries + grown->size, item, item->d_reclen);
      grown->size += item->d_reclen;
    }
  }
  return size;
}

static struct listing *list(const struct entry *folder) {
  int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC, upper = -1, lower = -1;
  struct listing *listing = calloc(1, sizeof *listing);
  long result = listing ? 0 : -ENOMEM;
  if (result >= 0 && folder->origin != REAL)
    if ((result = upper = SYS(openat, AT_FDCWD, folder->upper, flags)) >= 0)
      result = add_entries(&listing, upper, upper);
  if (result >= 0 && folder->origin != WITHHELD)
    if ((result = lower = SYS(openat, AT_FDCWD, *folder->lower ? folder->lower : "/", flags)) >= 0)
      result = add_entries(&listing, lower, upper);
  SYS(close, upper), SYS(close, lower);
  if (result < 0) return free(listing), errno = -result, NULL;
  return listing;
}

static struct dirent *next_in(struct listing *listing) {
  if (listing->position >= listing->size) return NULL;
  struct dirent *item = (void *)(listing->entries + listing->position);
  return listing->position += item->d_reclen, item;
}

bool is_empty(const struct entry *folder) {
  struct listing *listing = list(folder);
  struct dirent *item;
  if (!listing) return false;
  while ((item = next_in(listing)))
    if (strcmp(item->d_name, ".") && strcmp(item->d_name, "..")) break;
  return free(listing), !item;
}

static struct listing **slot_of(DIR *stream) { return &listings[dirfd(stream) % MAX_DESCRIPTORS]; }

/* Leaves NULL for a folder that libc can list by itself. */
static bool take_listing(int fd) {
  struct entry folder;
  struct listing **slot = &listings[fd % MAX_DESCRIPTORS];
  const char *path = ".";
  free(*slot), *slot = NULL;
  if (view(&folder, fd, &path, 0) || !is_folder(&folder)) return true;
  return (folder.origin != MERGED && folder.origin != WITHHELD) || (*slot = list(&folder));
}

DIR *fdopendir(int fd) { return fd < 0 || take_listing(fd) ? NEXT(fdopendir)(fd) : NULL; }

DIR *opendir(const char *path) {
  int fd = open(path, O_RDONLY | O_DIRECTORY | O_NONBLOCK | O_CLOEXEC);
  DIR *stream = fd < 0 ? NULL : fdopendir(fd);
  if (!stream) SYS(close, fd);
  return stream;
}

struct dirent *readdir(DIR *stream) {
  if (*slot_of(stream)) return next_in(*slot_of(stream));
  struct dirent *item = NEXT(readdir)(stream);
  return item && !strcmp(item->d_name, HIDDEN) ? readdir(stream) : item;
}
ALIAS(readdir64, readdir);

int readdir_r(DIR *stream, struct dirent *copy, struct dirent **result) {
  struct dirent *item = readdir(stream);
  *result = item ? memcpy(copy, item, strchr(item->d_name, 0) + 1 - (char *)item) : NULL;
  return 0;
}
ALIAS(readdir64_r, readdir_r);

void rewinddir(DIR *stream) { take_listing(dirfd(stream)), NEXT(rewinddir)(stream); }

long telldir(DIR *stream) {
  return *slot_of(stream) ? (long)(*slot_of(stream))->position : NEXT(telldir)(stream);
}

void seekdir(DIR *stream, long position) {
  if (*slot_of(stream))
    (*slot_of(stream))->position = position;
  else
    NEXT(seekdir)(stream, position);
}

int closedir(DIR *stream) {
  if (stream) free(*slot_of(stream)), *slot_of(stream) = NULL;
  return NEXT(closedir)(stream);
}
