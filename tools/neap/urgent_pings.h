#ifndef NEAP_TOOLS_NEAP_URGENT_PINGS_H_
#define NEAP_TOOLS_NEAP_URGENT_PINGS_H_

#include <algorithm>
#include <chrono>

#include "neap.hpp"
#include "tools/neap/commands.h"
#include "tools/neap/histogram.h"

namespace neap::perf {

// Times round trips from an urgent port to a peer's port 0, one at a time.
//
// Ownership: the node and the histogram must outlive it.
class UrgentPings {
 public:
  UrgentPings(Node& node, Histogram& round_trips)
      : port_(node.Bind(0, {.max_message_size = 1, .urgent = true}).value()),
        round_trips_(round_trips) {}

  bool Owns(const Event& event) const { return event.port() == port_.number(); }
  bool awaiting() const { return awaiting_; }

  // Shortens a poll's timeout, so that the next ping is not late.
  Duration Limit(Duration timeout) const {
    if (awaiting_) return timeout;
    return timeout == kForever ? cli::Until(due_) : std::min(timeout, cli::Until(due_));
  }

  // It leaves with the next poll: a flush would go on to send the bulk, and not see the reply.
  // A ping that has to wait for room is timed from the first attempt.
  void SendIfDue(Peer peer) {
    const cli::Clock::time_point now = cli::Clock::now();
    if (awaiting_ || now < due_) return;
    if (!retrying_) sent_at_ = now;
    due_ = now + kInterval;
    awaiting_ = port_.Send(peer, NEAP_PING_PORT, Bytes()).ok();
    retrying_ = !awaiting_;
  }

  void OnReply() {
    round_trips_.Add((cli::Clock::now() - sent_at_).count());
    awaiting_ = false;
  }

 private:
  static constexpr Duration kInterval = std::chrono::milliseconds(1);

  const Port port_;
  Histogram& round_trips_;
  bool awaiting_ = false;
  bool retrying_ = false;
  cli::Clock::time_point sent_at_;
  cli::Clock::time_point due_;
};

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_URGENT_PINGS_H_
