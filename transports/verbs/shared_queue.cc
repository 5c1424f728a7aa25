#include "transports/verbs/shared_queue.h"

#include <algorithm>
#include <cerrno>
#include <utility>

namespace neap::transports::verbs {

absl::Status SharedQueue::Open(ibv_cq* cq, uint32_t reserved) {
  cq_ = cq;
  if (absl::Status status = TakeReserve(reserved); !status.ok()) return status;
  srq_ = NewSrq();
  if (!srq_) return domain_.QueueFailure("a shared receive queue", errno);
  if (!Refill()) return Failure("post receives on " + domain_.name(), EIO);
  return absl::OkStatus();
}

SharedQueue::SrqHandle SharedQueue::NewSrq() const {
  ibv_srq_init_attr attributes{.attr = {.max_wr = max_depth(), .max_sge = pool().entries()}};
  return SrqHandle(ibv_create_srq(domain_.for_queues(), &attributes));
}

void SharedQueue::Rebuild() {
  SrqHandle fresh = NewSrq();
  if (!fresh) return;
  srq_ = std::move(fresh);
  DiscardPosted();
  depth = reserve();
  limit_armed_ = false;
  recall_delay_ = kIdleTime;
}

bool SharedQueue::Refill() {
  if (burst_ != 0) {
    peak_ = std::max(peak_, burst_);
    if (std::exchange(burst_, 0) >= depth / 2) Deepen();
  }
  if (!PostReserve()) return false;
  // Our own count misses receives that half-sent frames have taken. The device's event does not.
  // It is of no use while the queue cannot grow, and would only fire again and again.
  if (PostExtras() && !limit_armed_ && depth < max_depth() && !low()) {
    ibv_srq_attr attributes{.srq_limit = std::max(reserve() / 4, 1U)};
    ibv_modify_srq(srq(), &attributes, IBV_SRQ_LIMIT);
    limit_armed_ = true;  // Also if the device has no such event.
  }
  if (recaller_.running() && !recaller_.waiting() && !recall_over_) Recall();
  return true;
}

void SharedQueue::Expect(uint32_t frames) {
  frames = std::min(frames, max_depth());
  peak_ = std::max(peak_, frames / 4);
  if (frames <= depth) return;
  depth = frames;
  review_at_ = pool().environment().Now() + kIdleTime;
}

void SharedQueue::OnLimit() {
  limit_armed_ = false;
  Deepen();
}

void SharedQueue::Deepen() {
  depth = std::min(2 * depth, max_depth());
  peak_ = 0;
  review_at_ = pool().environment().Now() + kIdleTime;
}

// Sends the next batch. Receives complete oldest first, so one lap of the queue finds every extra.
void SharedQueue::Recall() {
  // Half of the reserve stays for the peers, which also keeps the limit event from firing.
  const uint32_t spare = posted() - std::min(posted(), reserve() / 2);
  const uint32_t count = std::min(
      {spare, recall_left_, Recaller::kBatchSize, depth == reserve() ? recall_left_ : surplus()});
  recall_over_ = surplus() == 0 || count == 0 || !recaller_.Send(count);
  recall_left_ -= count;
}

void SharedQueue::OnRecall(const ibv_wc& completion) {
  if (!recaller_.Complete(completion)) recall_left_ = 0;
}

void SharedQueue::EndRecall() {
  recaller_.Stop();
  recall_over_ = false;
  // A port that is down, or a receive that the device has lost, must not keep an idle node busy.
  recall_delay_ = surplus() == 0 ? kIdleTime : std::min(2 * recall_delay_, 30 * core::kSecond);
  recall_at_ = pool().environment().Now() + recall_delay_;
  pool().ring().DropCache();
}

Time SharedQueue::Maintain(Time now) {
  if (now >= review_at_) {
    // It grows at a burst of half its depth, and shrinks to four times the largest.
    const uint32_t lower = std::clamp(4 * std::exchange(peak_, 0), reserve(), depth);
    if (lower == reserve() || lower <= depth / 2) depth = lower;
    review_at_ = depth == reserve() ? kNever : now + kIdleTime;
  }
  if (depth == reserve()) pool().ring().DropCache();
  if (surplus() != 0 && !recaller_.running() && now >= recall_at_) {
    recall_left_ = posted();
    recaller_.Start(domain_, cq_, srq()) ? Recall() : EndRecall();
  }
  // The core does not see a recall as activity, and the pools need their upkeep after it.
  if (recaller_.running()) return std::min(review_at_, now + kIdleTime / 10);
  return std::min(review_at_, surplus() != 0 ? recall_at_ : kNever);
}

}  // namespace neap::transports::verbs
