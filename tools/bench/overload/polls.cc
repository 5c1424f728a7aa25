// The longest poll, in its thread's CPU time, where a node has the most to do.
#include <cmath>

#include "absl/strings/str_format.h"
#include "tools/bench/overload/cases.h"
#include "tools/bench/overload/sink.h"
#include "tools/bench/overload/streams.h"
#include "tools/bench/overload/table.h"

namespace neap::bench {
namespace {

constexpr double kLongestPhaseSeconds = 30;
// Memory goes back in the polls that follow the work, so they count too.
constexpr double kAftermathSeconds = 2;

// The longest polls of both ends in one phase, in milliseconds.
struct Longest {
  double sender;
  double receiver;
  bool finished;

  static Longest Take(Vitals& sender, Vitals& receiver, bool finished = true) {
    return {sender.longest_poll_ms.exchange(0), receiver.longest_poll_ms.exchange(0), finished};
  }

  // Short polls that leave the work undone do not meet the target.
  void Print(const Trial& trial, const std::string& phase, const std::string& load) const {
    PrintFigure(trial, "Longest poll in ms, " + phase, finished ? std::max(sender, receiver) : NAN,
                {Target::kAtMost, 10},
                absl::StrFormat("%s; sender %.1f, receiver %.1f%s", load, sender, receiver,
                                finished ? "" : "; not finished in time"));
  }
};

struct BlockedState {
  Vitals vitals;
  Longest connect, fill, idle, close;
  uint64_t ended_early;
};

// Returns whether it came true in time.
bool StepUntil(double seconds, const auto& step, const auto& condition) {
  for (const Clock::time_point start = Clock::now(); !condition(); step()) {
    if (SecondsSince(start) > seconds) return false;
  }
  return true;
}

void StepFor(double seconds, const auto& step) {
  StepUntil(seconds, step, [] { return false; });
}

// Says a line after each phase, so that the parent's patience starts anew.
void BlockAndClose(const Trial& trial, const Words& settings, const Sink& sink,
                   BlockedState& state) {
  constexpr size_t kSize = 64 * kKiB;
  const auto end_phase = [&](Longest& phase, bool finished) {
    phase = Longest::Take(state.vitals, sink.vitals(), finished);
    Say("phase");
  };
  Party party(settings, state.vitals);
  party.TimePolls();
  const std::vector<Peer> peers = party.Connect(sink.address(), trial.peers);
  end_phase(state.connect, true);

  Streams streams(party, Streams::kCopied, kSize);
  streams.AddAll(peers, kPausedPort, kSize);
  end_phase(state.fill, streams.Fill());

  StepFor(std::min(trial.seconds, kLongestPhaseSeconds), [&] { streams.Pass(kNap); });
  state.ended_early = state.vitals.ended;
  end_phase(state.idle, true);

  // It fails only for a connection that has ended already.
  for (const Peer peer : peers) static_cast<void>(party.node().Disconnect(peer, {}));
  const auto poll = [&] { party.Poll(kNap); };
  // The receiver cannot be asked: it reports a peer down only after that peer's paused messages.
  const bool closed =
      StepUntil(kLongestPhaseSeconds, poll, [&] { return state.vitals.ended >= trial.peers; });
  StepFor(kAftermathSeconds, poll);
  end_phase(state.close, closed);
}

}  // namespace

void PollsWithBlockedPeers(const Trial& trial) {
  // The default budget admits only about 5,000 shared-memory links.
  const Words settings =
      Settings(trial.transport, trial.emulated() ? Words{} : Words{"memory.budget=1GiB"});
  const Sink sink(settings, {.paused_port = true, .time_polls = true});
  const Shared<BlockedState> state;
  Process sender(
      "the sender", [&] { BlockAndClose(trial, settings, sink, *state); }, kSenderCore);
  const auto print = [&](const Longest& longest, const std::string& phase) {
    sender.Read("phase");
    sink.CheckAlive();
    longest.Print(trial, phase, absl::StrFormat("%d peers", trial.peers - state->ended_early));
  };
  print(state->connect, "connecting");
  print(state->fill, "filling");
  print(state->idle, "blocked");
  print(state->close, "closing");
}

void PollsWithHugeMessage(const Trial& trial) {
  const size_t size = (trial.emulated() ? 64 : 1024) * kMiB;
  const Words settings =
      Settings(trial.transport, {absl::StrFormat("memory.budget=%d", 4 * size),
                                 absl::StrFormat("limits.message_size=%d", size)});
  const Sink sink(settings, {.time_polls = true});
  const Shared<Vitals> vitals;
  const auto send = [&] {
    Party party(settings, *vitals);
    party.TimePolls();
    Streams streams(party, Streams::kBorrowed, size);
    streams.AddAll(party.Connect(sink.address(), 1), kOpenPort, size);
    streams.Allow(1);
    Longest::Take(*vitals, sink.vitals());  // The handshake is not what this measures.
    Say("ready");
    for (;;) streams.Pass(kForever);
  };
  Process sender("the sender", send, kSenderCore);
  sender.Read("ready");
  const bool arrived = StepUntil(
      kLongestPhaseSeconds, [] { Sleep(0.05); }, [&] { return sink.tally().Of(0) > 0; });
  Sleep(kAftermathSeconds);
  sender.CheckAlive();
  sink.CheckAlive();
  Longest::Take(*vitals, sink.vitals(), arrived).Print(trial, "one message", SizeText(size));
}

}  // namespace neap::bench
