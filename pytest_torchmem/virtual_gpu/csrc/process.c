/* The lock, the handles and the list of unmodelled calls. */
#include "stand_in.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void vgpu_lock(void) { pthread_mutex_lock(&mutex); }
void vgpu_unlock(void) { pthread_mutex_unlock(&mutex); }

/* A child must not inherit the lock from a thread that it does not have. */
__attribute__((constructor)) static void guard_forks(void) {
  pthread_atfork(vgpu_lock, vgpu_unlock, vgpu_unlock);
}

size_t vgpu_new_handle(void) {
  static atomic_size_t next = 0x1000;
  return atomic_fetch_add(&next, 1);
}

/* A name is kept once, and the libraries have fewer functions than this. */
#define MAX_REPORTS 8192
static const char *reports[MAX_REPORTS];
static size_t report_count;

void vgpu_report(const char *name) {
  vgpu_lock();
  size_t at = 0;
  while (at < report_count && strcmp(reports[at], name)) at++;
  if (at == report_count && at < MAX_REPORTS) reports[report_count++] = name;
  vgpu_unlock();
}

const char *vgpu_take_report(void) {
  vgpu_lock();
  const char *name = report_count ? reports[0] : NULL;
  if (name) memmove(reports, reports + 1, --report_count * sizeof *reports);
  vgpu_unlock();
  return name;
}

static __thread const char *refused;

int vgpu_refuse(const char *name, int status) {
  vgpu_report(name);
  refused = name;
  return status;
}

const char *vgpu_refusal(void) {
  static __thread char message[160];
  snprintf(message, sizeof message, "the virtual GPU does not support %s",
           refused ? refused : "this call");
  return message;
}
