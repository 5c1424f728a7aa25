// Fair turns by bytes, for all that waits in a line: peers at a port, flows for credit, and sends
// for the budget. It is start-time fair queueing. Each turn is charged by its size, and whoever has
// been charged the least goes next, so the size of a message makes no difference to a share.
//
// As in fq_codel, one that has been idle goes first for a turn, in the order of arrival. But those
// get only three quarters of the bytes while others wait, so a stream of newcomers starves nobody.
//
// Ownership: it owns none of its elements. Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_TURNS_H_
#define NEAP_CORE_FLOW_TURNS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/base/base.h"
#include "core/base/heap.h"

namespace neap::core {

// A base of whatever takes turns. It remembers its debt between them, and may change lines.
class Turn : public HeapNode {
 private:
  template <typename T>
  friend class Turns;

  int64_t start_ = 0;  // When its next turn is due, on its line's clock.
  uint32_t last_charge_ : 31 = 0;
  uint32_t fresh_ : 1 = 0;
};

template <typename T>
class Turns {
 public:
  // One that owes less than this counts as having been idle.
  static constexpr int64_t kLightDebt = 4 * kKiB;

  bool empty() const { return fresh_.empty() && others_.empty(); }
  // Whose turn it is, or null.
  T* front() const {
    return others_.empty() || (!fresh_.empty() && lead_ < kMaxLead) ? fresh_.top() : others_.top();
  }

  // The first of those that have been idle or have overtaken, whether or not it is their turn.
  T* first_fresh() const { return fresh_.top(); }

  static bool IsFresh(const T& element) { return static_cast<const Turn&>(element).fresh_; }

  // It leaves any other line. LeaveHeap() takes it out again, free of charge.
  void Join(T& element) {
    Turn& turn = element;
    // The upper bound matters only if its last turn was in a line with another clock.
    turn.start_ = std::clamp(turn.start_, clock_, clock_ + kLightDebt + turn.last_charge_);
    turn.fresh_ = turn.start_ < clock_ + kLightDebt;
    if (turn.fresh_) {
      arrivals_ = std::max(arrivals_, overtaker_) + kOvertakers;
      fresh_.Push(element, arrivals_);
    } else {
      others_.Push(element, turn.start_);
    }
  }

  // For one that moves between this line and another, and has to keep its debt.
  void Join(T& element, const Turns& other) {
    clock_ = std::max(clock_, other.clock_);
    arrivals_ = std::max(arrivals_, other.arrivals_);
    Join(element);
  }

  // For one that waits in such another line, and has to keep its place as well. Otherwise it could
  // be sent from the front of each to the back of the other for ever.
  void TakeOver(T& element) {
    (IsFresh(element) ? fresh_ : others_).Push(element, element.heap_key());
  }

  // Joins without its debt, and before those that have been idle.
  void Overtake(T& element) {
    Turn& turn = element;
    turn.LeaveHeap();
    turn.start_ = clock_;
    turn.fresh_ = true;
    const int64_t first = fresh_.empty() ? arrivals_ : fresh_.top()->heap_key();
    overtaker_ = std::max(overtaker_, first - kOvertakers) + 1;
    fresh_.Push(element, overtaker_);
  }

  // Ends the turn of front(), which has had that many bytes.
  void Charge(T& element, size_t size) {
    Turn& turn = element;
    turn.LeaveHeap();
    const int64_t bytes = std::min<int64_t>(static_cast<int64_t>(size), INT32_MAX);
    if (!turn.fresh_) clock_ = std::max(clock_, turn.start_);
    lead_ += turn.fresh_ ? bytes : -3 * bytes;
    if (lead_ < 0 || (turn.fresh_ && others_.empty())) lead_ = 0;
    turn.start_ = std::max(turn.start_, clock_) + bytes;
    turn.last_charge_ = static_cast<uint32_t>(bytes);
  }

  // For the part of its last turn that it has not used, before it joins again.
  static void Refund(T& element, size_t size) {
    static_cast<Turn&>(element).start_ -= static_cast<int64_t>(size);
  }

 private:
  static constexpr int64_t kMaxLead = 256 * kKiB;
  // So many may overtake for each that goes in the order of arrival, which thus never starves.
  static constexpr int64_t kOvertakers = 16;

  Heap<T> fresh_;
  Heap<T> others_;
  int64_t clock_ = 0;
  // The latest places that were given out among the fresh ones.
  int64_t arrivals_ = 0;
  int64_t overtaker_ = 0;
  int64_t lead_ = 0;  // The bytes by which the fresh ones are ahead of their share.
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_TURNS_H_
