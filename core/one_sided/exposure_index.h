// All of a node's exposed ranges, by where they lie.
//
// Ownership: it only points at them. Each connection's Exposures owns its own.
// Threading: owner thread only.
#ifndef NEAP_CORE_ONE_SIDED_EXPOSURE_INDEX_H_
#define NEAP_CORE_ONE_SIDED_EXPOSURE_INDEX_H_

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

#include "absl/container/btree_set.h"
#include "core/base/base.h"

namespace neap::core {

// A range that is open to one peer.
struct Exposure {
  neap_peer peer = 0;
  neap_cookie cookie{};
  Segment range{};
  uint32_t flags = 0;  // NEAP_EXPOSE_*
  bool used = false;   // It was for one use, and has had it.
};

class ExposureIndex {
 public:
  // The exposure must stay where it is, with the same range, until it is removed.
  void Add(const Exposure& exposure) { entries_.insert(EntryOf(exposure)); }
  void Remove(const Exposure& exposure) { entries_.erase(EntryOf(exposure)); }
  size_t size() const { return entries_.size(); }

  // Returns copies, since revoking one exposure can end others.
  std::vector<Exposure> FindOverlapping(Segment bytes) const;

 private:
  // The bit width of the range's size, its start, and the exposure. Among ranges of one width, only
  // those that start a short way before some bytes can reach into them.
  using Entry = std::tuple<int, uintptr_t, const Exposure*>;

  static Entry EntryOf(const Exposure& exposure);

  absl::btree_set<Entry> entries_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ONE_SIDED_EXPOSURE_INDEX_H_
