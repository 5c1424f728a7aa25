#include "examples/store/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace store {
namespace {

std::string PartialName(const File& directory) {
  uint64_t suffix = 0;
  directory.Check(getrandom(&suffix, sizeof suffix, 0), "name a file in");
  return NewFile::kPrefix + std::to_string(suffix);
}

std::string PathOf(int fd) { return "/proc/self/fd/" + std::to_string(fd); }

constexpr off_t kCurrentPosition = -1;

off_t CheckedOffset(uint64_t offset) {
  if (offset > INT64_MAX / 2) throw std::runtime_error("the offset is beyond any file's end");
  return static_cast<off_t>(offset);
}

bool IsWholeBlocks(const iovec& part) {
  return (reinterpret_cast<uintptr_t>(part.iov_base) | part.iov_len) % kBlockSize == 0;
}

}  // namespace

Pages::Pages(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  bytes_ = {static_cast<std::byte*>(data), size};
}

Pages::~Pages() { munmap(bytes_.data(), bytes_.size()); }

File::File(int fd, std::string label) : fd_(fd), label_(std::move(label)) { Check(fd, "open"); }

File::~File() {
  if (fd_ >= 0) close(fd_);
  if (direct_fd_ >= 0) close(direct_fd_);
}

File File::Open(const std::string& path, int flags) {
  return File(open(path.c_str(), flags | O_CLOEXEC), path);
}

size_t File::Read(std::span<std::byte> into) const {
  return Transfer(preadv2, "read", kCurrentPosition, {{{into.data(), into.size()}}});
}

std::string File::Read(size_t size) const {
  std::string bytes(size, '\0');
  bytes.resize(Read(std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

void File::Write(std::span<const neap::Segment> segments) const {
  Transfer(pwritev2, "write", kCurrentPosition, segments);
}

void File::ReadAt(uint64_t offset, std::span<std::byte> into) const {
  if (Transfer(preadv2, "read", CheckedOffset(offset), {{{into.data(), into.size()}}}) <
      into.size()) {
    throw std::runtime_error(label_ + " ends too soon; was it changed behind the server's back?");
  }
}

void File::WriteAt(uint64_t offset, std::span<const neap::Segment> segments) const {
  Transfer(pwritev2, "write", CheckedOffset(offset), segments);
}

void File::AllowDirect() {
  // A file system without direct I/O refuses this, and the first descriptor then does everything.
  direct_fd_ = open(PathOf(fd_).c_str(), (fcntl(fd_, F_GETFL) & O_ACCMODE) | O_DIRECT | O_CLOEXEC);
}

size_t File::Transfer(Call call, const char* action, off_t offset,
                      std::span<const neap::Segment> segments) const {
  std::vector<iovec> parts;
  for (const neap::Segment& segment : segments) {
    if (segment.size > 0) parts.push_back({const_cast<void*>(segment.data), segment.size});
  }
  bool direct =
      direct_fd_ >= 0 && offset % kBlockSize == 0 && std::ranges::all_of(parts, IsWholeBlocks);
  size_t total = 0;
  for (std::span<iovec> left = parts; !left.empty();) {
    const ssize_t count = call(direct ? direct_fd_ : fd_, left.data(),
                               std::min(static_cast<int>(left.size()), IOV_MAX), offset, 0);
    if (count < 0 && errno == EINTR) continue;
    // The disk's blocks are larger, or a short transfer has left the rest unaligned.
    if (count < 0 && errno == EINVAL && std::exchange(direct, false)) continue;
    Check(count, action);
    if (count == 0) break;
    total += count;
    if (offset != kCurrentPosition) offset += count;
    size_t done = count;
    for (; !left.empty() && done >= left[0].iov_len; left = left.subspan(1)) {
      done -= left[0].iov_len;
    }
    if (done > 0) left[0] = {static_cast<char*>(left[0].iov_base) + done, left[0].iov_len - done};
  }
  return total;
}

void File::Sync() const { Check(fsync(fd_), "sync"); }

struct stat File::Stat() const {
  struct stat status {};
  Check(fstat(fd_, &status), "examine");
  return status;
}

void File::Check(ssize_t result, const char* action) const {
  if (result >= 0) return;
  const std::error_code cause(errno, std::generic_category());
  throw std::system_error(cause, std::string("cannot ") + action + " " + label_);
}

NewFile::NewFile(const File& scratch, const std::string& label)
    : scratch_(scratch), file_(CreateNamed(), label) {}

NewFile::NewFile(Unnamed, const File& scratch, const std::string& label)
    : scratch_(scratch), file_(CreateUnnamed(), label) {}

NewFile::~NewFile() {
  if (!partial_name_.empty()) unlinkat(scratch_.fd(), partial_name_.c_str(), 0);
}

int NewFile::CreateNamed() {
  partial_name_ = PartialName(scratch_);
  return openat(scratch_.fd(), partial_name_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                0666);
}

int NewFile::CreateUnnamed() {
  const int fd = openat(scratch_.fd(), ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  return fd >= 0 ? fd : CreateNamed();
}

void NewFile::Sync() {
  if (!synced_) file_.Sync();
  synced_ = true;
}

void NewFile::Commit(const File& directory, const std::string& name) {
  if (partial_name_.empty()) {
    // Only rename() can replace a file, and it needs a name to start from.
    partial_name_ = PartialName(scratch_);
    const std::string self = PathOf(file_.fd());
    file_.Check(
        linkat(AT_FDCWD, self.c_str(), scratch_.fd(), partial_name_.c_str(), AT_SYMLINK_FOLLOW),
        "create");
  }
  // In this order, a crash leaves either the old file or all of the new one.
  Sync();
  file_.Check(renameat(scratch_.fd(), partial_name_.c_str(), directory.fd(), name.c_str()),
              "create");
  partial_name_.clear();
  directory.Sync();
}

}  // namespace store
