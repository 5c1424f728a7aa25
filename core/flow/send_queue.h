// Holds one flow's messages until they are acknowledged, so that a new link can resend them.
//
// Entries lie back to back in a chain of pages. Small messages lie in their entry; the others have
// a Body, which the entry owns. Owner thread only.
#ifndef NEAP_CORE_FLOW_SEND_QUEUE_H_
#define NEAP_CORE_FLOW_SEND_QUEUE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

#include "core/base/base.h"
#include "core/memory/body.h"
#include "core/memory/slab.h"
#include "core/wire/wire.h"

namespace neap::core {

struct Entry {
  enum Flags : uint8_t {
    // Set when it is queued.
    kReport = 1,      // Success is reported too.
    kAckAwaited = 2,  // Something waits for its ack, so the receiver is asked not to delay that.
    kHasBody = 4,     // A Body pointer follows instead of the bytes. Cleared once that is freed.
    kInternal = 8,    // The application hears nothing of it.
    // It has an outcome other than delivery, and is skipped from now on.
    kGivenUp = 16,
    kUnreported = 32,  // The application has yet to hear that outcome.
    // It waits for a transfer. kAfterTransfer replaces this if the data moves. Otherwise kInternal
    // does, since the outcome of the transfer then covers both.
    kGated = 64,
    kAfterTransfer = 128,  // Data has moved, so if it is given up its outcome is unknown.
  };
  // Above this, copying into the entry would waste too much at the end of each page.
  static constexpr size_t kMaxInline = kKiB;

  static constexpr size_t SpanFor(size_t bytes) { return RoundUp(sizeof(Entry) + bytes, 8); }

  void Replace(Flags old_flag, Flags new_flag) { flags = (flags & ~old_flag) | new_flag; }
  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
  size_t size() const { return size_t{record.header_size} + record.payload_size; }
  Body*& body() { return *reinterpret_cast<Body**>(this + 1); }

  uint64_t tag;
  union {
    Time deadline = kNever;
    Entry* next_unreported;  // While it has kUnreported.
  };
  uint16_t span;  // The distance to the next entry.
  uint8_t flags;
  uint8_t outcome;
  neap_status cause;
  RecordHeader record;  // Last, so that it and the bytes behind it are the record on the wire.
};

// Entries whose outcome the application has yet to hear, in the order in which they got it.
class UnreportedEntries {
 public:
  Entry* front() const { return last_ != nullptr ? last_->next_unreported : nullptr; }
  void Push(Entry& entry) {
    entry.flags |= Entry::kUnreported;
    entry.next_unreported =
        last_ != nullptr ? std::exchange(last_->next_unreported, &entry) : &entry;
    last_ = &entry;
  }
  void Pop() {
    Entry& entry = *front();
    entry.flags &= ~Entry::kUnreported;
    last_->next_unreported = entry.next_unreported;
    if (last_ == &entry) last_ = nullptr;
  }

 private:
  Entry* last_ = nullptr;  // They form a ring.
};

struct QueuePage {
  static QueuePage& Of(Entry& entry) {
    auto* bytes = reinterpret_cast<std::byte*>(&entry);
    return *reinterpret_cast<QueuePage*>(bytes - reinterpret_cast<uintptr_t>(bytes) % kPageSize);
  }

  QueuePage* next = nullptr;
  bool plain = true;  // No entry has a flag, so an ack can free it unread.
  // These are set once there is a next page. The heads of all pages share a few sets of the cache,
  // so appending must not touch them.
  uint32_t end = 0;  // The offset behind the last entry.
  uint64_t end_sequence = 0;
  uint64_t end_weight = 0;
};

// A place in a queue: at an entry, or at its end.
struct Position {
  // Must not be called at the end.
  Entry& entry() {
    if (offset == page->end) {
      page = page->next;
      offset = sizeof(QueuePage);
    }
    return *reinterpret_cast<Entry*>(reinterpret_cast<std::byte*>(page) + offset);
  }
  void Pass(const Entry& entry) {
    offset += entry.span;
    weight += Weight(entry.size());
    ++sequence;
  }

