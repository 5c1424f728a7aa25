#include "transports/verbs/receive_queue.h"

#include <array>
#include <cerrno>
#include <utility>

namespace neap::transports::verbs {

ReceiveQueue::~ReceiveQueue() {
  // Destroying the queue yields no completions, but ends the device's claim on what is posted.
  recaller_.Stop();
  srq_.reset();
  for (const core::Receive& receive : slots_) {
    if (receive.segments != nullptr) ring_->Release({&receive, 1});
  }
}

absl::Status ReceiveQueue::Open(ibv_cq* cq, uint32_t max_depth) {
  cq_ = cq;
  auto ring = environment_.memory.factory().NewRing(
      pinned_.pages(), pinned_.chunks(), core::kFrameHeaderSize,
      std::min<uint32_t>(domain_.limits().max_srq_sge, kMaxFramePages + 1));
  if (!ring.ok()) return ring.status();
  ring_ = *std::move(ring);

  slots_.resize(max_depth);
  // Giving a slot back must need no memory.
  vacant_.reserve(max_depth);
  returned_.reserve(max_depth);
  reserve_ = depth_ = std::min(environment_.options.min_receives, max_depth);
  if (Acquire(std::span(slots_).first(reserve_)) < reserve_) return pinned_.Refusal();
  for (uint32_t slot = 0; slot < max_depth; ++slot) {
    (reserved(slot) ? returned_ : vacant_).push_back(slot);
    max_segments_ = std::max(max_segments_, slots_[slot].segment_count);
  }
  entries_.resize(kChainLength * max_segments_);

  ibv_srq_init_attr attributes{.attr = {.max_wr = max_depth, .max_sge = max_segments_}};
  srq_.reset(ibv_create_srq(domain_.for_queues(), &attributes));
  if (!srq_) return PinFailure("create a shared receive queue on " + domain_.name(), errno);
  if (!Refill()) return Failure("post receives on " + domain_.name(), EIO);
  return absl::OkStatus();
}

void ReceiveQueue::Discard(uint32_t slot) {
  --posted_;
  if (!reserved(slot)) --extras_posted_;
  Release(slot);
}

void ReceiveQueue::Complete(uint32_t slot, size_t size) {
  --posted_;
  ++burst_;
  if (reserved(slot)) return;
  --extras_posted_;
  ring_->Trim(slots_[slot], size);
}

void ReceiveQueue::Release(uint32_t slot) {
  if (reserved(slot)) return returned_.push_back(slot);
  ring_->Release({&slots_[slot], 1});
  slots_[slot] = {};
  vacant_.push_back(slot);
}

size_t ReceiveQueue::Acquire(std::span<core::Receive> receives) {
  size_t count = 0;
  pinned_.Insist([&] {
    count += ring_->Acquire(receives.subspan(count));
    return count == receives.size();
  });
  std::fill(receives.begin() + static_cast<ptrdiff_t>(count), receives.end(), core::Receive{});
  return count;
}

// Posts one chain, and returns how many of the slots the device took.
size_t ReceiveQueue::Post(std::span<const uint32_t> slots) {
  std::array<ibv_recv_wr, kChainLength> chain;
  ibv_sge* entry = entries_.data();
  for (size_t index = 0; index < slots.size(); ++index) {
    const core::Segments buffer = segments(slots[index]);
    NEAP_ASSERT(buffer.size() <= max_segments_);
    chain[index] = {.wr_id = WorkId(Work::kReceive, slots[index]),
                    .next = index + 1 == slots.size() ? nullptr : &chain[index + 1],
                    .sg_list = entry,
                    .num_sge = static_cast<int>(buffer.size())};
    for (const core::Segment& part : buffer) *entry++ = pinned_.Describe(part.data, part.size);
  }
  ibv_recv_wr* refused = nullptr;
  const int error = ibv_post_srq_recv(srq(), chain.data(), &refused);
  size_t taken = error == 0 ? slots.size() : 0;
  if (refused != nullptr) taken = refused - chain.data();
  posted_ += taken;
  return taken;
}

// False if fewer were posted than are due.
bool ReceiveQueue::PostExtras() {
  if (extras_posted_ >= depth_ - reserve_) return true;
  size_t due = std::min(ring_->RefillCount(extras_posted_, depth_ - reserve_), vacant_.size());
  while (due != 0) {
    std::array<core::Receive, kChainLength> receives;
    std::array<uint32_t, kChainLength> slots;
    const size_t wanted = std::min(due, kChainLength);
    const size_t count = Acquire(std::span(receives).first(wanted));
    if (count == 0) return false;
    for (size_t index = 0; index < count; ++index) {
      slots[index] = vacant_.back();
      vacant_.pop_back();
      slots_[slots[index]] = receives[index];
    }
    const size_t taken = Post(std::span(slots).first(count));
    extras_posted_ += taken;
    for (size_t index = taken; index < count; ++index) Release(slots[index]);
    if (taken < wanted) return false;
    due -= taken;
  }
  return true;
}

bool ReceiveQueue::Refill() {
  if (burst_ != 0) {
    peak_ = std::max(peak_, burst_);
    if (std::exchange(burst_, 0) >= depth_ / 2) Deepen();
  }
  while (!returned_.empty()) {
    const size_t count = std::min(returned_.size(), kChainLength);
    const size_t taken = Post(std::span(returned_).first(count));
    returned_.erase(returned_.begin(), returned_.begin() + static_cast<ptrdiff_t>(taken));
    if (taken == 0) return false;
  }
  // Our own count misses receives that half-sent frames have taken. The device's event does not.
  // It is of no use while the queue cannot grow, and would only fire again and again.
  if (PostExtras() && !limit_armed_ && depth_ < slots_.size() && !low()) {
    ibv_srq_attr attributes{.srq_limit = std::max(reserve_ / 4, 1U)};
    ibv_modify_srq(srq(), &attributes, IBV_SRQ_LIMIT);
    limit_armed_ = true;  // Also if the device has no such event.
  }
  if (recaller_.running() && !recaller_.waiting()) Recall();
  return true;
}

void ReceiveQueue::Expect(uint32_t frames) {
  frames = std::min<uint32_t>(frames, slots_.size());
  peak_ = std::max(peak_, frames / 4);
  if (frames <= depth_) return;
  depth_ = frames;
  review_at_ = environment_.Now() + kIdleTime;
}

void ReceiveQueue::OnLimit() {
  limit_armed_ = false;
  Deepen();
}

void ReceiveQueue::Deepen() {
  depth_ = std::min<uint32_t>(2 * depth_, slots_.size());
  peak_ = 0;
  review_at_ = environment_.Now() + kIdleTime;
}

// Sends the next batch. Receives complete oldest first, so one lap of the queue finds every extra.
void ReceiveQueue::Recall() {
  if (surplus() == 0 || recall_left_ == 0) return EndRecall();
  // Half of the reserve stays for the peers, which also keeps the limit event from firing.
  const uint32_t spare = posted_ - std::min(posted_, reserve_ / 2);
  const uint32_t count = std::min(
      {spare, recall_left_, Recaller::kBatchSize, depth_ == reserve_ ? recall_left_ : surplus()});
  if (count == 0 || !recaller_.Send(count)) return EndRecall();
  recall_left_ -= count;
}

void ReceiveQueue::OnRecall(const ibv_wc& completion) {
  if (!recaller_.Complete(completion)) recall_left_ = 0;
}

void ReceiveQueue::EndRecall() {
  recaller_.Stop();
  // A port that is down, or a receive that the device has lost, must not keep an idle node busy.
  recall_delay_ = surplus() == 0 ? kIdleTime : std::min(2 * recall_delay_, 30 * core::kSecond);
  recall_at_ = environment_.Now() + recall_delay_;
  ring_->DropCache();
}

Time ReceiveQueue::Maintain(Time now) {
  if (now >= review_at_) {
    // It grows at a burst of half its depth, and shrinks to four times the largest.
    const uint32_t depth = std::clamp(4 * std::exchange(peak_, 0), reserve_, depth_);
    if (depth == reserve_ || depth <= depth_ / 2) depth_ = depth;
    review_at_ = depth_ == reserve_ ? kNever : now + kIdleTime;
  }
  if (depth_ == reserve_) ring_->DropCache();
  if (surplus() != 0 && !recaller_.running() && now >= recall_at_) {
    recall_left_ = posted_;
    recaller_.Start(domain_, cq_, srq()) ? Recall() : EndRecall();
  }
  // The core does not see a recall as activity, and the pools need their upkeep after it.
  if (recaller_.running()) return std::min(review_at_, now + kIdleTime / 10);
  return std::min(review_at_, surplus() != 0 ? recall_at_ : kNever);
}

}  // namespace neap::transports::verbs
