#ifndef NEAP_CORE_FLOW_FLOW_TABLE_H_
#define NEAP_CORE_FLOW_FLOW_TABLE_H_

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "core/base/try_heap.h"
#include "core/wire/wire.h"

namespace neap::core {

// Owns one side's flows, or anything else that has a FlowId `id`. Most peers have only one, which
// takes no memory besides its own.
template <typename Flow, typename Delete = std::default_delete<Flow>>
class FlowTable {
 public:
  using Owner = std::unique_ptr<Flow, Delete>;

  FlowTable() = default;
  FlowTable(const FlowTable&) = delete;
  FlowTable& operator=(const FlowTable&) = delete;
  ~FlowTable() {
    if (!all_ && latest_ != nullptr) Delete()(std::exchange(latest_, nullptr));
    if (!all_) return;
    // A tree that could not finish growing does not destroy its values.
    for (auto& [id, flow] : *all_) flow.reset();
  }

  size_t size() const { return all_ ? all_->size() : latest_ != nullptr; }

  // Looks only among the results of recent calls of Find().
  [[gnu::always_inline]] Flow* FindRecent(FlowId id) const {
    if (Likely(latest_ != nullptr) && Likely(latest_->id == id)) return latest_;
    Flow* flow = all_ ? all_->RecentAt(id) : nullptr;
    return flow != nullptr && flow->id == id ? flow : nullptr;
  }
  [[gnu::always_inline]] Flow* Find(FlowId id) {
    Flow* recent = FindRecent(id);
    return Likely(recent != nullptr) || !all_ ? recent : LookUp(id);
  }
  // The one with the next higher id, or else the lowest. Null only if there is none.
  Flow* After(FlowId id) const {
    if (!all_) return latest_;
    const auto found = all_->upper_bound(id);
    return (found == all_->end() ? all_->begin() : found)->second.get();
  }

  // Passes null through. If the heap is exhausted, it destroys the flow and returns null.
  Flow* Add(Owner flow) {
    if (!flow) return nullptr;
    if (size() == 0) return latest_ = flow.release();
    Owner* slot = nullptr;
    TryHeap([&] {
      if (!all_) {
        auto all = std::make_unique<Map>();
        (*all)[latest_->id].reset(latest_);
        all_ = std::move(all);
      }
      if (all_->size() >= all_->recent.size())
        all_->recent = std::vector<Flow*>(2 * all_->recent.size());
      slot = &(*all_)[flow->id];
    });
    if (slot == nullptr) return nullptr;
    *slot = std::move(flow);
    return latest_ = slot->get();
  }
  void Erase(Flow& flow) {
    const Owner doomed(&flow);
    latest_ = nullptr;
    if (!all_) return;
    all_->RecentAt(flow.id) = nullptr;
    const auto found = all_->find(flow.id);
    static_cast<void>(found->second.release());
    all_->erase(found);
    if (all_->empty()) all_.reset();
  }

  // `visit` must neither add nor erase.
  template <typename Visit>
  void ForEach(Visit&& visit) const {
    if (all_) {
      for (const auto& [id, flow] : *all_) visit(*flow);
    } else if (latest_ != nullptr) {
      visit(*latest_);
    }
  }

 private:
  struct Map : absl::btree_map<FlowId, Owner> {
    Flow*& RecentAt(FlowId id) {
      return recent[(id.port() + static_cast<size_t>(id.lane())) & (recent.size() - 1)];
    }

    // A cache before the tree, of a power of two places.
    std::vector<Flow*> recent = std::vector<Flow*>(2);
  };

  [[gnu::noinline]] Flow* LookUp(FlowId id) {
    const auto found = all_->find(id);
    return found == all_->end() ? nullptr : latest_ = all_->RecentAt(id) = found->second.get();
  }

  Flow* latest_ = nullptr;  // Without `all_`, it is the only one, and owned.
  std::unique_ptr<Map> all_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_FLOW_TABLE_H_
