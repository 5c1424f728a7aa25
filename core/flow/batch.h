// The events of one poll, and the small buffers that they point into. Owner thread only.
#ifndef NEAP_CORE_FLOW_BATCH_H_
#define NEAP_CORE_FLOW_BATCH_H_

#include <array>
#include <cstddef>
#include <span>

#include "core/base/base.h"
#include "core/memory/memory.h"
#include "core/wire/wire.h"

namespace neap::core {

// The arrays are left uninitialised, so that a quiet node never touches most of them.
class Batch {  // NOLINT(*-member-init)
 public:
  static constexpr size_t kCapacity = 1024;
  // The most pieces in which a transport may present the payload of a packed frame.
  static constexpr size_t kMaxFramePieces = 64;

  std::span<neap_event> events() { return {events_.data(), count_}; }
  bool empty() const { return count_ == 0; }
  size_t size() const { return count_; }
  bool full() const { return count_ >= limit_; }
  // It counts as full at this many events, until the next call or Clear().
  void Limit(size_t count) { limit_ = queued_bytes_ >= kMostQueuedBytes ? 0 : count; }
  // Whether another event fits at all, whatever the limit.
  bool has_place() const { return count_ < kCapacity; }
  // Whether the worst frame would fit. Only a header that straddles two pieces needs scratch.
  bool HasRoomForFrame() const {
    return count_ + kMaxPackedCount + kNotices <= limit_ &&
           segment_count_ + kMaxPackedCount + 2 * kMaxFramePieces < segments_.size() &&
           scratch_size_ + (kMaxFramePieces + kNotices) * NEAP_MAX_HEADER <= scratch_.size();
  }
  // Whether that many events about peers would fit, and the draft of a message that will be copied.
  // Frames leave room for some.
  bool HasRoomForNotices(size_t count) const {
    return count_ + count < kCapacity &&
           scratch_size_ + (count + 1) * NEAP_MAX_HEADER <= scratch_.size();
  }

  // An event is drafted in place, and counts only once it is committed.
  neap_event& draft() { return events_[count_]; }
  void Commit() { ++count_; }
  void Add(const neap_event& event) { events_[count_++] = event; }
  // Hides the events from `count` on. What they point into stays until Clear().
  void Truncate(size_t count) { count_ = count; }
  // Takes the caller's reference.
  void Add(Body* body) {
    Add(body->event);
    Hold(body);
  }
  // The same for the body that one of its events has become.
  void Hold(Body* body) { bodies_[body_count_++] = body; }

  // For one that has waited on its port. A batch takes about as many bytes of those as it would get
  // from links that are read in place, so a backlog does not make the application's batches longer.
  void AddQueued(Body* body) {
    Add(body);
    queued_bytes_ += body->size();
    if (queued_bytes_ >= kMostQueuedBytes) limit_ = 0;
  }

  Segment* next_segment() { return &segments_[segment_count_]; }
  void AddSegment(const void* data, size_t size) { segments_[segment_count_++] = {data, size}; }
  std::byte* AddScratch(size_t size) {
    scratch_size_ += size;
    return &scratch_[scratch_size_ - size];
  }
  // Takes back what was added for a draft that will not be committed.
  struct Mark {
    size_t segment_count;
    size_t scratch_size;
  };
  Mark mark() const { return {segment_count_, scratch_size_}; }
  void Restore(Mark mark) {
    segment_count_ = mark.segment_count;
    scratch_size_ = mark.scratch_size;
  }

  void Clear(Memory& memory) {
    for (Body* body : std::span(bodies_).first(body_count_)) memory.bodies().Unref(body);
    count_ = body_count_ = segment_count_ = scratch_size_ = 0;
    queued_bytes_ = 0;
    limit_ = kCapacity;
  }

 private:
  static constexpr size_t kNotices = 32;
  static constexpr size_t kMostQueuedBytes = kMiB;

  size_t queued_bytes_ = 0;
  size_t limit_ = kCapacity;
  size_t count_ = 0;
  size_t body_count_ = 0;
  size_t segment_count_ = 0;
  size_t scratch_size_ = 0;
  alignas(64) std::array<neap_event, kCapacity> events_;
  std::array<Segment, 2 * kCapacity> segments_;
  std::array<Body*, 2 * kCapacity> bodies_;  // With those of events that have been hidden.
  std::array<std::byte, 2 * kMaxFramePieces * NEAP_MAX_HEADER> scratch_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_BATCH_H_
