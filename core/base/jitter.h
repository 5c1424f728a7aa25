// Spreads retries out in time, so that a server's clients do not all come back together.
#ifndef NEAP_CORE_BASE_JITTER_H_
#define NEAP_CORE_BASE_JITTER_H_

#include <algorithm>
#include <cstdint>
#include <random>

#include "core/base/clock.h"

namespace neap::core {

class Jitter {
 public:
  // Retries that fail are from this to half a second apart.
  static constexpr Duration kFirstBackoff = 2 * kMillisecond;
  static constexpr int kMaxDoublings = 8;

  explicit Jitter(uint64_t seed) : numbers_(static_cast<uint32_t>(seed % 2147483647)) {}

  // From half of `most` on.
  Duration UpTo(Duration most) {
    return most / 2 +
           Duration(std::uniform_int_distribution<int64_t>(0, most.count() / 2 - 1)(numbers_));
  }
  Duration Backoff(int doublings) {
    return UpTo(Doubled(kFirstBackoff, std::min(doublings, kMaxDoublings)));
  }

 private:
  // As std::minstd_rand, in half the space.
  std::linear_congruential_engine<uint32_t, 48271, 0, 2147483647> numbers_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_JITTER_H_
