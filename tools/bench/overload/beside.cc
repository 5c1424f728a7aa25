// A healthy pair's rate beside neighbours that are stuck, against that of a pair with none.
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "absl/strings/str_format.h"
#include "tools/bench/overload/cases.h"
#include "tools/bench/overload/sink.h"
#include "tools/bench/overload/streams.h"
#include "tools/bench/overload/table.h"

namespace neap::bench {
namespace {

constexpr size_t kLargest = 16 * kMiB;
constexpr Streams::Number kHealthy = 0;
constexpr Streams::Number kFrozen = 1;

// Each sender begins a message, or asks to if it is not let in, and is then never polled again.
void SendAndFreeze(const Trial& trial, const std::string& address) {
  constexpr double kBegunBytes = 64 * kKiB;
  constexpr double kAskingSeconds = 0.05;
  const std::vector<std::byte> payload(kLargest);
  const SendOptions options = {.header = std::as_bytes(std::span(&kFrozen, 1)), .borrow = true};
  Vitals vitals;
  std::deque<Party> parties;
  std::vector<Peer> peers;
  while (peers.size() < trial.peers) {
    peers.push_back(parties.emplace_back(Settings(trial.transport), vitals).Connect(address, 1)[0]);
  }
  for (size_t i = 0; i < peers.size(); ++i) {
    const Status status = parties[i].port().Send(peers[i], kOpenPort, payload, options);
    if (!status.ok()) throw Error(status);
    const Clock::time_point start = Clock::now();
    do {
      parties[i].Poll({});
    } while (parties[i].WireBytes() < kBegunBytes && SecondsSince(start) < kAskingSeconds);
  }
  Say("frozen");
  for (;;) pause();
}

// A sender and a receiver with their neighbours, if any. All sleep between runs.
class Pair {
 public:
  Pair(const Trial& trial, std::optional<Neighbour> neighbour)
      : trial_(trial),
        neighbour_(neighbour),
        // The pair alone has the paused port too, so that both have the same reserves.
        sink_(Settings(trial.transport), {.paused_port = true, .spin = true}) {
    if (neighbour == Neighbour::kStalledPeers) {
      stalled_.emplace(Settings(trial.transport),
                       Sink::Options{.paused_port = true, .core = kAnyCore});
    }
    sender_
        .emplace(
            "the sender", [&] { Send(); }, kSenderCore)
        .Read("ready");
    if (neighbour == Neighbour::kFrozenSenders) {
      frozen_
          .emplace(
              "the frozen senders", [&] { SendAndFreeze(trial, sink_.address()); }, kSenderCore)
          .Read("frozen");
    }
    ready_ = Clock::now();
  }

  // In bytes a second. The warm-up also lets the other pair's last messages drain.
  double Rate(size_t size) {
    *size_ = size;
    Sleep(trial_.seconds * 0.4);
    const double rate = RateOver(trial_.seconds, [&] { return sink_.tally().Of(kHealthy); });
    *size_ = 0;
    sender_->CheckAlive();
    sink_.CheckAlive();
    if (stalled_) stalled_->CheckAlive();
    if (frozen_ && sink_.tally().Of(kFrozen) == static_cast<double>(trial_.peers * kLargest)) {
      throw std::runtime_error("the senders finished their messages before they froze");
    }
    return rate;
  }

  // After `timeouts.link`, the receiver may be rid of frozen senders, which would flatter it.
  bool Stale() const { return frozen_ && SecondsSince(ready_) > 3.5; }

 private:
  [[noreturn]] void Send() const {
    Vitals vitals;
    Party party(Settings(trial_.transport), vitals);
    Streams streams(party, Streams::kCopied, kLargest);
    const Peer healthy = party.Connect(sink_.address(), 1).front();
    streams.Add(healthy, kOpenPort, 0);
    if (stalled_)
      streams.AddAll(party.Connect(stalled_->address(), trial_.peers), kPausedPort, kMiB);
    if (neighbour_ == Neighbour::kStalledPort) streams.Add(healthy, kPausedPort, kLargest);
    if ((stalled_ || neighbour_ == Neighbour::kStalledPort) && !streams.Fill())
      throw std::runtime_error("the neighbours did not stall");
    Say("ready");
    for (;;) {
      const size_t size = *size_;
      streams.Resize(kHealthy, size);
      streams.Pass(size != 0 ? Duration() : kNap);
    }
  }

  const Trial& trial_;
  const std::optional<Neighbour> neighbour_;
  const Shared<std::atomic<size_t>> size_;
  const Sink sink_;
  std::optional<Sink> stalled_;
  std::optional<Process> sender_;
  std::optional<Process> frozen_;
  Clock::time_point ready_;
};

std::string Describe(Neighbour neighbour, size_t peers) {
  if (neighbour == Neighbour::kStalledPort) return "a stalled port";
  return absl::StrFormat(
      "%d %s", peers, neighbour == Neighbour::kStalledPeers ? "stalled peers" : "frozen senders");
}

}  // namespace

void Beside(Neighbour neighbour, const Trial& trial) {
  std::vector<size_t> sizes = {64, 4 * kKiB, 64 * kKiB, kMiB};
  // Under emulation, one message of that size takes longer than a run.
  if (!trial.emulated()) sizes.push_back(kLargest);
  std::map<size_t, std::vector<double>> alone;
  std::map<size_t, std::vector<double>> beside;
  for (size_t run = 0; run < trial.runs; ++run) {
    Pair lone(trial, std::nullopt);
    std::optional<Pair> troubled;
    for (const size_t size : sizes) {
      alone[size].push_back(lone.Rate(size));
      if (!troubled || troubled->Stale()) troubled.emplace(trial, neighbour);
      beside[size].push_back(troubled->Rate(size));
    }
  }
  for (const size_t size : sizes) {
    // Rates flip between two levels as the cores move about, and neighbouring runs mostly share
    // one.
    std::vector<double> ratios(trial.runs);
    std::ranges::transform(beside[size], alone[size], ratios.begin(), std::divides());
    PrintFigure(trial, SizeText(size) + ", over the rate alone", Median(ratios),
                {Target::kAtLeast, 0.8},
                absl::StrFormat("%s beside %s; %s alone", RateText(Median(beside[size])),
                                Describe(neighbour, trial.peers), RateText(Median(alone[size]))));
  }
}

}  // namespace neap::bench
