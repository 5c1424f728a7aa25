#include "core/one_sided/exposure_index.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>
#include <set>

namespace neap::core {
namespace {

Segment At(uintptr_t start, size_t size) { return {reinterpret_cast<const void*>(start), size}; }

TEST(ExposureIndex, ItFindsExactlyTheRangesThatOverlap) {
  std::mt19937 random(1);
  const auto any_range = [&] {
    const uintptr_t start = 1 + random() % 1000;
    const size_t most = size_t{1} << random() % 10;
    return std::pair(start, start + 1 + random() % most);
  };
  ExposureIndex index;
  std::deque<Exposure> all;
  // This one reaches over everything.
  index.Add(all.emplace_back(Exposure{.range = At(1, SIZE_MAX - 1)}));
  for (neap_peer number = 1; number < 300; ++number) {
    const auto [start, end] = any_range();
    index.Add(all.emplace_back(Exposure{.peer = number, .range = At(start, end - start)}));
  }
  for (; all.size() > 200; all.pop_back()) index.Remove(all.back());
  ASSERT_EQ(index.size(), 200U);

  for (int queries = 0; queries < 1000; ++queries) {
    const auto [start, end] = any_range();
    std::multiset<neap_peer> expected;
    for (const Exposure& exposure : all) {
      const auto first = reinterpret_cast<uintptr_t>(exposure.range.data);
      if (first < end && first + exposure.range.size > start) expected.insert(exposure.peer);
    }
    std::multiset<neap_peer> found;
    for (const Exposure& exposure : index.FindOverlapping(At(start, end - start)))
      found.insert(exposure.peer);
    ASSERT_EQ(found, expected) << start << " to " << end;
  }
}

}  // namespace
}  // namespace neap::core
