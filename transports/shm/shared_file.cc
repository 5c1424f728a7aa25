#include "transports/shm/shared_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <bitset>
#include <cerrno>

#include "absl/strings/str_format.h"

namespace neap::transports::shm {
namespace {

// A file that cannot shrink cannot cause SIGBUS.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

bool HasPlacedRecords(const Setup& setup) {
  std::bitset<kRecordAreaSize / kLine> taken;
  for (const auto& side : setup.records) {
    for (const uint32_t offset : side) {
      if (offset >= kRecordAreaSize || offset % kLine != 0 || taken[offset / kLine]) return false;
      taken.set(offset / kLine);
    }
  }
  return true;
}

const char* FindFault(const Descriptor& memfd, const Setup& offer) {
  if (!IsRingSize(offer.ring_size)) return "its ring size is not allowed";
  if (!HasPlacedRecords(offer)) return "its records are misplaced";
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
  if (fstat(memfd.get(), &file) != 0 ||
      static_cast<size_t>(file.st_size) != FileSize(offer.ring_size)) {
    return "its size does not match its layout";
  }
  return nullptr;
}

}  // namespace

// The record area as the arena of a pool of its own. The pages go with the file.
class SharedFile::Records final : public core::Arena {
 public:
  explicit Records(std::byte* area) : area_(area) {}

  absl::Status Place(const core::PoolFactory& factory, const core::Clock& clock, Setup& setup) {
    auto pool = factory.NewRecordPool(*this, clock, stats_, {});
    if (!pool.ok()) return pool.status();
    pool_ = *std::move(pool);
    for (auto& side : setup.records) {
      for (uint32_t& offset : side) {
        const auto* record =
            static_cast<std::byte*>(pool_->Allocate(NEAP_RECORD_CONNECTION_STATUS));
        offset = record != nullptr ? record - area_ : UINT32_MAX;
      }
    }
    if (HasPlacedRecords(setup)) return absl::OkStatus();
    return core::Fail(NEAP_BAD_PLUGIN,
                      "the records plugin cannot place six records in 32 KiB of shared memory; "
                      "change allocators.records");
  }

  neap_status Map(size_t size, size_t /*alignment*/, core::Region& region) override {
    if (size > kRecordAreaSize - used_) return NEAP_NO_MEMORY;
    std::byte* data = area_ + used_;
    region = {data, reinterpret_cast<uintptr_t>(data), core::RoundUp(size, core::kPageSize)};
    used_ += region.size;
    return NEAP_OK;
  }
  neap_status Unmap(const core::Region& /*region*/) override { return NEAP_OK; }
  bool FencePassed(uint64_t /*fence*/) override { return true; }

 private:
  std::byte* const area_;
  size_t used_ = 0;
  core::PoolStats stats_;  // Not published: these pages are counted with the rings.
  std::unique_ptr<core::RecordPool> pool_;
};

SharedFile::SharedFile(std::byte* data, const Setup& setup) : data_(data), setup_(setup) {}

SharedFile::SharedFile(SharedFile&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      setup_(other.setup_),
      records_(std::move(other.records_)) {}

SharedFile::~SharedFile() {
  records_.reset();
  if (data_ != nullptr) munmap(data_, FileSize(setup_.ring_size));
}

absl::StatusOr<SharedFile> SharedFile::Map(const Descriptor& memfd, const Setup& setup) {
  const size_t size = FileSize(setup.ring_size);
  // After mlockall(), a mapping that can be touched would be filled at once, past the budget.
  void* data = mmap(nullptr, size, PROT_NONE, MAP_SHARED, memfd.get(), 0);
  if (data == MAP_FAILED) return SystemError("map a memfd", errno);
  SharedFile file(static_cast<std::byte*>(data), setup);
  munlock(data, size);
  if (mprotect(data, size, PROT_READ | PROT_WRITE) != 0) return SystemError("map a memfd", errno);
  madvise(data, size, MADV_NOHUGEPAGE);  // One would hold more than was charged.
  madvise(data, size, MADV_DONTFORK);    // A child neither spoils the rings nor keeps them alive.
  return file;
}

absl::StatusOr<SharedFile> SharedFile::Create(size_t ring_size, const core::PoolFactory& factory,
                                              const core::Clock& clock, Descriptor& memfd) {
  absl::StatusOr<Descriptor> created = NewMemfd(ring_size);
  if (!created.ok()) return created.status();
  memfd = *std::move(created);
  absl::StatusOr<SharedFile> file = Map(memfd, {.ring_size = static_cast<uint32_t>(ring_size)});
  if (!file.ok()) return file;
  file->records_ = std::make_unique<Records>(file->data_);
  const absl::Status status = file->records_->Place(factory, clock, file->setup_);
  if (!status.ok()) return status;
  return file;
}

absl::StatusOr<SharedFile> SharedFile::Open(const Descriptor& memfd, const Setup& offer) {
  if (const char* fault = FindFault(memfd, offer)) {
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

absl::StatusOr<Descriptor> NewMemfd(size_t ring_size) {
  const size_t size = FileSize(ring_size);
  // The kernel would answer with a signal that ends the process.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
    return core::Forbidden(absl::StrFormat(
        "a link's memory is a file of %d KiB; raise the limit on file size (ulimit -f)",
        size / core::kKiB));
  }
  Descriptor memfd(memfd_create("neap-link", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memfd.valid() || ftruncate(memfd.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(memfd.get(), F_ADD_SEALS, kSeals) != 0) {
    return SandboxError("create a memfd", errno, "memfd_create(), ftruncate() and fcntl()");
  }
  return memfd;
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
