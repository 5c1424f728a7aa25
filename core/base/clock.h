// Moments and durations. They are different types, so that one cannot pass for the other.
#ifndef NEAP_CORE_BASE_CLOCK_H_
#define NEAP_CORE_BASE_CLOCK_H_

#include <chrono>
#include <cstdint>

namespace neap::core {

using Duration = std::chrono::nanoseconds;
// A moment on the node's monotonic clock. One that is value-initialised lies in the distant past.
using Time = std::chrono::time_point<std::chrono::steady_clock, Duration>;

inline constexpr Duration kMicrosecond = std::chrono::microseconds(1);
inline constexpr Duration kMillisecond = std::chrono::milliseconds(1);
inline constexpr Duration kSecond = std::chrono::seconds(1);

// The only way to say that there is no such moment: no deadline, no timer, no probe under way.
inline constexpr Time kNever = Time::max();
// The duration that leads there.
inline constexpr Duration kForever = Duration::max();

// `start + duration`, saturating at kNever.
constexpr Time After(Time start, Duration duration) {
  return duration > kNever - start ? kNever : start + duration;
}

constexpr Duration Doubled(Duration duration, int times) {
  return duration * (int64_t{1} << times);
}

// The C API and the plugin ABI count nanoseconds.
constexpr Time TimeAt(int64_t nanos) { return Time(Duration(nanos)); }
constexpr int64_t NanosOf(Time time) { return time.time_since_epoch().count(); }
// In the C API, a deadline of 0 and a negative timeout both mean that there is none.
constexpr Time DeadlineOf(int64_t nanos) { return nanos == 0 ? kNever : TimeAt(nanos); }
constexpr Duration TimeoutOf(int64_t nanos) { return nanos < 0 ? kForever : Duration(nanos); }

class Clock {
 public:
  virtual ~Clock() = default;
  virtual Time Now() const = 0;  // Any thread.
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_CLOCK_H_
