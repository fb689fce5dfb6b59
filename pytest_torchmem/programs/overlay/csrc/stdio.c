/* Functions in which libc opens or makes a file without calling anything that we can replace. */
#include "overlay.h"

static int flags_of(const char *mode) {
  int flags = *mode == 'r' ? O_RDONLY : O_WRONLY | O_CREAT | (*mode == 'a' ? O_APPEND : O_TRUNC);
  for (; *mode && *mode != ','; mode++) {
    if (*mode == '+') flags = (flags & ~O_ACCMODE) | O_RDWR;
    if (*mode == 'x') flags |= O_EXCL;
    if (*mode == 'e') flags |= O_CLOEXEC;
  }
  return flags;
}

FILE *fopen(const char *path, const char *mode) {
  if (!*mode || !strchr("rwa", *mode)) return errno = EINVAL, NULL;
  int fd = with_errno(open_now(path, flags_of(mode), 0666));
  if (fd < 0) return NULL;
  if (*mode == 'a' && !strchr(mode, '+')) SYS(lseek, fd, 0, SEEK_END);
  FILE *stream = fdopen(fd, mode);
  if (!stream) SYS(close, fd);
  return stream;
}
ALIAS(fopen64, fopen);

FILE *freopen(const char *path, const char *mode, FILE *stream) {
  char link[32];
  fflush(stream);
  int fd =
      with_errno(open_now(path ?: descriptor_link(link, fileno(stream)), flags_of(mode), 0666));
  if (fd < 0) return NULL;
  /* libc opens it once more, in a mode that cannot truncate it. */
  int flags = SYS(fcntl, fd, F_GETFL);
  char again[4] = {flags & O_APPEND ? 'a' : 'r'};
  if (flags & O_RDWR || (flags & O_WRONLY && !(flags & O_APPEND))) strcat(again, "+");
  if (flags_of(mode) & O_CLOEXEC) strcat(again, "e");
  stream = NEXT(freopen)(descriptor_link(link, fd), again, stream);
  return SYS(close, fd), stream;
}
ALIAS(freopen64, freopen);

static int make_unique(char *template, int suffix, int flags, bool as_folder) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  long start = (long)strlen(template) - suffix - 6;
  if (suffix < 0 || start < 0 || memcmp(template + start, "XXXXXX", 6)) return with_errno(-EINVAL);
  flags = (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL;
  for (int attempt = 0; attempt < TMP_MAX; attempt++) {
    unsigned long number = attempt;
    SYS(getrandom, &number, sizeof number, 0);
    for (int index = 0; index < 6; index++, number /= 62)
      template[start + index] = letters[number % 62];
    int result = as_folder ? mkdir(template, 0700) : open(template, flags, 0600);
    if (result >= 0 || errno != EEXIST) return result;
  }
  return -1;
}

int mkostemps(char *name, int suffix, int flags) { return make_unique(name, suffix, flags, false); }
int mkostemp(char *name, int flags) { return make_unique(name, 0, flags, false); }
int mkstemps(char *name, int suffix) { return make_unique(name, suffix, 0, false); }
int mkstemp(char *name) { return make_unique(name, 0, 0, false); }
char *mkdtemp(char *name) { return make_unique(name, 0, 0, true) ? NULL : name; }
ALIAS(mkostemps64, mkostemps);
ALIAS(mkostemp64, mkostemp);
ALIAS(mkstemps64, mkstemps);
ALIAS(mkstemp64, mkstemp);
