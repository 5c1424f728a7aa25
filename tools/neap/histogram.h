#ifndef NEAP_TOOLS_NEAP_HISTOGRAM_H_
#define NEAP_TOOLS_NEAP_HISTOGRAM_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

namespace neap::perf {

// Quantiles of any number of values in fixed memory: exact below 2048, and then within 0.1%.
class Histogram {
 public:
  void Add(uint64_t value) {
    const uint64_t shift = std::bit_width(value / (2 * kSteps));
    ++counts_[shift * kSteps + (value >> shift)];
    ++total_;
  }

  uint64_t total() const { return total_; }

  // The smallest value that at least this share of the values do not exceed; 0 if there are none.
  uint64_t Quantile(double share) const {
    const auto rank = static_cast<uint64_t>(std::ceil(share * static_cast<double>(total_)));
    uint64_t index = 0;
    for (uint64_t seen = counts_[0]; seen < rank; seen += counts_[index]) ++index;
    const uint64_t shift = std::max<uint64_t>(index / kSteps, 1) - 1;
    return (index - shift * kSteps) << shift;
  }

 private:
  static constexpr uint64_t kSteps = 1024;  // From one power of two to the next.

  std::vector<uint64_t> counts_ = std::vector<uint64_t>(55 * kSteps);  // Up to 2^64.
  uint64_t total_ = 0;
};

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_HISTOGRAM_H_
