#include "transports/verbs/receive_pool.h"

#include <algorithm>
#include <array>
#include <utility>

namespace neap::transports::verbs {

ReceivePool::~ReceivePool() {
  for (ReceiveSlot& slot : slots_) {
    if (slot.buffer.segments != nullptr) Free(slot);
  }
}

absl::Status ReceivePool::Open(uint32_t max_entries, uint32_t max_extras, PinnedMemory& for_extras,
                               PinnedMemory& for_reserves) {
  sources_[0].pinned = &for_extras;
  sources_[1].pinned = &for_reserves;
  for (Source& source : sources_) {
    auto made = environment_.memory.factory().NewRing(
        source.pinned->pages(), source.pinned->chunks(), core::kFrameHeaderSize,
        std::min<uint32_t>(max_entries, kMaxFramePages + 1));
    if (!made.ok()) return made.status();
    source.ring = *std::move(made);
  }
  entries_.resize(kChainLength * entries());
  max_extras_ = max_extras;
  Grow(max_extras);
  return absl::OkStatus();
}

void ReceivePool::Grow(size_t size) {
  while (slots_.size() < size) {
    ReceiveSlot& slot = slots_.emplace_back();
    slot.number = slots_.size() - 1;
    vacant_.PushBack(slot.hook);
  }
}

size_t ReceivePool::Take(std::span<ReceiveSlot*> slots, ReceiveQueue& queue, bool reserved) {
  if (reserved) Grow(max_extras_ + reserved_ + slots.size());
  const size_t wanted =
      reserved ? slots.size() : std::min<size_t>(slots.size(), max_extras_ - extras_);
  std::array<core::Receive, kChainLength> buffers;
  size_t count = 0;
  pinned(reserved).Insist([&] {
    if (count < wanted)
      count += ring(reserved).Acquire(std::span(buffers).subspan(count, wanted - count));
    return count == wanted;
  });
  for (size_t index = 0; index < count; ++index) {
    ReceiveSlot& slot = *(slots[index] = vacant_.PopFront());
    slot.buffer = buffers[index];
    slot.queue = &queue;
    slot.reserved = reserved;
  }
  (reserved ? reserved_ : extras_) += count;
  return count;
}

void ReceivePool::Free(ReceiveSlot& slot) {
  ring(slot.reserved).Release({&slot.buffer, 1});
  if (slot.reserved) ring(true).DropCache();  // No refill is coming for it.
  slot.buffer = {};
  slot.queue = nullptr;
  --(slot.reserved ? reserved_ : extras_);
  slot.hook.Unlink();
  vacant_.PushFront(slot.hook);
}

}  // namespace neap::transports::verbs
