// How much a port's senders should have under way together, for the sake of their paths.
//
// Where a slow path is shared, more at once only makes every message late, and makes the path drop
// packets until links look dead. Where paths are separate, more at once is more in all. Only trying
// tells the two apart. So the limit is what has lately arrived in one period, which on a quick path
// doubles with each round trip, and an extra that is doubled for as long as that raises the rate.
// Flows whose paths have proven quick are left out of all this.
//
// Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_PACE_H_
#define NEAP_CORE_FLOW_PACE_H_

#include <algorithm>
#include <cstddef>

#include "core/base/base.h"

namespace neap::core {

class Pace {
 public:
  // The most that one flow counts, since beyond this its transport decides what is on the path.
  static constexpr size_t kMostPerFlow = 128 * kKiB;

  size_t limit() const { return kFloor + extra_ + std::max(arrived_, previous_); }

  // A whole frame has come, or a part of one. On a slow path the parts are all that shows.
  void OnArrived(size_t bytes, Time now) {
    Advance(now);
    arrived_ += Less(bytes, early_);
    early_ = Less(early_, bytes);
  }
  void OnPart(size_t bytes, Time now) {
    Advance(now);
    arrived_ += bytes;
    early_ += bytes;
  }
  // A flow has had to wait for the limit.
  void OnLimited() { limited_ = true; }
  // A period has to be long enough for a grant to show its effect.
  void OnGranted(Duration round_trip) { period_ = std::max(period_, kPeriod + 2 * round_trip); }
  // Ends the period if it is over.
  void Advance(Time now) {
    if (now == latest_) return;
    // A rate is measured up to a pass that has done all its reading. If the application is slow, a
    // period could otherwise have the bytes of two passes or of none, and seem to show a rise.
    const Time end = limited_ ? latest_ : now;
    latest_ = now;
    // A few packets say little about a rate.
    const bool few = arrived_ != 0 && arrived_ < kMostPerFlow / 2;
    if (end - start_ >= (few ? 8 * period_ : period_)) EndPeriod(end);
  }

  // Whether a flow of which nothing is known may go ahead although the limit is reached. Its path
  // may be a quick one.
  bool TakeTry(Time now) {
    if (now < next_try_) return false;
    next_try_ = now + 2 * kPeriod;
    return true;
  }
  // The same for one that has had to wait. Each may cost another flow its message, so they come
  // ever more seldom for as long as they are asked for.
  bool TakeLateTry(Time now) {
    if (now < next_late_try_) return false;
    late_pause_ -= std::min(late_pause_, (now - next_late_try_) / 4);
    late_pause_ = std::min(late_pause_ * 3 / 2 + kPeriod, 30 * kPeriod);
    next_late_try_ = now + late_pause_;
    return true;
  }

 private:
  // Two large messages, so that one starts while the other ends.
  static constexpr size_t kFloor = kMostPerFlow * 3 / 2;
  static constexpr Duration kPeriod = 100 * kMillisecond;

  void EndPeriod(Time now);

  Time start_;
  Time latest_;  // The time of the latest pass that it has heard of.
  Time next_try_;
  Time next_late_try_;
  Duration late_pause_{};
  Duration period_ = kPeriod;
  size_t arrived_ = 0;
  size_t early_ = 0;  // Counted as parts, of frames that are not whole yet.
  size_t previous_ = 0;
  double best_rate_ = 0;
  size_t extra_ = 0;
  size_t proven_ = 0;  // The extra with which the rate last rose.
  bool limited_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PACE_H_
