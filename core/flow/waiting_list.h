#ifndef NEAP_CORE_FLOW_WAITING_LIST_H_
#define NEAP_CORE_FLOW_WAITING_LIST_H_

#include "core/base/clock.h"
#include "core/base/list.h"
#include "core/base/stats.h"

namespace neap::core {

// All of a node that waits for one kind of thing, oldest first, so that a stall can show. A T has a
// member `since`, and must be removed before it goes. Owner thread only.
template <typename T>
class WaitingList {
 public:
  // The gauge is kept at the oldest one's `since`.
  explicit WaitingList(Counter& gauge) : gauge_(gauge) {}

  bool empty() const { return list_.empty(); }
  T* oldest() const { return list_.front(); }

  void Add(Hook<T>& hook) {
    list_.PushBack(hook);
    Publish();
  }
  void Remove(Hook<T>& hook) {
    hook.Unlink();
    Publish();
  }

 private:
  void Publish() { gauge_.Set(list_.empty() ? 0 : NanosOf(oldest()->since)); }

  Counter& gauge_;
  List<T> list_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_WAITING_LIST_H_
