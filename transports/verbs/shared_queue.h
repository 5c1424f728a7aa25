#ifndef NEAP_TRANSPORTS_VERBS_SHARED_QUEUE_H_
#define NEAP_TRANSPORTS_VERBS_SHARED_QUEUE_H_

#include <cstdint>

#include "transports/verbs/common.h"
#include "transports/verbs/domain.h"
#include "transports/verbs/recaller.h"
#include "transports/verbs/receive_queue.h"

namespace neap::transports::verbs {

// The receive queue that all of a device's links share. Its depth follows the load.
//
// Ownership: the links' queue pairs must go first.
class SharedQueue final : public ReceiveQueue {
 public:
  SharedQueue(ReceivePool& receives, const Domain& domain)
      : ReceiveQueue(receives), domain_(domain) {}

  // `cq` needs room for these and the pool's extras, and for a batch of the recaller's.
  absl::Status Open(ibv_cq* cq, uint32_t reserved);

  ibv_srq* srq() const { return srq_.get(); }
  Recaller& recaller() { return recaller_; }
  // The slots that have a buffer, whether or not they are posted just now.
  uint32_t capacity() const { return reserve() + pool().extras(); }

  // Posts what is due. False if the device refuses even the reserve.
  [[nodiscard]] bool Refill();
  // Deepens the queue, at the next refill, for that many frames at once.
  void Expect(uint32_t frames);
  // The device has found the queue nearly empty.
  void OnLimit();
  void OnRecall(const ibv_wc& completion);

  // Some providers erase a queue pair's completions with it. So the completion queue must have been
  // emptied just before either of these calls.
  bool recall_over() const { return recall_over_; }
  void EndRecall();
  // Replaces the device's queue, which no link may be using. That brings back any receive which a
  // dying link took without a completion.
  void Rebuild();

  // Returns when to call again.
  Time Maintain(Time now);

 private:
  using SrqHandle = Handle<ibv_srq, ibv_destroy_srq>;

  int PostChain(ibv_recv_wr* chain, ibv_recv_wr** refused) override {
    return ibv_post_srq_recv(srq(), chain, refused);
  }
  void OnCompleted() override { ++burst_; }

  uint32_t max_depth() const { return reserve() + pool().max_extras(); }
  SrqHandle NewSrq() const;
  void Deepen();
  void Recall();

  const Domain& domain_;
  ibv_cq* cq_ = nullptr;
  SrqHandle srq_;

  uint32_t burst_ = 0;  // Frames since the last refill.
  uint32_t peak_ = 0;   // The largest burst since the last review.
  Time review_at_ = kNever;
  bool limit_armed_ = false;

  Recaller recaller_;
  bool recall_over_ = false;
  uint32_t recall_left_ = 0;  // Empty messages that this run may still send.
  Time recall_at_;
  Duration recall_delay_ = kIdleTime;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_SHARED_QUEUE_H_