  QueuePage* page = nullptr;
  size_t offset = 0;
  uint64_t sequence = 0;
  uint64_t weight = 0;  // The sum over all the earlier messages of the flow.
};

// How far a flow has been transmitted on the current link. A new link, or a receiver that has
// dropped data, moves it back. Always announced <= at.sequence.
struct Cursor {
  Position at;  // The next message to transmit.
  // The receiver knows of all messages before this one. Those from here up to `at` were given up,
  // and a skip is owed for them.
  uint64_t announced = 0;
  uint64_t asked = 0;   // The weight at which an ack was last asked for.
  uint32_t offset = 0;  // How much of the payload at `at` has been transmitted. 0 unless `begun`.
  uint32_t spent = 0;   // Of credit, on this link. Going back does not undo that.
  uint32_t wanted = 0;  // The weight for which credit has been asked at `at`, if any.
  bool asking = false;  // A WantFrame awaits its answer. There is never more than one.
  bool begun = false;   // Its BeginFrame has been transmitted.
};

class SendQueue {
 public:
  explicit SendQueue(uint64_t first) : head_{.sequence = first}, end_sequence_(first) {}

  bool empty() const { return head_.sequence == end_sequence_; }
  Position& head() { return head_; }
  Position end() const { return {tail_, tail_end_, end_sequence_, end_weight_}; }  // If not empty.
  uint64_t end_sequence() const { return end_sequence_; }
  size_t weight() const { return WeightFrom(head_); }
  size_t WeightFrom(const Position& at) const { return end_weight_ - at.weight; }
  // Whether all its entries lie in one page, and none has a flag.
  bool is_one_plain_page() const { return head_.page == tail_ && tail_ != nullptr && tail_->plain; }
  // Numbers an empty queue anew.
  void Restart(uint64_t first) { head_.sequence = end_sequence_ = first; }

  bool HasRoom(size_t span) const { return tail_end_ + span <= kPageSize; }
  // Takes the page. If the queue was empty, positions other than head() must be set to it anew.
  void AddPage(std::byte* memory) {
    auto* page = new (memory) QueuePage;
    if (tail_ == nullptr) {
      head_.page = page;
      head_.offset = sizeof(QueuePage);
    } else {
      tail_->end = static_cast<uint32_t>(tail_end_);
      tail_->next = page;
      tail_->end_sequence = end_sequence_;
      tail_->end_weight = end_weight_;
    }
    tail_ = page;
    tail_end_ = sizeof(QueuePage);
  }
  // The caller fills in the entry.
  Entry& Append(size_t span, size_t weight) {
    auto* entry = reinterpret_cast<Entry*>(reinterpret_cast<std::byte*>(tail_) + tail_end_);
    tail_end_ += span;
    end_weight_ += weight;
    ++end_sequence_;
    return *entry;
  }

  // Removes the entry at the head, and gives its page back if it was the last one there. Positions
  // that are no further than the new head must be set to it anew.
  void Pop(const Entry& entry, PageSource& pages) {
    head_.Pass(entry);
    QueuePage* page = head_.page;
    if (head_.offset != (page == tail_ ? tail_end_ : page->end)) return;
    head_.page = page->next;
    head_.offset = sizeof(QueuePage);
    if (page == tail_) {
      tail_ = nullptr;
      tail_end_ = kPageSize;
    }
    pages.GivePage(reinterpret_cast<std::byte*>(page));
  }

  // Removes whole plain pages that lie before `sequence`, and returns how many entries they had.
  // Positions must be set anew as after Pop().
  uint64_t PopPlainPages(uint64_t sequence, PageSource& pages) {
    const uint64_t first = head_.sequence;
    for (QueuePage* page = head_.page;
         page != tail_ && page->plain && page->end_sequence <= sequence; page = head_.page) {
      head_ = {page->next, sizeof(QueuePage), page->end_sequence, page->end_weight};
      pages.GivePage(reinterpret_cast<std::byte*>(page));
    }
    return head_.sequence - first;
  }

 private:
  Position head_;
  QueuePage* tail_ = nullptr;
  size_t tail_end_ = kPageSize;  // The offset behind its last entry. Without one, there is no room.
  uint64_t end_sequence_;
  uint64_t end_weight_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SEND_QUEUE_H_
