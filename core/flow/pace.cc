#include "core/flow/pace.h"

#include <utility>

namespace neap::core {

void Pace::EndPeriod(Time now) {
  constexpr double kGrowth = 1.25;
  // The best rate fades, so that a path which has become quicker is found out in a few seconds.
  constexpr double kFading = 63.0 / 64;
  constexpr size_t kMostExtra = 1024 * kMiB;

  const double rate = static_cast<double>(arrived_) / static_cast<double>((now - start_).count());
  if (!std::exchange(limited_, false)) {
    extra_ = proven_ /= 2;
    best_rate_ = 0;
    early_ = 0;
    period_ = std::max(period_ / 2, kPeriod);
  } else if (rate > best_rate_ * kGrowth || arrived_ == 0) {
    // If nothing comes, those who have credit have stopped, and the paths are free for others.
    if (arrived_ != 0) proven_ = extra_;
    extra_ = std::clamp(2 * extra_, kMostPerFlow, kMostExtra);
    best_rate_ = std::max(best_rate_, rate);
  } else {
    extra_ = proven_;
    best_rate_ = std::max(best_rate_ * kFading, rate);
  }
  previous_ = static_cast<size_t>(rate * static_cast<double>(period_.count()));
  arrived_ = 0;
  start_ = now;
}

}  // namespace neap::core
