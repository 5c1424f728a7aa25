#ifndef NEAP_CORE_MEMORY_BODY_H_
#define NEAP_CORE_MEMORY_BODY_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/base/base.h"
#include "core/memory/block.h"
#include "core/memory/budget.h"
#include "core/memory/pools.h"

namespace neap::core {

class Memory;

// Calls `visit(data, size)` for each piece of the `size` bytes that start at `offset`.
template <typename Visit>
void ForEachPiece(Segments segments, size_t offset, size_t size, Visit&& visit) {
  for (const Segment* segment = segments.data(); size != 0; ++segment) {
    if (offset >= segment->size) {
      offset -= segment->size;
      continue;
    }
    const size_t piece = std::min(size, segment->size - offset);
    visit(static_cast<std::byte*>(const_cast<void*>(segment->data)) + offset, piece);
    size -= piece;
    offset = 0;
  }
}

// Copies `size` bytes between two lists of segments.
void CopySegments(Segments to, size_t to_offset, Segments from, size_t from_offset, size_t size);

// A message with memory of its own: queued, kept, being reassembled, or waiting for its ack.
//
// Ownership: the BodyStore makes it with one reference, and frees it with the last.
// Threading: owner thread only, but an application may read `event` anywhere while it keeps it.
class Body {
 public:
  enum class Storage : uint8_t {
    kInline,    // Right behind the header.
    kPooled,    // Pages and chunks; each segment starts on a page boundary.
    kGrown,     // The same, but taken a step at a time.
    kBorrowed,  // The application's buffers.
    kTaken,     // Where it arrived, in pages that a receive ring has given up.
    kBlock,     // At the start of a Block, which it owns.
  };

  Segments segments() const { return {event.payload, event.segment_count}; }
  size_t size() const { return event.payload_size; }
  // How many bytes at the end of the payload have no memory yet.
  size_t missing() const {
    return storage == Storage::kGrown ? Less(size(), size_t{steps_} * kGrowthStep) : 0;
  }
  std::byte* header() { return static_cast<std::byte*>(const_cast<void*>(event.header)); }
  // Null unless it has one. The place behind its one segment holds it.
  Block* block() const {
    return storage == Storage::kBlock
               ? static_cast<Block*>(const_cast<void*>(event.payload[1].data))
               : nullptr;
  }
  uint16_t references() const { return references_; }
  // Whether it has another holder besides the caller, such as a link that is writing it.
  bool shared() const { return references_ > 1; }

  neap_event event;  // `internal` points back here.
  Body* next = nullptr;
  Memory* memory = nullptr;
  Account* account = nullptr;  // Which `cost` is charged to.
  uint64_t fence = kNoFence;   // Its chunks stay hot until this has passed.
  uint32_t cost = 0;
  Storage storage : 3 = Storage::kInline;

 private:
  friend class BodyStore;

  static constexpr size_t kGrowthStep = kMiB;

  uint16_t steps_ : 13 = 0;
  uint16_t references_ = 1;
  // A short table of segments, the header and an inline payload follow.
};

// A queue of bodies, linked through `next`. It holds no references of its own.
class BodyQueue {
 public:
  bool empty() const { return head_ == nullptr; }
  Body* front() const { return head_; }
  void Push(Body* body) {
    body->next = nullptr;
    (empty() ? head_ : tail_->next) = body;
    tail_ = body;
  }
  Body* Pop() {
    Body* body = head_;
    if (body != nullptr) head_ = body->next;
    return body;
  }

 private:
  Body* head_ = nullptr;
  Body* tail_ = nullptr;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_BODY_H_
