// Finds a node's calls by id and by deadline, each in constant time however many there are. It owns
// none. Owner thread only.
#ifndef NEAP_CORE_CALLS_CALL_TABLE_H_
#define NEAP_CORE_CALLS_CALL_TABLE_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "core/calls/call.h"

namespace neap::core::calls {

// An id is a serial number above the place of the call's slot, counted from 1.
class CallTable {
 public:
  size_t size() const { return size_; }

  // Makes sure that the next Add() needs no heap. False if there is no slot left.
  bool Reserve() {
    if (free_ != 0) return true;
    if (slots_.size() == kPlaceMask) return false;
    slots_.emplace_back();
    free_ = slots_.size();
    return true;
  }
  void Add(Call& call) {
    Slot& slot = slots_[free_ - 1];
    call.handle = NextId(std::exchange(free_, slot.next_free));
    slot.call = &call;
    ++size_;
    // Calls mostly have one timeout, and then their deadlines come in order.
    if (in_order_.empty() || call.deadline >= latest_) {
      latest_ = call.deadline;
      in_order_.PushBack(call.deadline_hook);
    } else {
      out_of_order_.Push(call, NanosOf(call.deadline));
    }
  }
  void Remove(Call& call) {
    const uint64_t place = call.handle & kPlaceMask;
    slots_[place - 1] = {nullptr, std::exchange(free_, place)};
    if (--size_ != 0 || slots_.size() <= kFewSlots) return;
    slots_ = std::vector<Slot>();
    free_ = 0;
  }

  // A new id in the slot of `id`.
  uint64_t NextId(uint64_t id) { return ++serial_ << kPlaceBits | (id & kPlaceMask); }
  // The call in that id's slot, or null. It may be another one by now.
  Call* Occupant(uint64_t id) const {
    const uint64_t index = (id & kPlaceMask) - 1;
    return index < slots_.size() ? slots_[index].call : nullptr;
  }
  template <typename Visit>
  void ForEach(Visit&& visit) {
    // NOLINTNEXTLINE(modernize-loop-convert): removing the last call may free the slots.
    for (size_t index = 0; index < slots_.size(); ++index) {
      if (slots_[index].call != nullptr) visit(*slots_[index].call);
    }
  }

  // The one whose deadline comes first, or null.
  Call* earliest() const {
    Call* listed = in_order_.front();
    Call* heaped = out_of_order_.top();
    return heaped == nullptr || (listed != nullptr && listed->deadline <= heaped->deadline)
               ? listed
               : heaped;
  }
  static void ForgetDeadline(Call& call) {
    call.deadline_hook.Unlink();
    call.LeaveHeap();
  }

 private:
  static constexpr int kPlaceBits = 24;
  static constexpr uint64_t kPlaceMask = (uint64_t{1} << kPlaceBits) - 1;
  static constexpr size_t kFewSlots = 1024;  // More go back once no call is left.

  struct Slot {
    Call* call = nullptr;
    uint64_t next_free = 0;
  };

  std::vector<Slot> slots_;
  uint64_t free_ = 0;  // The place of the first free slot, or 0.
  size_t size_ = 0;
  uint64_t serial_ = 0;
  List<Call> in_order_;
  Time latest_;
  Heap<Call> out_of_order_;
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_CALL_TABLE_H_
