#ifndef NEAP_TRANSPORTS_VERBS_PINNED_MEMORY_H_
#define NEAP_TRANSPORTS_VERBS_PINNED_MEMORY_H_

#include <cstdint>
#include <memory>

#include "core/memory/host_arena.h"
#include "core/memory/pools.h"
#include "transports/verbs/common.h"
#include "transports/verbs/domain.h"

namespace neap::transports::verbs {

// The pools behind one device's receives and sends. Their regions are charged to the node's link
// account, and registered for as long as they are mapped.
//
// Ownership: all that was taken from the pools must be back before this goes.
class PinnedMemory final : private core::Arena, private core::Registrar {
 public:
  PinnedMemory(const Environment& environment, const Domain& domain);
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;
  ~PinnedMemory() override;

  absl::Status Open();
  // What is taken from now on must leave room for the state of new peers.
  void EndReserve() { margin_ = kStateMargin; }
  // And it only adds speed, so it leaves as much as it takes, for the queue pairs of new peers.
  void BeginExtras() { extras_from_ = mapped_; }

  core::PagePool& pages() { return *pages_; }
  core::ChunkPool& chunks() { return *chunks_; }

  // For bytes that lie in these pools.
  ibv_sge Describe(const void* data, size_t size) const;

  // Runs `attempt`, which takes memory and says whether it got enough. If not, the node gives up
  // its caches and it runs once more. After that the pools do not try to grow for a while.
  template <typename Attempt>
  bool Insist(Attempt&& attempt) {
    if (attempt()) return true;
    if (!Relieve()) return false;
    if (attempt()) return true;
    Pause();
    return false;
  }
  // Why the pools last failed to grow.
  absl::Status Refusal() const;

 private:
  // Small, because an idle device keeps whole units pinned.
  static constexpr size_t kUnitSize = 128 * core::kKiB;
  static constexpr size_t kStateMargin = 256 * core::kKiB;

  neap_status Map(size_t size, size_t alignment, core::Region& region) override;
  neap_status Unmap(const core::Region& region) override;
  neap_status Register(core::Region& region) override;
  neap_status Deregister(const core::Region& region) override;
  // Nothing is freed to these pools before its completion.
  bool FencePassed(uint64_t /*fence*/) override { return true; }

  bool Relieve();
  void Pause();

  const Environment& environment_;
  const Domain& domain_;
  core::HostArena arena_;
  size_t mapped_ = 0;
  size_t margin_ = 0;
  size_t extras_from_ = SIZE_MAX;
  Time paused_until_;
  neap_status refusal_ = NEAP_OK;
  int pin_error_ = 0;
  bool warned_ = false;
  std::unique_ptr<core::PagePool> pages_;
  std::unique_ptr<core::ChunkPool> chunks_;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_PINNED_MEMORY_H_
