// Files as the store needs them. Every call may block, and throws std::system_error on failure.
#ifndef NEAP_EXAMPLES_STORE_FILE_H_
#define NEAP_EXAMPLES_STORE_FILE_H_

#include <sys/stat.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "neap.hpp"

namespace store {

// Direct I/O moves whole blocks between aligned places. This size suits all common disks.
inline constexpr size_t kBlockSize = 4096;

// Aligned memory, resident only once it is touched.
class Pages {
 public:
  explicit Pages(size_t size);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

// An open file or directory.
class File {
 public:
  // Takes over the result of open() or the like, throwing if that failed. Errors show `label`.
  File(int fd, std::string label);
  File(File&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)),
        direct_fd_(std::exchange(other.direct_fd_, -1)),
        label_(std::move(other.label_)) {}
  File& operator=(File&&) = delete;
  ~File();

  static File Open(const std::string& path, int flags);

  // These go on from where the last one ended, so they suit a pipe. A read is short only at the
  // end.
  size_t Read(std::span<std::byte> into) const;
  std::string Read(size_t size) const;
  void Write(std::span<const neap::Segment> segments) const;

  // These move all the bytes. After AllowDirect(), whole aligned blocks bypass the page cache where
  // the file system allows it. Anything else, such as an object's tail, goes through the cache.
  void ReadAt(uint64_t offset, std::span<std::byte> into) const;
  void WriteAt(uint64_t offset, std::span<const neap::Segment> segments) const;
  void AllowDirect();

  void Sync() const;
  struct stat Stat() const;

  // Throws "cannot ACTION LABEL: CAUSE" if a system call's `result` is negative.
  void Check(ssize_t result, const char* action) const;

  int fd() const { return fd_; }

 private:
  using Call = ssize_t (*)(int fd, const iovec* parts, int count, off_t offset, int flags);
  size_t Transfer(Call call, const char* action, off_t offset,
                  std::span<const neap::Segment> segments) const;

  int fd_;
  int direct_fd_ = -1;  // A second one, since O_DIRECT belongs to the descriptor.
  std::string label_;
};

// A file that gets its name only once it is whole and on disk. Without Commit() it vanishes.
class NewFile {
 public:
  // Until Commit(), the file has this prefix and a random suffix.
  static constexpr const char* kPrefix = ".neap-partial-";

  // `scratch` is the directory to write in. It must outlive this.
  NewFile(const File& scratch, const std::string& label);

  // Where the file system can, this kind has no name at all, so even SIGKILL leaves nothing.
  struct Unnamed {};
  NewFile(Unnamed, const File& scratch, const std::string& label);

  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  File& file() { return file_; }

  // Does the first half of Commit() now. Nothing may be written afterwards.
  void Sync();

  // Atomically creates or replaces `name` in `directory`, in a way that survives a power cut.
  void Commit(const File& directory, const std::string& name);

 private:
  int CreateNamed();
  int CreateUnnamed();

  const File& scratch_;
  std::string partial_name_;  // Empty while the file has none.
  File file_;
  bool synced_ = false;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_FILE_H_
