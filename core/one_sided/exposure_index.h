// All of a node's exposed ranges, by address.
//
// Ownership: each connection's Exposures owns its own. Threading: owner thread only.
#ifndef NEAP_CORE_ONE_SIDED_EXPOSURE_INDEX_H_
#define NEAP_CORE_ONE_SIDED_EXPOSURE_INDEX_H_

#include <cstdint>
#include <map>

#include "core/base/base.h"

namespace neap::core {

struct Exposure;

using ExposureIndex = std::multimap<const void*, Exposure*>;  // By the start of the range.

// A range that is open to one peer.
struct Exposure {
  neap_peer peer = 0;
  neap_cookie cookie{};
  Segment range{};
  uint32_t flags = 0;  // NEAP_EXPOSE_*
  bool used = false;   // It was for one use, and has had it.
  ExposureIndex::iterator indexed;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ONE_SIDED_EXPOSURE_INDEX_H_
