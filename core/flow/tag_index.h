// Finds one peer's queued messages by their tags, so that a cancel does not walk the queues.
//
// Most programs never cancel, so it is built only for one that does. Nothing is ever removed for
// being acknowledged. Instead the caller checks each place, and the index is dropped once it is
// full. Its memory is charged to sending. Owner thread only.
#ifndef NEAP_CORE_FLOW_TAG_INDEX_H_
#define NEAP_CORE_FLOW_TAG_INDEX_H_

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/flow/send_queue.h"
#include "core/memory/memory.h"

namespace neap::core {

class TagIndex {
 public:
  // The entry exists only as long as its flow has not passed that number.
  struct Place {
    Entry* entry;
    uint64_t sequence;
    FlowId flow;
    uint32_t next = 0;  // With the same tag, counted from 1.
  };

  static size_t Cost(size_t capacity) {
    return capacity * (sizeof(Place) + 3 * sizeof(Map::value_type));
  }

  // The caller has made sure that there is room for its cost.
  // The map gets its slots as it is made, because one whose reserve() has thrown cannot be
  // destroyed. It fills seven eighths of them.
  TagIndex(Memory& memory, size_t capacity)
      : memory_(memory), capacity_(capacity), runs_(capacity + capacity / 7) {
    places_.reserve(capacity);
    memory_.budget().Charge(memory_.send_account(), Cost(capacity_));
  }
  TagIndex(const TagIndex&) = delete;
  TagIndex& operator=(const TagIndex&) = delete;
  ~TagIndex() { memory_.budget().Refund(memory_.send_account(), Cost(capacity_)); }

  // Returns false if it is full. It allocates nothing.
  [[nodiscard]] bool Add(const Place& place) {
    if (places_.size() == capacity_) return false;
    places_.push_back(place);
    const auto number = static_cast<uint32_t>(places_.size());
    Run& run = runs_[KeyOf(place.entry->record.source_port, place.entry->tag)];
    (run.first == 0 ? run.first : places_[run.last - 1].next) = number;
    run.last = number;
    return true;
  }

  // Visits the places of that port and tag, in the order in which they were added, and forgets
  // them.
  template <typename Visit>
  void Take(uint16_t port, uint64_t tag, Visit&& visit) {
    const auto found = runs_.find(KeyOf(port, tag));
    if (found == runs_.end()) return;
    for (uint32_t number = std::exchange(found->second, {}).first; number != 0;) {
      visit(places_[number - 1]);
      number = places_[number - 1].next;
    }
  }

 private:
  struct Run {
    uint32_t first = 0;
    uint32_t last = 0;
  };
  using Key = std::pair<uint64_t, uint16_t>;
  using Map = absl::flat_hash_map<Key, Run>;

  static Key KeyOf(uint16_t port, uint64_t tag) { return {tag, port}; }

  Memory& memory_;
  const size_t capacity_;
  std::vector<Place> places_;
  Map runs_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_TAG_INDEX_H_
