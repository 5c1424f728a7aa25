#ifndef NEAP_TRANSPORTS_VERBS_RECEIVE_QUEUE_H_
#define NEAP_TRANSPORTS_VERBS_RECEIVE_QUEUE_H_

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/base/list.h"
#include "transports/verbs/receive_pool.h"

namespace neap::transports::verbs {

// What is posted on one of a device's receive queues, be it shared or a link's own.
//
// The slots of its reserve keep the buffers that they got at the start, so links drain however
// short memory is, and once the extras are gone, what stays pinned is what was pinned before. An
// extra gets a buffer from the ring for each use. A slot goes from posted, through Complete(), to
// Release().
//
// Ownership: the device's queue must be destroyed first. That ends its claim on what is posted.
class ReceiveQueue {
 public:
  ReceiveQueue(const ReceiveQueue&) = delete;
  ReceiveQueue& operator=(const ReceiveQueue&) = delete;

  // Senders may be waiting for slots that are not posted.
  bool low() const { return posted() < reserve() / 2; }

  // The device has written a frame of `size` bytes.
  void Complete(ReceiveSlot& slot, size_t size);
  void Release(ReceiveSlot& slot);
  // The device is done with the slot, which holds no frame.
  void Discard(ReceiveSlot& slot);
  // For a queue pair in the error state, which would flush at once whatever was posted. The reserve
  // is freed as it comes back.
  void Stop();

 protected:
  explicit ReceiveQueue(ReceivePool& pool) : pool_(pool) {}
  ~ReceiveQueue();

  ReceivePool& pool() const { return pool_; }
  uint32_t reserve() const { return reserve_; }
  bool stopped() const { return stopped_; }
  uint32_t posted() const { return posted_count_; }
  // The extras that are posted beyond the depth.
  uint32_t surplus() const { return extras_posted_ - std::min(extras_posted_, depth - reserve_); }
  // Receives complete oldest first. This many have to, until no extra is posted.
  uint32_t DistanceToLastExtra() const;

  // Once. It fails with the reason why memory could not be had.
  absl::Status TakeReserve(uint32_t count);
  // False if the device refuses.
  [[nodiscard]] bool PostReserve();
  // False if fewer were posted than are due.
  bool PostExtras();
  // For when the device's queue has been destroyed, which yields no completions.
  void DiscardPosted();

  uint32_t depth = 0;  // How many receives should be posted. It is at least the reserve.

 private:
  virtual int PostChain(ibv_recv_wr* chain, ibv_recv_wr** refused) = 0;
  virtual void OnCompleted() = 0;
  virtual void OnReleased() {}

  size_t Post(std::span<ReceiveSlot* const> slots);
  void Unpost(ReceiveSlot& slot);

  ReceivePool& pool_;
  core::List<ReceiveSlot> posted_;    // Oldest first.
  core::List<ReceiveSlot> held_;      // With a frame.
  core::List<ReceiveSlot> returned_;  // Of the reserve, and to be posted again.
  uint32_t reserve_ = 0;
  uint32_t posted_count_ = 0;
  uint32_t extras_posted_ = 0;
  bool stopped_ = false;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_RECEIVE_QUEUE_H_
