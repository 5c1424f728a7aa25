#include "core/one_sided/exposure_index.h"

#include <algorithm>
#include <bit>

namespace neap::core {

ExposureIndex::Entry ExposureIndex::EntryOf(const Exposure& exposure) {
  return {std::bit_width(exposure.range.size), reinterpret_cast<uintptr_t>(exposure.range.data),
          &exposure};
}

std::vector<Exposure> ExposureIndex::FindOverlapping(Segment bytes) const {
  const auto start = reinterpret_cast<uintptr_t>(bytes.data);
  std::vector<Exposure> found;
  for (auto first = entries_.begin(); first != entries_.end();) {
    const int width = std::get<int>(*first);
    const uintptr_t longest = UINTPTR_MAX >> (64 - width);
    const auto last = entries_.lower_bound({width, start + bytes.size, nullptr});
    for (auto each = entries_.lower_bound({width, start - std::min(start, longest), nullptr});
         each != last; ++each) {
      const Exposure& exposure = *std::get<const Exposure*>(*each);
      if (std::get<uintptr_t>(*each) + exposure.range.size > start) found.push_back(exposure);
    }
    first = entries_.lower_bound({width + 1, 0, nullptr});
  }
  return found;
}

}  // namespace neap::core
