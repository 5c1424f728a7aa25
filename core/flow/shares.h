// How a port's memory is divided. Only what lies beyond one largest message is, so a port that has
// just its reserve still takes every message.
#ifndef NEAP_CORE_FLOW_SHARES_H_
#define NEAP_CORE_FLOW_SHARES_H_

#include <algorithm>
#include <cstddef>

#include "core/base/base.h"

namespace neap::core {

// A turn of less than this would cost more in frames than it is worth.
inline constexpr size_t kMinTurn = 16 * kKiB;

// The figures of one moment. All are costs in memory.
struct Shares {
  // What the port could hold, which is less than its limit when others have taken the budget.
  size_t capacity() const { return held + receiving + room; }
  size_t surplus() const { return Less(capacity(), largest); }

  // The marks are at three quarters and at half. Messages that are still arriving do not count, or
  // a few senders that stop in the middle would congest the port for everyone.
  bool IsCongested(bool was_congested) const {
    return held > (was_congested ? 1 : 3) * (room + receiving);
  }
  // A peer that holds no more than this is still served by a congested port.
  size_t little() const { return std::max(room / 64, kMinTurn); }
  // No credit is granted from this part. It is for the first allowances of peers that hold little.
  size_t for_newcomers() const { return surplus() / 8; }
  // Small messages may hold this much even while memory is saved up for a large one.
  size_t for_small() const { return surplus() / 4; }
  // What the flows' windows are cut from. A message can cost twice its weight, and some must be
  // left for the next flow that asks.
  size_t for_windows() const { return (room + receiving) / 3; }

  size_t held = 0;       // By whole messages.
  size_t receiving = 0;  // By messages that are admitted, and have not all come.
  size_t room = 0;
  size_t largest = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SHARES_H_
