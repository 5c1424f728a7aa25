// For how long each page of a region has been free, and whether it still has memory.
//
// A page ages one step at each look, and starts anew when it is used. So one that is old at a look
// has been free since the look before, and a free never reads the clock.
#ifndef NEAP_PLUGINS_SUPPORT_PAGE_AGES_H_
#define NEAP_PLUGINS_SUPPORT_PAGE_AGES_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "plugins/support/table.h"

namespace neap::support {

// Offsets, lengths and results are in bytes, and whole pages.
class PageAges {
 public:
  // All pages start in use.
  explicit PageAges(size_t length) : ages_(length / kPageSize, kUsed) {}

  size_t discarded() const { return discarded_ * kPageSize; }
  size_t Discarded(size_t offset, size_t length) {
    return discarded_ == 0 ? 0 : std::ranges::count(Pages(offset, length), kGone) * kPageSize;
  }
  size_t Old() const { return std::ranges::count(ages_, kOld) * kPageSize; }

  void Use(size_t offset, size_t length) {
    discarded_ -= Discarded(offset, length) / kPageSize;
    std::ranges::fill(Pages(offset, length), kUsed);
  }
  void Free(size_t offset, size_t length) { std::ranges::fill(Pages(offset, length), kYoung); }

  // Returns whether any page is old now.
  bool Age() {
    std::ranges::replace(ages_, kYoung, kOld);
    return Old() != 0;
  }

  // Calls `discard(offset, length)` for each run of old pages, with the discarded ones around it.
  template <typename Discard>
  void DiscardOld(Discard discard) {
    const auto unwanted = [](Stage age) { return age >= kOld; };
    for (auto start = ages_.begin(), end = start; end != ages_.end();) {
      start = std::find_if(end, ages_.end(), unwanted);
      end = std::find_if_not(start, ages_.end(), unwanted);
      const size_t old = std::count(start, end, kOld);
      if (old == 0) continue;
      discard((start - ages_.begin()) * kPageSize, (end - start) * kPageSize);
      std::fill(start, end, kGone);
      discarded_ += old;
    }
  }

 private:
  enum Stage : uint8_t { kUsed, kYoung, kOld, kGone };

  std::span<Stage> Pages(size_t offset, size_t length) {
    return std::span(ages_).subspan(offset / kPageSize, length / kPageSize);
  }

  std::vector<Stage> ages_;
  size_t discarded_ = 0;
};

}  // namespace neap::support

#endif  // NEAP_PLUGINS_SUPPORT_PAGE_AGES_H_
