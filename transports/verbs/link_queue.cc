#include "transports/verbs/link_queue.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "transports/verbs/endpoint.h"

namespace neap::transports::verbs {

void LinkQueues::Refill() {
  while (LinkQueue* queue = due_.PopFront()) {
    if (!queue->Refill()) queue->endpoint_.Break("the queue pair takes no more receives");
  }
}

Time LinkQueues::Maintain(Time now) {
  bool idle = deep_.empty();
  if (now >= review_at_) {
    idle = true;
    for (LinkQueue& queue : deep_) {
      idle = idle && !queue.asked_;
      queue.Review();
    }
    review_at_ = deep_.empty() ? kNever : now + kIdleTime;
  }
  if (idle) pool_.ring().DropCache();
  return review_at_;
}

absl::Status LinkQueue::Open() {
  if (pool().reserved() <= (all_.max_links_ - 1) * LinkQueues::kReserve) {
    return TakeReserve(LinkQueues::kReserve);
  }
  return core::Fail(
      NEAP_NO_MEMORY,
      absl::StrFormat("there are receives for only %d RDMA links; restart with more memory.budget "
                      "or locked memory, or a smaller ring.fragment_size",
                      all_.max_links_));
}

bool LinkQueue::Start(ibv_qp* qp, bool returns_receives) {
  qp_ = qp;
  may_deepen_ = returns_receives;
  return Refill();
}

bool LinkQueue::Refill() {
  if (stopped()) return true;
  if (!PostReserve()) return false;
  PostExtras();
  return true;
}

void LinkQueue::OnCompleted() {
  recalled_ = false;
  all_.due_.PushBack(due_);
}

void LinkQueue::OnAsked(uint32_t busy) {
  if (!may_deepen_) return;
  asked_ = true;
  // A quarter of the extras is left for frames that have arrived, and for links that are starting.
  const uint32_t share = reserve() + pool().max_extras() * 3 / 4 / busy;
  depth = std::min({2 * depth, share, all_.max_depth_});
  all_.deep_.PushBack(deep_);
  all_.review_at_ = std::min(all_.review_at_, pool().environment().Now() + kIdleTime);
}

// One receive is left for an update. What the batch holds of the reserve is about to be posted
// again.
uint8_t LinkQueue::Grant(uint32_t undelivered) const {
  return std::clamp<uint32_t>(std::min(posted() + undelivered, depth), reserve(), UINT8_MAX + 1) -
         1;
}

void LinkQueue::Review() {
  if (std::exchange(asked_, false)) return;
  depth = reserve();
  if (surplus() == 0 || stopped()) return deep_.Unlink();
  if (!std::exchange(recalled_, true)) endpoint_.Recall(DistanceToLastExtra());
}

}  // namespace neap::transports::verbs
