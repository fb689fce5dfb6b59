/* Running and loading what the program has built, and keeping its children under the overlay. */
#include "overlay.h"

#include <spawn.h>

#define PRELOAD "LD_PRELOAD="

static size_t count_of(char *const *strings) {
  size_t count = 0;
  while (strings && strings[count]) count++;
  return count;
}

static const char *preloaded(char *const *variables) {
  const char *value = "";
  for (; variables && *variables; variables++)
    if (!strncmp(*variables, PRELOAD, strlen(PRELOAD))) value = *variables + strlen(PRELOAD);
  return value;
}

static char **with_library(char *const *variables, char **copy, char *setting) {
  const char *value = preloaded(variables);
  char **end = copy;
  strcpy(setting, PRELOAD);
  if (!strstr(value, library_path())) strcat(strcat(setting, library_path()), *value ? ":" : "");
  for (; variables && *variables; variables++)
    if (strncmp(*variables, PRELOAD, strlen(PRELOAD))) *end++ = *variables;
  *end++ = strcat(setting, value);
  return *end = NULL, copy;
}

/* A child that is given an environment of its own would otherwise work on the real disk. */
#define KEEP_LIBRARY(variables)                                                             \
  char *copy[count_of(variables) + 2];                                                      \
  char setting[sizeof PRELOAD + strlen(library_path()) + 1 + strlen(preloaded(variables))]; \
  variables = with_library(variables, copy, setting)

/* As view, for a name that is looked for in PATH. libc is left to find a real program. */
static long view_program(struct entry *entry, const char **name) {
  char candidate[PATH_MAX];
  if (strchr(*name, '/')) return view(entry, AT_FDCWD, name, FOLLOW);
  for (const char *rest = getenv("PATH"); rest; rest = strchr(rest, ':'), rest += !!rest) {
    const char *path = candidate;
    int length = strcspn(rest, ":");
    snprintf(candidate, sizeof candidate, "%.*s/%s", length ?: 1, length ? rest : ".", *name);
    if (view(entry, AT_FDCWD, &path, FOLLOW) || SYS(faccessat, AT_FDCWD, path, X_OK)) continue;
    if (path != candidate) *name = path;
    break;
  }
  return 0;
}

int execveat(int dirfd, const char *path, char *const arguments[], char *const variables[],
             int flags) {
  struct entry entry;
  KEEP_LIBRARY(variables);
  return with_errno(view(&entry, dirfd, &path, following(flags))
                        ?: SYS(execveat, dirfd, path, arguments, variables, flags));
}

int execve(const char *path, char *const arguments[], char *const variables[]) {
  struct entry entry;
  KEEP_LIBRARY(variables);
  return with_errno(view(&entry, AT_FDCWD, &path, FOLLOW)
                        ?: SYS(execve, path, arguments, variables));
}

int execvpe(const char *name, char *const arguments[], char *const variables[]) {
  struct entry entry;
  KEEP_LIBRARY(variables);
  return with_errno(view_program(&entry, &name)) ?: NEXT(execvpe)(name, arguments, variables);
}

int fexecve(int fd, char *const arguments[], char *const variables[]) {
  return execveat(fd, "", arguments, variables, AT_EMPTY_PATH);
}
int execv(const char *path, char *const arguments[]) { return execve(path, arguments, environ); }
int execvp(const char *name, char *const arguments[]) { return execvpe(name, arguments, environ); }

#define LISTED(name, function, variables)                                                    \
  int name(const char *path, const char *first, ...) {                                       \
    va_list rest;                                                                            \
    size_t count = 1;                                                                        \
    va_start(rest, first);                                                                   \
    while (va_arg(rest, char *)) count++;                                                    \
    va_end(rest);                                                                            \
    char *arguments[count + 1];                                                              \
    arguments[0] = (char *)first;                                                            \
    va_start(rest, first);                                                                   \
    for (size_t index = 1; index <= count; index++) arguments[index] = va_arg(rest, char *); \
    int result = function(path, arguments, variables);                                       \
    return va_end(rest), result;                                                             \
  }
LISTED(execl, execve, environ)
LISTED(execlp, execvpe, environ)
LISTED(execle, execve, va_arg(rest, char **))

int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *options, char *const arguments[],
                char *const variables[]) {
  struct entry entry;
  KEEP_LIBRARY(variables);
  return -view(&entry, AT_FDCWD, &path, FOLLOW)
             ?: NEXT(posix_spawn)(pid, path, actions, options, arguments, variables);
}

int posix_spawnp(pid_t *pid, const char *name, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *options, char *const arguments[],
                 char *const variables[]) {
  struct entry entry;
  KEEP_LIBRARY(variables);
  return -view_program(&entry, &name)
             ?: NEXT(posix_spawnp)(pid, name, actions, options, arguments, variables);
}

/* libc would open the file in the child, past us. We open it now, and name what that found. */
int posix_spawn_file_actions_addopen(posix_spawn_file_actions_t *actions, int fd, const char *path,
                                     int flags, mode_t mode) {
  struct entry entry;
  char link[32], found[PATH_MAX];
  long result = resolve(&entry, AT_FDCWD, path, FOLLOW | TO_CHANGE);
  bool writes = flags & (O_ACCMODE | O_CREAT | O_TRUNC);
  if (!writes || (!result && exists(&entry) && !S_ISREG(entry.status.st_mode))) {
    result = view(&entry, AT_FDCWD, &path, FOLLOW);
    if (writes && *path != '/') path = on_disk(&entry);
  } else if ((result = open_now(path, flags | O_CLOEXEC, mode)) >= 0) {
    int opened = result;
    flags = (flags & ~(O_CREAT | O_EXCL | O_TRUNC)) | (SYS(fcntl, opened, F_GETFL) & O_APPEND);
    result = read_link(descriptor_link(link, opened), found);
    SYS(close, opened);
    path = found;
  }
  return result < 0 ? -result
                    : NEXT(posix_spawn_file_actions_addopen)(actions, fd, path, flags, mode);
}

int posix_spawn_file_actions_addchdir_np(posix_spawn_file_actions_t *actions, const char *path) {
  struct entry entry;
  return -view(&entry, AT_FDCWD, &path, FOLLOW)
             ?: NEXT(posix_spawn_file_actions_addchdir_np)(actions, path);
}

static void restore_environment(void) {
  char *const *variables = environ;
  if (strstr(preloaded(variables), library_path())) return;
  KEEP_LIBRARY(variables);
  setenv("LD_PRELOAD", setting + strlen(PRELOAD), true);
}

int system(const char *command) { return restore_environment(), NEXT(system)(command); }

FILE *popen(const char *command, const char *mode) {
  return restore_environment(), NEXT(popen)(command, mode);
}

__attribute__((noinline)) static const char *view_library(const char *path) {
  static __thread char found[PATH_MAX];
  struct entry entry;
  const char *viewed = path;
  if (!path || !strchr(path, '/') || view(&entry, AT_FDCWD, &viewed, FOLLOW)) return path;
  return viewed == path ? path : strcpy(found, viewed);
}

/* This must compile to a jump: dlopen searches the RUNPATH of the library that it returns to. */
void *dlopen(const char *path, int flags) {
  path = view_library(path);
  return NEXT(dlopen)(path, flags);
}
