// One link's memfd, mapped. It keeps no descriptor, and charges nothing. Owner thread only.
#ifndef NEAP_TRANSPORTS_SHM_SHARED_FILE_H_
#define NEAP_TRANSPORTS_SHM_SHARED_FILE_H_

#include <cstddef>
#include <span>

#include "transports/event_loop.h"
#include "transports/shm/layout.h"

namespace neap::transports::shm {

class SharedFile {
 public:
  // Makes and seals a file with that layout.
  static absl::StatusOr<SharedFile> Create(const Setup& offer, Descriptor& memfd);
  // Believes nothing of either argument. NEAP_INVALID_ARGUMENT says that the peer is at fault.
  static absl::StatusOr<SharedFile> Open(const Descriptor& memfd, const Setup& offer);

  SharedFile(SharedFile&& other) noexcept;
  ~SharedFile();

  const Setup& setup() const { return setup_; }
  template <typename T>
  T& record(Side side, RecordKind kind) const {
    return *reinterpret_cast<T*>(data_ + setup_.records[side][kind]);
  }
  // The front of that tier's place, which is what is used if the sides agree on `ring_size`.
  std::span<std::byte> tier(Side writer, Tier tier, size_t ring_size) const {
    return {data_ + TierOffset(writer, tier, setup_.ring_size), TierSize(tier, ring_size)};
  }

  // The pages that stay for as long as the link does. If pages are large, those of the records may
  // hold the small rings too, and then the second is empty.
  std::span<std::byte> record_pages() const;
  std::span<std::byte> small_ring_pages() const;
  size_t base_size() const { return record_pages().size() + small_ring_pages().size(); }

 private:
  SharedFile(std::byte* data, const Setup& setup);
  static absl::StatusOr<SharedFile> Map(const Descriptor& memfd, const Setup& setup);

  std::byte* data_;
  Setup setup_;
};

// A sealed file, still without pages. A sandbox may forbid that.
absl::StatusOr<Descriptor> NewMemfd(const char* name, size_t size);
// Why a peer's file is not safe to map at that size, or null.
const char* FindFault(const Descriptor& memfd, size_t size);
// Null, with errno set, on failure. `access` is as for mmap().
std::byte* MapShared(const Descriptor& memfd, size_t size, int access);

// These two take pages of the system's size. The kernel would round a part of one up.
//
// Makes whole pages resident in one call. False if the system has no memory for them.
[[nodiscard]] bool Populate(std::span<std::byte> pages);
// Frees whole pages, in both processes. They read as zeroes afterwards, which fills them again.
void Punch(std::span<std::byte> pages);

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_SHARED_FILE_H_
