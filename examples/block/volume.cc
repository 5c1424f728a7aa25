#include "examples/block/volume.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <vector>

namespace block {
namespace {

// An attribute keeps the file a plain image, and goes away if the file is replaced.
constexpr const char* kCleanRunAttribute = "user.neap.clean_run";

}  // namespace

Volume::Volume(const std::string& path, uint64_t size)
    : path_(path),
      size_(size),
      file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), path) {
  Prepare();
  while (run_ == 0) file_.Check(getrandom(&run_, sizeof run_, 0), "number this run of");
  if (fgetxattr(file_.fd(), kCleanRunAttribute, &clean_run_, sizeof clean_run_) !=
      sizeof clean_run_) {
    clean_run_ = 0;
  }
}

void Volume::Prepare() {
  // The lock outlasts the last write of a server that is killed, so runs never overlap.
  const int locked = flock(file_.fd(), LOCK_EX | LOCK_NB);
  if (locked < 0 && errno == EWOULDBLOCK) {
    throw std::runtime_error(path_ + " is in use by another server; stop it, or name another file");
  }
  file_.Check(locked, "lock");

  const struct stat status = file_.Stat();
  if (!S_ISREG(status.st_mode)) {
    throw std::runtime_error(path_ + " is not a regular file; name one, or one to be created");
  }
  if (status.st_size == 0) {
    file_.Check(ftruncate(file_.fd(), static_cast<off_t>(size_)), "set the size of");
  } else if (static_cast<uint64_t>(status.st_size) != size_) {
    throw std::runtime_error(path_ + " has " + std::to_string(status.st_size) + " bytes, and not " +
                             std::to_string(size_) +
                             "; give that as --size, or resize it with truncate(1)");
  }
  // A flush is worth nothing unless the file's size and name are on the disk too.
  file_.Sync();
  store::File::Open(std::filesystem::canonical(path_).parent_path(), O_DIRECTORY).Sync();
}

bool Volume::ReadIfCached(uint64_t offset, std::span<std::byte> into) const {
  const iovec part{into.data(), into.size()};
  return preadv2(file_.fd(), &part, 1, static_cast<off_t>(offset), RWF_NOWAIT) == std::ssize(into);
}

// False if the file system has no such mode.
bool Volume::TryFallocate(int mode, uint64_t offset, uint64_t length, const char* action) const {
  if (length == 0) return true;
  const auto result =
      TEMP_FAILURE_RETRY(fallocate(file_.fd(), mode | FALLOC_FL_KEEP_SIZE,
                                   static_cast<off_t>(offset), static_cast<off_t>(length)));
  if (result < 0 && (errno == EOPNOTSUPP || errno == ENOSYS)) return false;
  file_.Check(result, action);
  return true;
}

void Volume::Trim(uint64_t offset, uint64_t length) const {
  TryFallocate(FALLOC_FL_PUNCH_HOLE, offset, length, "trim");
}

void Volume::Zero(uint64_t offset, uint64_t length, bool may_trim) const {
  if (may_trim && TryFallocate(FALLOC_FL_PUNCH_HOLE, offset, length, "zero")) return;
  if (TryFallocate(FALLOC_FL_ZERO_RANGE, offset, length, "zero")) return;
  const std::vector<std::byte> zeroes(std::min<uint64_t>(length, 256 << 10));
  for (uint64_t done = 0; done < length; done += zeroes.size()) {
    const neap::Segment part{zeroes.data(), std::min<uint64_t>(zeroes.size(), length - done)};
    Write(offset + done, {&part, 1});
  }
}

void Volume::Sync() {
  // Linux reports a failed write-back once and may drop its pages, so a second try would lie.
  if (sync_error_ == 0 && TEMP_FAILURE_RETRY(fdatasync(file_.fd())) < 0) sync_error_ = errno;
  if (sync_error_ == 0) return;
  throw std::runtime_error("cannot sync " + path_ + ": " + std::strerror(sync_error_) +
                           "; writes may be lost, so every flush fails until the disk is mended "
                           "and the server is restarted");
}

void Volume::Finish() {
  Sync();
  // If this fails or is lost, clients merely take the stop for a crash.
  fsetxattr(file_.fd(), kCleanRunAttribute, &run_, sizeof run_, 0);
}

}  // namespace block
