// The linker sends these system calls here.
#include "examples/block/testing.h"

#include <sys/uio.h>

#include <cerrno>

namespace {

bool Fails(block::Fault& fault) {
  const int error = fault.Strike();
  if (error != 0) errno = error;
  return error != 0;
}

}  // namespace

extern "C" {

int __real_fdatasync(int fd);
ssize_t __real_pwritev2(int fd, const iovec* parts, int count, off_t offset, int flags);
int __real_fallocate(int fd, int mode, off_t offset, off_t length);

int __wrap_fdatasync(int fd) { return Fails(block::faults.sync) ? -1 : __real_fdatasync(fd); }

ssize_t __wrap_pwritev2(int fd, const iovec* parts, int count, off_t offset, int flags) {
  return Fails(block::faults.write) ? -1 : __real_pwritev2(fd, parts, count, offset, flags);
}

int __wrap_fallocate(int fd, int mode, off_t offset, off_t length) {
  return Fails(block::faults.fallocate) ? -1 : __real_fallocate(fd, mode, offset, length);
}
}
