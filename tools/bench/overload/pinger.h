#ifndef NEAP_TOOLS_BENCH_OVERLOAD_PINGER_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_PINGER_H_

#include <optional>
#include <random>
#include <vector>

#include "neap.hpp"
#include "tools/bench/harness.h"

namespace neap::bench {

// Times small requests, one at a time. The pauses between them are random, so that they do not fall
// into step with the server's batches.
class Pinger {
 public:
  Pinger(Port port, Peer peer, uint16_t remote_port, Duration longest_pause)
      : port_(port), peer_(peer), remote_port_(remote_port), pause_(0, longest_pause.count()) {}

  // Call it before each poll, and show it each event.
  void SendIfDue();
  void See(const Event& event);

  size_t answered() const { return trips_.size(); }
  // A request that has waited longer and is still unanswered counts instead, or a client that is
  // starved for good would look well served.
  double P99Seconds() const;

 private:
  const Port port_;
  const Peer peer_;
  const uint16_t remote_port_;
  std::minstd_rand random_;
  std::uniform_int_distribution<Duration::rep> pause_;
  Clock::time_point due_;
  std::optional<Clock::time_point> asked_;  // When the open request was first tried.
  bool accepted_ = false;
  std::vector<double> trips_;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_PINGER_H_
