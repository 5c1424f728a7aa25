#include "transports/verbs/receive_queue.h"

#include <array>

#include "transports/verbs/registry.h"

namespace neap::transports::verbs {
namespace {

using Chain = std::array<ReceiveSlot*, ReceivePool::kChainLength>;

}  // namespace

ReceiveQueue::~ReceiveQueue() {
  pool_.posted_ -= posted_count_;
  for (ReceiveSlot& slot : posted_) pool_.Free(slot);
  for (ReceiveSlot& slot : returned_) pool_.Free(slot);
  // The current batch of events may point into these.
  while (ReceiveSlot* slot = held_.PopFront()) slot->queue = nullptr;
}

absl::Status ReceiveQueue::TakeReserve(uint32_t count) {
  while (reserve_ < count) {
    Chain chain;
    const std::span wanted =
        std::span(chain).first(std::min<size_t>(count - reserve_, chain.size()));
    const size_t taken = pool_.Take(wanted, *this, /*reserved=*/true);
    for (ReceiveSlot* slot : wanted.first(taken)) returned_.PushBack(slot->hook);
    depth = reserve_ += taken;
    if (taken < wanted.size()) return pool_.pinned(/*reserved=*/true).Refusal();
  }
  return absl::OkStatus();
}

void ReceiveQueue::Unpost(ReceiveSlot& slot) {
  slot.hook.Unlink();
  --posted_count_;
  --pool_.posted_;
  if (!slot.reserved) --extras_posted_;
}

void ReceiveQueue::Complete(ReceiveSlot& slot, size_t size) {
  Unpost(slot);
  held_.PushBack(slot.hook);
  if (!slot.reserved) pool_.ring().Trim(slot.buffer, size);
  OnCompleted();
}

void ReceiveQueue::Release(ReceiveSlot& slot) {
  if (slot.reserved && !stopped_) {
    slot.hook.Unlink();
    returned_.PushBack(slot.hook);
  } else {
    pool_.Free(slot);
  }
  OnReleased();
}

void ReceiveQueue::Discard(ReceiveSlot& slot) {
  Unpost(slot);
  Release(slot);
}

void ReceiveQueue::Stop() {
  stopped_ = true;
  for (ReceiveSlot& slot : returned_) pool_.Free(slot);
}

void ReceiveQueue::DiscardPosted() {
  for (ReceiveSlot& slot : posted_) Discard(slot);
}

uint32_t ReceiveQueue::DistanceToLastExtra() const {
  uint32_t position = 0;
  uint32_t distance = 0;
  for (const ReceiveSlot& slot : posted_) {
    ++position;
    if (!slot.reserved) distance = position;
  }
  return distance;
}

// Posts one chain, and returns how many of the slots the device took.
size_t ReceiveQueue::Post(std::span<ReceiveSlot* const> slots) {
  std::array<ibv_recv_wr, ReceivePool::kChainLength> chain;
  ibv_sge* entry = pool_.entries_.data();
  for (size_t index = 0; index < slots.size(); ++index) {
    const core::Segments buffer = slots[index]->segments();
    NEAP_ASSERT(buffer.size() <= pool_.entries());
    chain[index] = {.wr_id = WorkId(Work::kReceive, slots[index]->number),
                    .next = index + 1 == slots.size() ? nullptr : &chain[index + 1],
                    .sg_list = entry,
                    .num_sge = static_cast<int>(buffer.size())};
    const PinnedMemory& pinned = pool_.pinned(slots[index]->reserved);
    for (const core::Segment& part : buffer) *entry++ = pinned.Describe(part.data, part.size);
  }
  ibv_recv_wr* refused = nullptr;
  size_t taken = PostChain(chain.data(), &refused) == 0 ? slots.size() : 0;
  if (refused != nullptr) taken = refused - chain.data();
  for (ReceiveSlot* slot : slots.first(taken)) {
    slot->hook.Unlink();
    posted_.PushBack(slot->hook);
  }
  posted_count_ += taken;
  pool_.posted_ += taken;
  return taken;
}

bool ReceiveQueue::PostReserve() {
  while (!returned_.empty()) {
    Chain chain;
    size_t count = 0;
    for (ReceiveSlot& slot : returned_) {
      chain[count++] = &slot;
      if (count == chain.size()) break;
    }
    if (Post(std::span(chain).first(count)) == 0) return false;
  }
  return true;
}

bool ReceiveQueue::PostExtras() {
  if (extras_posted_ >= depth - reserve_) return true;
  size_t due = std::min<size_t>(pool_.ring().RefillCount(extras_posted_, depth - reserve_),
                                pool_.max_extras() - pool_.extras());
  while (due != 0) {
    if (pool_.environment().registry.out_of_time()) return false;
    Chain chain;
    const std::span wanted = std::span(chain).first(std::min(due, chain.size()));
    const std::span slots = wanted.first(pool_.Take(wanted, *this, /*reserved=*/false));
    if (slots.empty()) return false;
    const size_t taken = Post(slots);
    extras_posted_ += taken;
    for (ReceiveSlot* slot : slots.subspan(taken)) pool_.Free(*slot);
    if (taken < wanted.size()) return false;
    due -= taken;
  }
  return true;
}

}  // namespace neap::transports::verbs
