#include "tools/bench/overload/party.h"

#include <cstdio>
#include <ctime>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace neap::bench {
namespace {

constexpr size_t kDialsAtOnce = 250;  // They must fit the listener's backlog.

double ThreadCpuMilliseconds() {
  timespec time{};
  Check(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time), "read the thread's CPU time");
  return static_cast<double>(time.tv_sec) * 1e3 + static_cast<double>(time.tv_nsec) / 1e6;
}

}  // namespace

void Say(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

Party::Party(const Words& settings, Vitals& vitals)
    : node_(Node::Open(Profile::Load({}, settings).value()).value()),
      port_(node_.Bind(kOpenPort).value()),
      vitals_(vitals) {}

void Party::Announce() { Say(node_.Listen().value().front()); }

std::vector<Peer> Party::Connect(const std::string& address, size_t count) {
  std::vector<Peer> peers;
  // Each dial ends within `timeouts.connect`, one way or the other.
  for (size_t up = 0; up < count;) {
    while (peers.size() < count && peers.size() < up + kDialsAtOnce) {
      peers.push_back(node_.Connect(address).value());
    }
    Poll(kNap, [&](const Event& event) {
      if (event.type() == EventType::kPeerUp) ++up;
      if (event.type() == EventType::kPeerDown) {
        throw std::runtime_error("cannot connect: " + std::string(event.details()));
      }
    });
  }
  return peers;
}

double Party::WireBytes() const {
  double sum = 0;
  for (const absl::string_view line : absl::StrSplit(node_.metrics_text(), '\n')) {
    if (absl::StartsWith(line, "neap_transport_sent_bytes_total") ||
        absl::StartsWith(line, "neap_transport_received_bytes_total")) {
      sum += NumberAfter(std::string(line), "} ");
    }
  }
  return sum;
}

Batch Party::PollNode(Duration wait) {
  const Batch batch = timed_ ? TimedPoll() : node_.Poll(wait);
  if (!batch.status().ok()) throw Error(batch.status());
  vitals_.reconnects = node_.stats().reconnects;
  return batch;
}

Batch Party::TimedPoll() {
  const double before = ThreadCpuMilliseconds();
  const Batch batch = node_.Poll({});
  const double took = ThreadCpuMilliseconds() - before;
  if (took > vitals_.longest_poll_ms) vitals_.longest_poll_ms = took;
  return batch;
}

}  // namespace neap::bench
