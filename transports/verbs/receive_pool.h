#ifndef NEAP_TRANSPORTS_VERBS_RECEIVE_POOL_H_
#define NEAP_TRANSPORTS_VERBS_RECEIVE_POOL_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "core/base/list.h"
#include "core/memory/pools.h"
#include "core/wire/wire.h"
#include "transports/verbs/common.h"
#include "transports/verbs/pinned_memory.h"

namespace neap::transports::verbs {

class ReceiveQueue;

// A receive, under the number that its completion gives.
struct ReceiveSlot {
  core::Segments segments() const { return {buffer.segments, buffer.segment_count}; }

  core::Hook<ReceiveSlot> hook{this};
  core::Receive buffer;           // Without segments while the slot is vacant.
  ReceiveQueue* queue = nullptr;  // Also null if that has gone before the frame in the buffer.
  uint32_t number = 0;
  bool reserved = false;  // Its queue posts the same buffer again and again.
};

// The receives of all of a device's queues, with buffers from the ring plugin. Those beyond the
// queues' reserves are the extras, which share one limit.
//
// Ownership: it must outlive the queues. It frees whatever is left.
class ReceivePool {
 public:
  static constexpr size_t kChainLength = 32;

  explicit ReceivePool(const Environment& environment) : environment_(environment) {}
  ReceivePool(const ReceivePool&) = delete;
  ReceivePool& operator=(const ReceivePool&) = delete;
  ~ReceivePool();

  // A receive may have `max_entries` pieces. It takes no buffers yet. The two memories may be the
  // same, and must outlive it.
  absl::Status Open(uint32_t max_entries, uint32_t max_extras, PinnedMemory& for_extras,
                    PinnedMemory& for_reserves);

  // Before any is taken.
  void LimitExtras(size_t count) { max_extras_ = std::min<size_t>(max_extras_, count); }

  const Environment& environment() const { return environment_; }
  PinnedMemory& pinned(bool reserved) const { return *sources_[reserved ? 1 : 0].pinned; }
  core::Ring& ring(bool reserved = false) const { return *sources_[reserved ? 1 : 0].ring; }
  uint32_t entries() const { return ring().geometry().max_segments; }
  size_t fragment_size() const { return ring().geometry().fragment_size; }
  size_t receive_size() const { return core::kFrameHeaderSize + fragment_size(); }
  size_t posted_bytes() const { return posted_ * receive_size(); }
  uint32_t max_extras() const { return max_extras_; }
  uint32_t extras() const { return extras_; }
  uint32_t reserved() const { return reserved_; }
  ReceiveSlot& at(uint32_t number) { return slots_[number]; }

  // Fills a prefix of up to kChainLength `slots`, and returns its length. Only taking reserved ones
  // needs the heap.
  size_t Take(std::span<ReceiveSlot*> slots, ReceiveQueue& queue, bool reserved);
  void Free(ReceiveSlot& slot);

 private:
  friend class ReceiveQueue;

  struct Source {
    PinnedMemory* pinned = nullptr;
    std::unique_ptr<core::Ring> ring;
  };

  void Grow(size_t size);

  const Environment& environment_;
  std::array<Source, 2> sources_;  // Of extras, and of reserves.
  core::List<ReceiveSlot> vacant_;
  std::deque<ReceiveSlot> slots_;
  uint32_t max_extras_ = 0;
  uint32_t extras_ = 0;
  uint32_t reserved_ = 0;

  // The queues' own.
  std::vector<ibv_sge> entries_;  // For the chain that is being posted.
  size_t posted_ = 0;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_RECEIVE_POOL_H_
