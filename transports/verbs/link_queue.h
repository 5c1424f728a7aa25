// A receive queue for each link, for devices that cannot share one.
//
// An idle link has only its reserve posted. One whose peer asks for a wider window gets extras, and
// is granted no more than is posted. Only the peer can use up what is posted on a queue pair, so a
// link that falls idle asks it for empty SENDs.
#ifndef NEAP_TRANSPORTS_VERBS_LINK_QUEUE_H_
#define NEAP_TRANSPORTS_VERBS_LINK_QUEUE_H_

#include <cstdint>

#include "core/base/list.h"
#include "core/memory/slab.h"
#include "transports/verbs/receive_queue.h"

namespace neap::transports::verbs {

class Endpoint;
class LinkQueue;

// What the queues of one device share. It must outlive them.
class LinkQueues {
 public:
  // A first window, and as many again for updates and for frames that the application is reading.
  static constexpr uint32_t kReserve = 4;

  // There may be `max_links` queues, and each may have `max_depth` receives posted.
  LinkQueues(ReceivePool& pool, uint32_t max_links, uint32_t max_depth)
      : pool_(pool), max_links_(max_links), max_depth_(max_depth) {}

  uint32_t max_depth() const { return max_depth_; }
  // Posts what is due, and breaks each link whose queue pair refuses.
  void Refill();
  // Returns when to call again.
  Time Maintain(Time now);

 private:
  friend class LinkQueue;

  ReceivePool& pool_;
  const uint32_t max_links_;
  const uint32_t max_depth_;
  core::List<LinkQueue> due_;   // For a refill.
  core::List<LinkQueue> deep_;  // Those that have extras, or may get them.
  Time review_at_ = kNever;
};

class LinkQueue final : public ReceiveQueue, public core::SlabObject {
 public:
  LinkQueue(LinkQueues& all, Endpoint& endpoint)
      : ReceiveQueue(all.pool_), all_(all), endpoint_(endpoint) {}

  // Takes the reserve.
  absl::Status Open();
  // Posts it, once the queue pair has left the reset state. False if that refuses. Unless the peer
  // `returns_receives`, the queue never deepens.
  [[nodiscard]] bool Start(ibv_qp* qp, bool returns_receives);

  // The peer has asked for an update, and is one of `busy` that do.
  void OnAsked(uint32_t busy);
  // The window for a peer of which `undelivered` frames have arrived.
  uint8_t Grant(uint32_t undelivered) const;

 private:
  friend class LinkQueues;

  int PostChain(ibv_recv_wr* chain, ibv_recv_wr** refused) override {
    return ibv_post_recv(qp_, chain, refused);
  }
  void OnCompleted() override;
  void OnReleased() override { all_.due_.PushBack(due_); }

  bool Refill();
  void Review();

  LinkQueues& all_;
  Endpoint& endpoint_;
  ibv_qp* qp_ = nullptr;
  core::Hook<LinkQueue> due_{this};
  core::Hook<LinkQueue> deep_{this};
  bool may_deepen_ = false;
  bool asked_ = false;     // Since the last review.
  bool recalled_ = false;  // And nothing has arrived since, so asking again would only pile up.
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_LINK_QUEUE_H_
