// Streams over a path that is slow or long. Each run has a new path, since the sockets of a killed
// process would go on sending over the old one.
#include <cmath>

#include "absl/strings/str_format.h"
#include "tools/bench/overload/bare_tcp.h"
#include "tools/bench/overload/cases.h"
#include "tools/bench/overload/pinger.h"
#include "tools/bench/overload/shaped_path.h"
#include "tools/bench/overload/sink.h"
#include "tools/bench/overload/streams.h"
#include "tools/bench/overload/table.h"

namespace neap::bench {
namespace {

constexpr ShapedPath::Shape kSlow = {
    .bits_per_second = 10e6, .round_trip_seconds = 0.02, .mtu = 1500};
// With jumbo frames, the process that carries the packets is not the limit.
constexpr ShapedPath::Shape kLong = {
    .bits_per_second = 1e9, .round_trip_seconds = 0.05, .mtu = 9000};

struct PathLoad {
  size_t senders = 1;
  size_t size = kMiB;
  bool urgent_pings = false;
};

struct PathResult {
  double rate;  // In bytes a second, of whole messages.
  uint64_t broken_links;
  size_t pings;
};

struct PathState {
  Vitals vitals;
  std::atomic<size_t> pings;
};

// TCP takes this long to find the path's rate.
double WarmUpSeconds(const Trial& trial) { return std::min(trial.seconds, 2.0); }

[[noreturn]] void StreamOver(const ShapedPath& path, const std::string& address,
                             const PathLoad& load, PathState& state) {
  path.Enter(ShapedPath::kSender);
  // The connections stand for separate senders, so the budget that they share must not bind.
  Party party(Settings("tcp", {"memory.budget=4GiB"}), state.vitals);
  const std::vector<Peer> peers = party.Connect(address, load.senders);
  Streams streams(party, Streams::kBorrowed, load.size);
  streams.AddAll(peers, kOpenPort, load.size);
  Pinger pinger(party.node().Bind(0, {.urgent = true}).value(), peers.front(), NEAP_PING_PORT,
                kNap);
  Say("ready");
  for (;;) {
    if (load.urgent_pings) pinger.SendIfDue();
    streams.Pass(kNap, [&](const Event& event) { pinger.See(event); });
    state.pings = pinger.answered();
  }
}

PathResult MeasureOver(const ShapedPath::Shape& shape, const PathLoad& load, const Trial& trial) {
  const ShapedPath path(shape);
  // Nothing but the path's other end can reach this address.
  const Words settings = {absl::StrFormat("listen=%s:0", ShapedPath::kHosts[ShapedPath::kReceiver]),
                          "security.allow_anyone=true"};
  const Sink sink(Settings("tcp", settings),
                  {.core = kAnyCore, .prepare = [&] { path.Enter(ShapedPath::kReceiver); }});
  const Shared<PathState> state;
  Process sender("the sender", [&] { StreamOver(path, sink.address(), load, *state); });
  sender.Read("ready");
  Sleep(WarmUpSeconds(trial));
  const double rate = RateOver(trial.seconds, [&] { return sink.tally().Sum(load.senders); });
  sender.CheckAlive();
  sink.CheckAlive();
  path.CheckAlive();
  return {rate, state->vitals.broken_links(), state->pings};
}

}  // namespace

void SlowPath(size_t size, const Trial& trial) try {
  // Bare TCP is counted by the byte, and so needs less time for a steady figure.
  const double bare = BareTcpRate(ShapedPath(kSlow), trial.peers, size, WarmUpSeconds(trial),
                                  std::min(trial.seconds, 10.0));
  const PathResult neap = MeasureOver(kSlow, {.senders = trial.peers, .size = size}, trial);
  PrintFigure(trial, "Goodput over bare TCP's", neap.rate / bare, {Target::kAtLeast, 0.9},
              absl::StrFormat("%s; bare %s", RateText(neap.rate), RateText(bare)));
  PrintFigure(trial, "Links broken", static_cast<double>(neap.broken_links), kNone,
              absl::StrFormat("%d senders for %g s", trial.peers, trial.seconds));
} catch (const ShapedPath::Unavailable& error) {
  PrintSkipped(trial, error.what());
}

void UrgentOnLongPath(const Trial& trial) try {
  std::vector<double> alone;
  std::vector<double> beside;
  size_t pings = 0;
  for (size_t run = 0; run < trial.runs; ++run) {
    alone.push_back(MeasureOver(kLong, {}, trial).rate);
    const PathResult result = MeasureOver(kLong, {.urgent_pings = true}, trial);
    beside.push_back(result.rate);
    pings += result.pings;
  }
  // A rate that was kept by starving the pings does not count.
  PrintFigure(trial, "Bulk beside urgent pings, over bulk alone",
              pings > 0 ? Median(beside) / Median(alone) : NAN, {Target::kAtLeast, 0.9},
              absl::StrFormat("%s beside %d pings; %s alone", RateText(Median(beside)), pings,
                              RateText(Median(alone))));
} catch (const ShapedPath::Unavailable& error) {
  PrintSkipped(trial, error.what());
}

}  // namespace neap::bench
