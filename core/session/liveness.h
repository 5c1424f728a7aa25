// Tells whether the other end of one link is still there.
//
// Silence counts only from a probe on, and not from the last frame. So a node that was itself not
// polled for a while does not blame its peers.
#ifndef NEAP_CORE_SESSION_LIVENESS_H_
#define NEAP_CORE_SESSION_LIVENESS_H_

#include "core/base/clock.h"

namespace neap::core {

class Liveness {
 public:
  // A link on which an answer is owed is probed after this much of timeouts.link, and the probe has
  // the rest of it.
  static constexpr Duration BusyProbeDelay(Duration link_timeout) { return link_timeout / 4; }

  void OnHeard(Time now) {
    heard_ = now;
    probed_ = kNever;
  }
  void OnProbeSent(Time now) { probed_ = now; }

  // Whether a probe has gone out, and nothing has come since.
  bool probing() const { return probed_ != kNever; }
  Time ProbeTime(Duration delay) const { return After(heard_, delay); }
  // While probing, when the link counts as dead.
  Time SilenceLimit(Duration link_timeout) const {
    return After(probed_, link_timeout - BusyProbeDelay(link_timeout));
  }

 private:
  Time heard_;
  Time probed_ = kNever;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_LIVENESS_H_
