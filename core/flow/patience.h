// How long a port waits for a sender that has its memory. Each time that it gives up on one, it
// waits longer for that one's next try, so even the slowest gets its message through in the end.
#ifndef NEAP_CORE_FLOW_PATIENCE_H_
#define NEAP_CORE_FLOW_PATIENCE_H_

#include <algorithm>
#include <cstddef>

#include "core/base/base.h"

namespace neap::core {

struct Patience {
  static constexpr size_t kQuickRate = 16 * kMiB;  // In a second.
  static constexpr int kMostLapses = 3;
  static constexpr int kMostEvictions = 10;

  // Of a partly received message.
  struct Progress {
    size_t size = 0;
    size_t received = 0;
    Duration age{};
    Duration idle{};  // Since bytes last came.
  };

  // For credit to be used, while another flow waits for its room, and otherwise.
  Duration ForGrant() const { return Doubled(50 * kMillisecond + 3 * round_trip, 2 * lapses); }
  Duration ForLease() const { return kSecond + ForGrant(); }

  // Of bytes that have all come. Between the two lie short messages on slow paths.
  static bool IsQuick(size_t size, Duration time) {
    return time <= kSecond * static_cast<int64_t>(size) / static_cast<int64_t>(kQuickRate);
  }
  static bool IsSlow(size_t size, Duration time) { return time > TimeFor(size); }

  // Above 1, the message should make way for one that waits. A message that moves at all does so
  // only for a sender that may be quicker.
  double Lateness(const Progress& progress, bool for_quicker) const {
    using Seconds = std::chrono::duration<double>;
    if (progress.age < 250 * kMillisecond + 3 * round_trip) return 0;
    // The longer that it has been coming, the more would be lost.
    const double stalled = Seconds(progress.idle) / std::max(ForLease(), progress.age / 2);
    if (!for_quicker) return stalled;
    const Seconds rest = Seconds(progress.age) *
                         static_cast<double>(progress.size - progress.received) /
                         static_cast<double>(std::max<size_t>(progress.received, 1));
    const Seconds allowed = Doubled(TimeFor(progress.size), 2 * evictions);
    return std::max(stalled, std::max<Seconds>(rest, 4 * progress.idle) / allowed);
  }

  // At the quick rate, but at least a second.
  static Duration TimeFor(size_t size) {
    return kSecond * static_cast<int64_t>(std::max<size_t>(size / kQuickRate, 1));
  }

  Duration round_trip{};
  int lapses = 0;
  int evictions = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PATIENCE_H_
