#ifndef NEAP_TRANSPORTS_VERBS_RECEIVE_QUEUE_H_
#define NEAP_TRANSPORTS_VERBS_RECEIVE_QUEUE_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/memory/pools.h"
#include "core/wire/wire.h"
#include "transports/verbs/common.h"
#include "transports/verbs/domain.h"
#include "transports/verbs/pinned_memory.h"
#include "transports/verbs/recaller.h"

namespace neap::transports::verbs {

// The receive queue that all of a device's links share. Its depth follows the load.
//
// The first `min_receives` slots are the reserve. They keep the buffers that they got at the start,
// so links drain however short memory is, and once the extra slots are gone, what stays pinned is
// what was pinned before. An extra slot gets a buffer from the ring for each use.
//
// A slot goes from posted, through Complete(), to Release().
class ReceiveQueue {
 public:
  ReceiveQueue(const Environment& environment, const Domain& domain, PinnedMemory& pinned)
      : environment_(environment), domain_(domain), pinned_(pinned) {}
  ReceiveQueue(const ReceiveQueue&) = delete;
  ReceiveQueue& operator=(const ReceiveQueue&) = delete;
  // The links' queue pairs must be gone.
  ~ReceiveQueue();

  // `cq` needs room for `max_depth` completions, and a batch of the recaller's.
  absl::Status Open(ibv_cq* cq, uint32_t max_depth);

  ibv_srq* srq() const { return srq_.get(); }
  Recaller& recaller() { return recaller_; }
  size_t fragment_size() const { return ring_->geometry().fragment_size; }
  size_t posted_bytes() const { return posted_ * (core::kFrameHeaderSize + fragment_size()); }
  // The slots that have a buffer, whether or not they are posted just now.
  uint32_t capacity() const { return slots_.size() - vacant_.size(); }
  // Senders may be waiting for slots that are not posted.
  bool low() const { return posted_ < reserve_ / 2; }

  // The device is done with the slot, which holds no frame. It is released.
  void Discard(uint32_t slot);
  // The device has written a frame of `size` bytes.
  void Complete(uint32_t slot, size_t size);
  core::Segments segments(uint32_t slot) const {
    return {slots_[slot].segments, slots_[slot].segment_count};
  }
  void Release(uint32_t slot);

  // Posts what is due. False if the device refuses even the reserve.
  [[nodiscard]] bool Refill();
  // Deepens the queue, at the next refill, for that many frames at once.
  void Expect(uint32_t frames);
  // The device has found the queue nearly empty.
  void OnLimit();
  void OnRecall(const ibv_wc& completion);
  // Returns when to call again.
  Time Maintain(Time now);

 private:
  static constexpr size_t kChainLength = 32;

  bool reserved(uint32_t slot) const { return slot < reserve_; }
  uint32_t surplus() const { return extras_posted_ - std::min(extras_posted_, depth_ - reserve_); }

  size_t Acquire(std::span<core::Receive> receives);
  size_t Post(std::span<const uint32_t> slots);
  bool PostExtras();
  void Deepen();
  void Recall();
  void EndRecall();

  const Environment& environment_;
  const Domain& domain_;
  PinnedMemory& pinned_;
  ibv_cq* cq_ = nullptr;
  std::unique_ptr<core::Ring> ring_;
  Handle<ibv_srq, ibv_destroy_srq> srq_;
  uint32_t max_segments_ = 0;

  std::vector<core::Receive> slots_;  // Without segments where there is no buffer.
  std::vector<uint32_t> returned_;    // Reserved slots that are to be posted again.
  std::vector<uint32_t> vacant_;      // Extra slots without a buffer.
  std::vector<ibv_sge> entries_;      // For the chain that is being posted.

  uint32_t reserve_ = 0;
  uint32_t depth_ = 0;  // How many receives should be posted.
  uint32_t posted_ = 0;
  uint32_t extras_posted_ = 0;
  uint32_t burst_ = 0;  // Frames since the last refill.
  uint32_t peak_ = 0;   // The largest burst since the last review.
  Time review_at_ = kNever;
  bool limit_armed_ = false;

  Recaller recaller_;
  uint32_t recall_left_ = 0;  // Empty messages that this run may still send.
  Time recall_at_{};
  Duration recall_delay_ = kIdleTime;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_RECEIVE_QUEUE_H_
