#ifndef NEAP_CORE_FLOW_FLOW_LIST_H_
#define NEAP_CORE_FLOW_FLOW_LIST_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "core/wire/wire.h"

namespace neap::core {

// Owns one side's flows, which have members `id` and `next`. Most peers use one or two, so a
// list with the latest in front is both the smallest and the quickest.
template <typename Flow>
class FlowList {
 public:
  FlowList() = default;
  FlowList(const FlowList&) = delete;
  FlowList& operator=(const FlowList&) = delete;
  ~FlowList() {
    // In a loop, since recursive destructors could overflow the stack.
    while (first_) first_ = std::move(first_->next);
  }

  size_t size() const { return size_; }

  // Looks only at the result of the last Find(), and returns null if that is another.
  Flow* FindLatest(FlowId id) {
    return Likely(first_ != nullptr) && Likely(first_->id == id) ? first_.get() : nullptr;
  }

  Flow* Find(FlowId id) {
    if (Flow* latest = FindLatest(id)) [[likely]]
      return latest;
    for (std::unique_ptr<Flow>* slot = &first_; *slot; slot = &(*slot)->next) {
      if ((*slot)->id != id) continue;
      std::unique_ptr<Flow> flow = std::move(*slot);
      *slot = std::move(flow->next);
      --size_;
      return Add(std::move(flow));
    }
    return nullptr;
  }

  // Passes null through.
  Flow* Add(std::unique_ptr<Flow> flow) {
    if (!flow) return nullptr;
    flow->next = std::move(first_);
    first_ = std::move(flow);
    ++size_;
    return first_.get();
  }

  // `visit` must not call Find().
  template <typename Visit>
  void ForEach(Visit&& visit) {
    for (Flow* flow = first_.get(); flow != nullptr; flow = flow->next.get()) visit(*flow);
  }

 private:
  std::unique_ptr<Flow> first_;
  size_t size_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_FLOW_LIST_H_
