#include "transports/shm/shared_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>

#include "absl/strings/str_format.h"
#include "transports/shm/records.h"

namespace neap::transports::shm {
namespace {

// A file that cannot shrink cannot cause SIGBUS.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

const char* FindFaultInOffer(const Descriptor& memfd, const Setup& offer) {
  if (!IsRingSize(offer.ring_size)) return "its ring size is not allowed";
  if (!HasPlacedRecords(offer)) return "its records are misplaced";
  return FindFault(memfd, FileSize(offer.ring_size));
}

}  // namespace

SharedFile::SharedFile(std::byte* data, const Setup& setup) : data_(data), setup_(setup) {}

SharedFile::SharedFile(SharedFile&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), setup_(other.setup_) {}

SharedFile::~SharedFile() {
  if (data_ != nullptr) munmap(data_, FileSize(setup_.ring_size));
}

absl::StatusOr<SharedFile> SharedFile::Map(const Descriptor& memfd, const Setup& setup) {
  std::byte* data = MapShared(memfd, FileSize(setup.ring_size), PROT_READ | PROT_WRITE);
  if (data == nullptr) return SystemError("map a memfd", errno);
  return SharedFile(data, setup);
}

absl::StatusOr<SharedFile> SharedFile::Create(const Setup& offer, Descriptor& memfd) {
  absl::StatusOr<Descriptor> created = NewMemfd("neap-link", FileSize(offer.ring_size));
  if (!created.ok()) return created.status();
  memfd = *std::move(created);
  return Map(memfd, offer);
}

absl::StatusOr<SharedFile> SharedFile::Open(const Descriptor& memfd, const Setup& offer) {
  if (const char* fault = FindFaultInOffer(memfd, offer)) {
    return core::Fail(NEAP_INVALID_ARGUMENT,
                      absl::StrFormat("the memory that it offers is refused: %s", fault));
  }
  return Map(memfd, offer);
}

std::span<std::byte> SharedFile::record_pages() const {
  const size_t last = std::max(std::ranges::max(setup_.records[kDialler]),
                               std::ranges::max(setup_.records[kAcceptor]));
  return {data_, core::RoundUp(last + kLine, core::SystemPageSize())};
}

std::span<std::byte> SharedFile::small_ring_pages() const {
  const size_t page = core::SystemPageSize();
  return {data_ + std::max(kRecordAreaSize / page * page, record_pages().size()),
          data_ + core::RoundUp(kRecordAreaSize + 2 * kSmallRingSize, page)};
}

absl::StatusOr<Descriptor> NewMemfd(const char* name, size_t size) {
  // The kernel would answer with a signal that ends the process.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
    return core::Forbidden(absl::StrFormat(
        "a link's memory is a file of %d KiB; raise the limit on file size (ulimit -f)",
        size / core::kKiB));
  }
  Descriptor memfd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memfd.valid() || ftruncate(memfd.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(memfd.get(), F_ADD_SEALS, kSeals) != 0) {
    return SandboxError("create a memfd", errno, "memfd_create(), ftruncate() and fcntl()");
  }
  return memfd;
}

const char* FindFault(const Descriptor& memfd, size_t size) {
  // The seals come first: only memory has them, so the later calls cannot block.
  const int seals = fcntl(memfd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals) return "it is not a memfd with a sealed size";
  if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0 ||
      (fcntl(memfd.get(), F_GETFL) & O_ACCMODE) != O_RDWR) {
    return "it is not writable";
  }
  // A hole in huge pages may be impossible to fill, and that is SIGBUS too.
  struct statfs system {};
  if (fstatfs(memfd.get(), &system) != 0 || system.f_type != TMPFS_MAGIC) {
    return "it is not made of ordinary pages";
  }
  struct stat file {};
  if (fstat(memfd.get(), &file) != 0 || static_cast<size_t>(file.st_size) != size) {
    return "its size does not match its layout";
  }
  return nullptr;
}

std::byte* MapShared(const Descriptor& memfd, size_t size, int access) {
  // After mlockall(), a mapping that can be touched would be filled at once, past the budget.
  void* data = mmap(nullptr, size, PROT_NONE, MAP_SHARED, memfd.get(), 0);
  if (data == MAP_FAILED) return nullptr;
  munlock(data, size);
  if (mprotect(data, size, access) != 0) {
    munmap(data, size);
    return nullptr;
  }
  madvise(data, size, MADV_NOHUGEPAGE);  // One would hold more than was charged.
  madvise(data, size, MADV_DONTFORK);    // A child neither spoils the file nor keeps it alive.
  return static_cast<std::byte*>(data);
}

bool Populate(std::span<std::byte> pages) {
  // Kernels before 5.14 lack it, and fault instead.
  return madvise(pages.data(), pages.size(), MADV_POPULATE_WRITE) == 0 || errno != ENOMEM;
}

void Punch(std::span<std::byte> pages) {
  if (madvise(pages.data(), pages.size(), MADV_REMOVE) == 0) return;
  // The application has locked all its memory, and locked pages cannot be removed.
  munlock(pages.data(), pages.size());
  madvise(pages.data(), pages.size(), MADV_REMOVE);
}

}  // namespace neap::transports::shm
