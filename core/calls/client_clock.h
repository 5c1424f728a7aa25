// Turns a client's deadline into one on the server's clock.
//
// A request may wait in several queues, so the time that was left when it was sent says little. But
// the least difference between the two clocks that any request has shown is that of one which did
// not wait, and whatever another shows beyond that is its age. The result errs on the late side,
// unless the client's clock has stood still. The client notices that, and has the estimate reset.
#ifndef NEAP_CORE_CALLS_CLIENT_CLOCK_H_
#define NEAP_CORE_CALLS_CLIENT_CLOCK_H_

#include <cstdint>

#include "core/calls/envelope.h"

namespace neap::core::calls {

class ClientClock {
 public:
  Time DeadlineOf(const Envelope& request, Time now) {
    const uint32_t difference = WrappedMicros(now) - request.client_time;
    const Duration age =
        static_cast<int32_t>(difference - least_) * kMicrosecond - (now - measured_) / kMostDrift;
    if (age <= Duration() || measured_ == Time() || (request.flags & Envelope::kResetClock) != 0) {
      least_ = difference;
      measured_ = now;
      return Plus(now, request.time_left);
    }
    return Plus(now - age, request.time_left);
  }

 private:
  // Two clocks drift apart by less than one part in this many.
  static constexpr int64_t kMostDrift = 1024;

  static Time Plus(Time time, uint32_t micros) {
    return micros == Envelope::kNoLimit ? kNever : time + micros * kMicrosecond;
  }

  uint32_t least_ = 0;
  Time measured_;
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_CLIENT_CLOCK_H_
