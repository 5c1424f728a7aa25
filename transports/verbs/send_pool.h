#ifndef NEAP_TRANSPORTS_VERBS_SEND_POOL_H_
#define NEAP_TRANSPORTS_VERBS_SEND_POOL_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/link/body_ref.h"
#include "transports/verbs/common.h"
#include "transports/verbs/device_memory.h"
#include "transports/verbs/domain.h"
#include "transports/verbs/pinned_memory.h"
#include "transports/verbs/registry.h"

namespace neap::transports::verbs {

class SendQueue;

// A SEND or a piece of a move in flight, and what it holds until it completes.
struct Send {
  SendQueue* queue = nullptr;  // Null while the slot is free.
  Send* next = nullptr;
  core::BodyRef body;                       // Set if the payload is sent from where it lies...
  Registry::Entry* registration = nullptr;  // ...under this registration.
  DeviceMemory::Block block;
  uint32_t ring_end = 0;  // How far the link's own page is free once this has completed.
  uint32_t size = 0;      // Unless it is inline.
  uint8_t page_count = 0;
  bool piece = false;
};

// What a device's links share for sending: places in the completion queue, and pages to copy to.
//
// A link whose peer has stalled keeps what it has. So a link that is waiting for earlier SENDs
// gets only a share of what is still free, which falls as more links stall. One that is not gets
// its frame out whenever anything is left, from spare pages if the pool cannot grow.
class SendPool {
 public:
  // Where a link puts a chain together. Nothing in it outlives the post.
  struct Scratch {
    std::vector<ibv_send_wr> requests;
    std::vector<ibv_sge> entries;
    std::vector<std::byte> inline_bytes;
  };

  // `max_entries` is the most pieces that a frame is sent from.
  SendPool(const Environment& environment, const Domain& domain, PinnedMemory& pinned,
           uint32_t max_entries);
  SendPool(const SendPool&) = delete;
  SendPool& operator=(const SendPool&) = delete;
  ~SendPool() { pinned_.pages().Free(spare_pages_); }

  absl::Status Open();

  const Environment& environment() const { return environment_; }
  const Domain& domain() const { return domain_; }
  ibv_pd* pd() const { return domain_.for_memory(); }
  PinnedMemory& pinned() { return pinned_; }
  DeviceMemory& device_memory() { return device_memory_; }
  Scratch& scratch() { return scratch_; }
  uint32_t max_entries() const { return max_entries_; }
  // What the device has been seen to take inline. It only falls.
  uint32_t max_inline() const { return max_inline_; }
  void LimitInline(uint32_t size) { max_inline_ = std::min(max_inline_, size); }
  uint32_t max_read_entries() const {
    return std::clamp<uint32_t>(domain_.limits().max_sge_rd, 1, max_entries_);
  }

  // What a waiting link may hold in all.
  size_t slot_share() const { return free_count_ / 8; }
  size_t page_share() const { return (kPageAllowance - std::min(kPageAllowance, pages_out_)) / 2; }
  // An unsignalled SEND at the end of a burst keeps its slot until that link sends again.
  bool slots_plentiful() const { return free_count_ > kSendSlots * 3 / 4; }

  Send* TakeSlot(SendQueue& queue);  // Null if there is none.
  // All or none.
  [[nodiscard]] bool TakePages(Send& send, size_t count, bool may_use_spare);
  std::span<std::byte*> PagesOf(const Send& send) {
    return std::span(pages_).subspan(size_t{NumberOf(send)} * max_entries_, send.page_count);
  }
  // Gives back the slot and all that it holds.
  void Free(Send& send);

  uint32_t NumberOf(const Send& send) const { return &send - sends_.data(); }
  Send& at(uint32_t slot) { return sends_[slot]; }

 private:
  // 2 MiB covers 160 microseconds at 100 Gbit/s, and leaves most of a default RLIMIT_MEMLOCK.
  static constexpr size_t kPageAllowance = 2 * core::kMiB / kPageSize;
  static constexpr size_t kSpareFrames = 4;

  bool Allocate(std::span<std::byte*> pages);

  const Environment& environment_;
  const Domain& domain_;
  PinnedMemory& pinned_;
  const uint32_t max_entries_;
  uint32_t max_inline_;
  DeviceMemory device_memory_;
  Scratch scratch_;

  std::vector<Send> sends_;
  std::vector<std::byte*> pages_;  // `max_entries_` places for each slot.
  Send* free_ = nullptr;
  size_t free_count_ = kSendSlots;
  size_t pages_out_ = 0;
  // The same pages for the device's whole life, so that they pin no unit but their first.
  std::vector<std::byte*> spare_pages_;  // Sorted.
  std::vector<std::byte*> free_spare_pages_;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_SEND_POOL_H_
