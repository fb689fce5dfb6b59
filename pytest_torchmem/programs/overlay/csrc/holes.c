/* Writing. A made-up checkpoint is mostly zeros, which become holes in a withheld file. */
#include "overlay.h"

#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#define BLOCK 4096
#define LONG_WRITE 65536
#define COPY_BUFFER (4 << 20)

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static bool is_zero(const char *data, size_t start, size_t size) {
  static const char zeros[BLOCK];
  return size - start >= BLOCK && !memcmp(data + start, zeros, BLOCK);
}

static bool make_hole(int fd, const char *zeros, off_t start, off_t end) {
  struct stat status;
  if (SYS(fstat, fd, &status)) return false;
  /* Unlike ftruncate, this cannot cut off what another thread has written further on. */
  if (status.st_size < end && SYS(pwrite64, fd, zeros, 1, end - 1) != 1) return false;
  int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  return !SYS(fallocate, fd, punch, start, end - start) || start >= status.st_size;
}

static long write_with_holes(int fd, const char *data, size_t size, off_t offset) {
  size_t done = 0;
  while (done < size) {
    bool is_hole = is_zero(data, done, size);
    size_t end = done + BLOCK;
    while (end < size && is_zero(data, end, size) == is_hole) end += BLOCK;
    long count = smaller(end, size) - done;
    if (!is_hole || !make_hole(fd, data + done, offset + done, offset + end))
      count = SYS(pwrite64, fd, data + done, count, offset + done);
    if (count <= 0) return done ? (long)done : count;
    done += count;
  }
  return done;
}

long copy_data(int from, off_t start, int to, off_t offset, size_t size) {
  long buffer =
      SYS(mmap, NULL, COPY_BUFFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  long count = 0;
  size_t done = 0;
  TRY(buffer);
  for (; done < size; done += count) {
    count = SYS(pread64, from, buffer, smaller(size - done, COPY_BUFFER), start + done);
    if (count > 0) count = write_with_holes(to, (char *)buffer, count, offset + done);
    if (count <= 0) break;
  }
  return SYS(munmap, buffer, COPY_BUFFER), count < 0 ? count : (long)done;
}

static bool is_regular(int fd) {
  struct stat status;
  return !SYS(fstat, fd, &status) && S_ISREG(status.st_mode);
}

static bool takes_holes(int fd, size_t size) {
  if (size < LONG_WRITE || !is_regular(fd)) return false;
  int flags = SYS(fcntl, fd, F_GETFL);
  return flags & O_ACCMODE && !(flags & O_APPEND) && is_in_scratch(fd);
}

static off_t position_of(int fd, const off_t *given) {
  return given ? *given : SYS(lseek, fd, 0, SEEK_CUR);
}

static long advance(int fd, off_t *given, long count) {
  if (count > 0 && given)
    *given += count;
  else if (count > 0)
    SYS(lseek, fd, count, SEEK_CUR);
  return count;
}

/* The first write to a deferred descriptor fails, as it is read-only. */
#define RETRYING(fd, call)                                          \
  ({                                                                \
    ssize_t count = call;                                           \
    bool is_first = count < 0 && errno == EBADF && is_deferred(fd); \
    !is_first ? count : with_errno(detach(fd)) < 0 ? -1 : call;     \
  })

ssize_t write(int fd, const void *data, size_t size) {
  if (!takes_holes(fd, size)) return RETRYING(fd, NEXT(write)(fd, data, size));
  return with_errno(advance(fd, NULL, write_with_holes(fd, data, size, position_of(fd, NULL))));
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) {
  if (!takes_holes(fd, size)) return RETRYING(fd, NEXT(pwrite)(fd, data, size, offset));
  return with_errno(write_with_holes(fd, data, size, offset));
}
ALIAS(pwrite64, pwrite);

/* C++ streams write so, and with them torch.save. */
ssize_t writev(int fd, const struct iovec *parts, int number) {
  size_t size = 0, done = 0;
  for (int index = 0; index < number; index++) size += parts[index].iov_len;
  if (!takes_holes(fd, size)) return RETRYING(fd, NEXT(writev)(fd, parts, number));
  for (int index = 0; index < number; index++) {
    ssize_t count = write(fd, parts[index].iov_base, parts[index].iov_len);
    if (count < 0) return done ? (ssize_t)done : -1;
    done += count;
    if ((size_t)count < parts[index].iov_len) break;
  }
  return done;
}

ssize_t pwritev(int fd, const struct iovec *parts, int number, off_t offset) {
  return RETRYING(fd, NEXT(pwritev)(fd, parts, number, offset));
}
ssize_t pwritev2(int fd, const struct iovec *parts, int number, off_t offset, int flags) {
  return RETRYING(fd, NEXT(pwritev2)(fd, parts, number, offset, flags));
}
ALIAS(pwritev64, pwritev);
ALIAS(pwritev64v2, pwritev2);

/* np.save writes so. */
size_t fwrite(const void *data, size_t size, size_t number, FILE *stream) {
  if (size * number < LONG_WRITE || !takes_holes(fileno(stream), size * number))
    return NEXT(fwrite)(data, size, number, stream);
  flockfile(stream);
  off_t start = fflush(stream) ? -1 : ftello(stream);
  long done = start < 0 ? 0 : write_with_holes(fileno(stream), data, size * number, start);
  if (done > 0)
    fseeko(stream, start + done, SEEK_SET);
  else
    done = 0;
  /* If that failed, libc fails too, and marks the stream. */
  done += NEXT(fwrite)((const char *)data + done, 1, size * number - done, stream);
  return funlockfile(stream), done / size;
}

static ssize_t copy_range(int from, off_t *start, int to, off_t *offset, size_t size) {
  long count = copy_data(from, position_of(from, start), to, position_of(to, offset), size);
  return with_errno(advance(to, offset, advance(from, start, count)));
}

ssize_t sendfile(int to, int from, off_t *start, size_t size) {
  if (takes_holes(to, size) && is_regular(from)) return copy_range(from, start, to, NULL, size);
  return RETRYING(to, NEXT(sendfile)(to, from, start, size));
}
ALIAS(sendfile64, sendfile);

ssize_t copy_file_range(int from, off_t *start, int to, off_t *offset, size_t size,
                        unsigned flags) {
  if (takes_holes(to, size) && is_regular(from)) return copy_range(from, start, to, offset, size);
  return RETRYING(to, NEXT(copy_file_range)(from, start, to, offset, size, flags));
}

static long allocate(int fd, int mode, off_t start, off_t size) {
  struct stat status;
  TRY(detach(fd));
  if (mode & ~FALLOC_FL_KEEP_SIZE || !takes_holes(fd, size))
    return SYS(fallocate, fd, mode, start, size);
  TRY(SYS(fstat, fd, &status));
  return mode || status.st_size >= start + size ? 0 : SYS(ftruncate, fd, start + size);
}

int fallocate(int fd, int mode, off_t start, off_t size) {
  return with_errno(allocate(fd, mode, start, size));
}
int posix_fallocate(int fd, off_t start, off_t size) {
  long result = allocate(fd, 0, start, size);
  return result == -EOPNOTSUPP ? NEXT(posix_fallocate)(fd, start, size) : -result;
}
ALIAS(fallocate64, fallocate);
ALIAS(posix_fallocate64, posix_fallocate);
