#ifndef NEAP_TOOLS_BENCH_OVERLOAD_PARTY_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_PARTY_H_

#include <atomic>
#include <chrono>
#include <string>
#include <vector>

#include "neap.hpp"
#include "tools/bench/harness.h"

namespace neap::bench {

inline constexpr uint16_t kOpenPort = 4000;
inline constexpr uint16_t kPausedPort = 5000;
inline constexpr int kReceiverCore = 0;
inline constexpr int kSenderCore = 1;
// A child that sleeps in a poll sees its parent's orders this much later at most.
inline constexpr Duration kNap = std::chrono::milliseconds(10);

// Writes a line for the parent's Process::Read().
void Say(const std::string& line);

// What a party shows to the parent, which may also set the longest poll back to 0.
struct Vitals {
  std::atomic<uint64_t> ended;
  std::atomic<uint64_t> reconnects;
  std::atomic<double> longest_poll_ms;  // In CPU time, if polls are timed.

  // A connection that ended has lost its link too.
  uint64_t broken_links() const { return reconnects + ended; }
};

// A node with kOpenPort bound. Only children open one, so that no fork copies its descriptors.
class Party {
 public:
  Party(const Words& settings, Vitals& vitals);

  Node& node() { return node_; }
  const Port& port() const { return port_; }

  // Listens, and says the address.
  void Announce();
  // Returns once all are up.
  std::vector<Peer> Connect(const std::string& address, size_t count);

  // From now on polls are timed, and do not wait: one that waits adds up the work of many passes.
  void TimePolls() { timed_ = true; }

  // Returns the number of events.
  size_t Poll(Duration wait, const auto& on_event) {
    const Batch batch = PollNode(wait);
    for (const Event& event : batch) {
      if (event.type() == EventType::kPeerDown) ++vitals_.ended;
      on_event(event);
    }
    return batch.size();
  }
  size_t Poll(Duration wait) {
    return Poll(wait, [](const Event&) {});
  }

  // Sent and received, with Neap's headers.
  double WireBytes() const;

 private:
  Batch PollNode(Duration wait);
  Batch TimedPoll();

  Node node_;
  const Port port_;
  Vitals& vitals_;
  bool timed_ = false;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_PARTY_H_
