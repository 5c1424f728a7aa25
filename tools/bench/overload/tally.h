#ifndef NEAP_TOOLS_BENCH_OVERLOAD_TALLY_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_TALLY_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>
#include <span>

#include "neap.hpp"
#include "tools/bench/overload/streams.h"

namespace neap::bench {

inline constexpr size_t kMaxPeers = 50000;

// The payload bytes that a receiver has taken from each of a sender's streams. One thread adds, and
// any process that shares it may read.
class Tally {
 public:
  void Add(const Event& message) {
    Streams::Number number = 0;
    std::memcpy(&number, message.header().data(), sizeof number);
    std::atomic<uint64_t>& bytes = bytes_.at(number);
    // A locked addition would weigh on the rate of small messages.
    bytes.store(bytes.load(std::memory_order_relaxed) + message.size(), std::memory_order_relaxed);
  }

  double Of(Streams::Number number) const { return static_cast<double>(bytes_.at(number)); }

  // Both are of the first so many streams.
  double Sum(size_t streams) const {
    return static_cast<double>(
        std::accumulate(bytes_.begin(), bytes_.begin() + streams, uint64_t{0}));
  }
  double LeastOverMean(size_t streams) const {
    const auto least =
        static_cast<double>(*std::min_element(bytes_.begin(), bytes_.begin() + streams));
    return least * static_cast<double>(streams) / Sum(streams);
  }

 private:
  std::array<std::atomic<uint64_t>, kMaxPeers> bytes_;
};

// How fast a count rises over the next so many seconds, for which this sleeps.
double RateOver(double seconds, const auto& count) {
  const Clock::time_point start = Clock::now();
  const double before = count();
  Sleep(seconds);
  return (count() - before) / SecondsSince(start);
}

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_TALLY_H_
