/* A copy-on-write view of the file system, for a process that has this library in LD_PRELOAD.
 *
 * What the program changes at /a/b is kept at STATE/upper/a/b. Besides plain files, that holds:
 *   - a symlink to HIDDEN: the real entry was deleted;
 *   - a symlink to HIDDEN/real/path: a real file was renamed to here;
 *   - a folder with a symlink named HIDDEN in it: it also shows the entries of the real folder
 *     that the link names. A folder without one is new.
 *
 * Our own functions return -errno, as system calls do. Most do not allocate: they also run
 * while malloc starts up, and between vfork and exec.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HIDDEN ".torchmem-overlay"

/* libc has several names for most functions. On a 64-bit system, they do the same. */
#define ALIAS(name, target) __asm__(".globl " #name "\n.set " #name ", " #target)

/* The function that the program would have called without us. */
#define NEXT(name)                                  \
  ({                                                \
    static __typeof__(&name) next;                  \
    next ? next : (next = dlsym(RTLD_NEXT, #name)); \
  })

#define SYS(name, ...) SYS_PADDED(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SYS_PADDED(number, a, b, c, d, e, f, ...) \
  system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define LSTAT(path, status) SYS(newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW)
#define RENAME(from, to) SYS(renameat, AT_FDCWD, from, AT_FDCWD, to)

#define TRY(call)                    \
  do {                               \
    long failure = (call);           \
    if (failure < 0) return failure; \
  } while (0)

/* Until the end of the block, no other thread or process of the program changes a name. */
#define LOCKED __attribute__((cleanup(release_lock))) int lock = take_lock()

#pragma GCC visibility push(hidden)

enum origin {
  MISSING,
  DELETED,  /* Missing, though the real disk has it. */
  REAL,     /* Only at `lower`. */
  RENAMED,  /* At `lower`, by way of a link at `upper`. */
  MERGED,   /* A folder with entries at both. */
  WITHHELD, /* Only at `upper`. */
};

/* What a path leads to, as the program sees it. */
struct entry {
  char upper[PATH_MAX];
  char lower[PATH_MAX];
  char *path; /* Absolute and without symlinks; "" for the root. The tail of `upper`. */
  enum origin origin;
  struct stat status;
  char ending;         /* '/' or '.', if the path as it was given ends so. */
  bool folder_is_real; /* Its folder is on the real disk under the same path. */
  bool covers;         /* Without what is at `upper`, a real entry would show. */
  bool has_attributes; /* A merged folder whose mode or times the program has set. */
  bool diverges;       /* The kernel would not find the same by itself. */
  bool is_output;      /* It was reached through /dev/stdout or /dev/stderr. */
};

enum place {
  PROTECTED,
  CACHE,     /* New entries are real, and old ones are protected. */
  WRITABLE,  /* Named by the user, or the kernel's. */
  TEMPORARY, /* The program's TMPDIR. */
};

/* What Python is opening on this thread. hooks.py has the same numbers. */
enum intent { UNKNOWN, TEXT, BINARY, CHECKPOINT };
extern __thread enum intent intent;

/* Why an entry that the program made is on the real disk. cleanup.py has the same letters. */
enum reason { NOT_OURS = 0, TEXT_FILE = 't', APPENDED_LOG = 'a', IN_REAL_PLACE = 'p' };

/* state.c */
long system_call(long number, long a, long b, long c, long d, long e, long f);
long with_errno(long result);
const char *library_path(void);
const char *upper_root(void);
char *state_path(char *buffer, const char *name);
char *staging_path(char *buffer);
long append(char *buffer, const char *text, size_t length);
long read_link(const char *path, char *target);
char *descriptor_link(char buffer[32], int fd);
bool is_under(const char *path, const char *folder);
bool is_in_scratch(int fd);
int take_lock(void);
void release_lock(int *lock);

/* paths.c */
enum {
  FOLLOW = 1,    /* A symlink at the end. */
  NAME_ONLY = 2, /* A slash at the end neither follows a symlink nor demands a folder. */
  TO_CHANGE = 4, /* Follow /proc/self/fd/N too, which may lead to a protected file. */
  MERGE_ALL = 8, /* Give each folder on the way its counterpart in the upper tree. */
};
long resolve(struct entry *entry, int dirfd, const char *path, int how);
long view(struct entry *entry, int dirfd, const char **path, int how);
const char *on_disk(const struct entry *entry);
char *without_upper(char *path);
static inline bool exists(const struct entry *entry) { return entry->origin > DELETED; }
static inline bool is_folder(const struct entry *entry) { return S_ISDIR(entry->status.st_mode); }
static inline int following(int flags) { return flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW; }
static inline bool is_in_place(const struct entry *entry) {
  return (entry->origin == REAL || entry->origin == MERGED) && !strcmp(entry->lower, entry->path);
}

/* moves.c */
void record_move(const char *from, const char *to);
bool follow_moves(char *path);

/* policy.c */
enum place place_of(const char *path);
enum reason reason_for(const struct entry *entry);
void remember(const char *path, enum reason reason);
void forget(const struct entry *entry);
bool may_change(const struct entry *entry);
bool may_create(struct entry *entry, bool is_log);

/* upper.c */
long link_to_lower(const char *folder, const char *lower, bool has_attributes);
long merge(struct entry *folder);
long prepare_folder(struct entry *entry);
long copy_file(const char *from, const char *to, bool with_data);
long copy_up(struct entry *entry, bool with_data);
long put_link(const struct entry *entry, const char *lower);
long clear_upper(const struct entry *entry);
long hide(struct entry *entry);
long begin_creating(struct entry *entry, bool is_real, const char **target);
long end_creating(const struct entry *entry, const char *target, enum reason reason, long result);

/* open.c */
long open_now(const char *path, int flags, mode_t mode);
bool is_deferred(int fd);
long detach(int fd);

/* listing.c */
bool is_empty(const struct entry *folder);

/* holes.c */
long copy_data(int from, off_t start, int to, off_t offset, size_t size);

#pragma GCC visibility pop
