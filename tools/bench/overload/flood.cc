// Many clients offer a slow server ten times what it can take, and a light client asks among them.
#include <linux/sock_diag.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>
#include <thread>

#include "absl/strings/str_format.h"
#include "tools/bench/overload/cases.h"
#include "tools/bench/overload/party.h"
#include "tools/bench/overload/pinger.h"
#include "tools/bench/overload/shared.h"
#include "tools/bench/overload/streams.h"
#include "tools/bench/overload/table.h"
#include "tools/bench/overload/tally.h"

namespace neap::bench {
namespace {

constexpr size_t kFloodSize = 4 * kKiB;
constexpr double kOverload = 10;

enum class FloodPhase { kConnecting, kConnected, kFlooding, kOver };

struct FloodState {
  std::atomic<FloodPhase> phase;
  Vitals server, crowd, light;
  Tally tally;
  std::atomic<double> socket_bytes;  // The most so far.

  // A child writes each of these before a line that the parent waits for.
  double capacity;  // In messages a second.
  double budget_bytes;
  double wire_bytes;
  double delivered_bytes;
  double batch_seconds;
  double light_p99_seconds;
  size_t light_answers;
};

// Emulated clients could not offer ten times what the quicker server takes.
std::chrono::microseconds CostOf(const Trial& trial) {
  return std::chrono::microseconds(trial.emulated() ? 1000 : 100);
}

// It spins, because a sleep this short would overshoot by half.
void Work(Duration cost) {
  for (const Clock::time_point end = Clock::now() + cost; Clock::now() < end;) {
  }
}

double MeasureCapacity(const Trial& trial) {
  const Clock::time_point start = Clock::now();
  double count = 0;
  for (; SecondsSince(start) < std::min(trial.seconds, 1.0); ++count) Work(CostOf(trial));
  return count / SecondsSince(start);
}

// The kernel's own totals would include the clients' sockets.
double OwnSocketBytes() {
  double sum = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::array<uint32_t, SK_MEMINFO_VARS> memory{};
    socklen_t size = sizeof memory;
    const int fd = std::stoi(entry.path().filename());
    if (getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory.data(), &size) != 0) continue;
    sum += memory[SK_MEMINFO_RMEM_ALLOC] + memory[SK_MEMINFO_WMEM_QUEUED];
  }
  return sum;
}

void WatchSockets(FloodState& state) {
  Pin(kSenderCore);  // On the server's core it would cost goodput.
  for (; state.phase != FloodPhase::kOver; Sleep(0.1)) {
    state.socket_bytes = std::max<double>(state.socket_bytes, OwnSocketBytes());
  }
}

void ServeSlowly(const Trial& trial, FloodState& state) {
  state.capacity = MeasureCapacity(trial);
  Party party(Settings(trial.transport), state.server);
  party.Announce();
  while (state.phase == FloodPhase::kConnecting) party.Poll(kNap);
  const double wire_before = party.WireBytes();
  if (trial.transport == "tcp") std::thread(WatchSockets, std::ref(state)).detach();
  Say("ready");

  const Duration cost = CostOf(trial);
  uint64_t requests = 0;
  double messages = 0;
  double weighted_seconds = 0;
  while (state.phase != FloodPhase::kOver) {
    const Clock::time_point start = Clock::now();
    double count = 0;
    party.Poll(kNap, [&](const Event& event) {
      if (event.type() != EventType::kMessage) return;
      Work(cost);
      ++count;
      if (event.size() == kFloodSize) return state.tally.Add(event);
      ++requests;
      // An answer that cannot be sent shows as the light client's wait.
      static_cast<void>(party.port().Send(event.peer(), event.remote_port(), Bytes()));
    });
    messages += count;
    weighted_seconds += count * SecondsSince(start);
  }

  const neap_node_stats stats = party.node().stats();
  state.budget_bytes = static_cast<double>(stats.memory_budget_bytes);
  state.wire_bytes = party.WireBytes() - wire_before;
  state.delivered_bytes = static_cast<double>((stats.messages_received - requests) * kFloodSize);
  state.batch_seconds = weighted_seconds / messages;
  Say("done");
  for (;;) party.Poll(kForever);
}

void OfferTooMuch(const Trial& trial, const std::string& address, FloodState& state) {
  // The connections stand for separate clients, so the budget that they share must not bind.
  Party party(Settings(trial.transport, {"memory.budget=4GiB"}), state.crowd);
  Streams streams(party, Streams::kBorrowed, kFloodSize);
  streams.AddAll(party.Connect(address, trial.peers), kOpenPort, kFloodSize);
  Say("ready");
  while (state.phase < FloodPhase::kFlooding) party.Poll(kNap);

  const double rate = kOverload * state.capacity / static_cast<double>(trial.peers);
  for (const Clock::time_point start = Clock::now();;) {
    streams.Allow(static_cast<uint64_t>(rate * std::min(SecondsSince(start), trial.seconds)) + 1);
    streams.Pass(std::chrono::milliseconds(1));
  }
}

void AskLightly(const Trial& trial, const std::string& address, FloodState& state) {
  Party party(Settings(trial.transport), state.light);
  Pinger pinger(party.port(), party.Connect(address, 1).front(), kOpenPort,
                std::chrono::milliseconds(200));
  Say("ready");
  while (state.phase != FloodPhase::kOver) {
    if (state.phase == FloodPhase::kFlooding) pinger.SendIfDue();
    party.Poll(kNap, [&](const Event& event) { pinger.See(event); });
  }
  state.light_p99_seconds = pinger.P99Seconds();
  state.light_answers = pinger.answered();
  Say("done");
  for (;;) party.Poll(kForever);
}

void PrintFlood(const Trial& trial, const FloodState& state, double goodput) {
  using absl::StrFormat;
  const uint64_t ended =
      std::max<uint64_t>(state.server.ended, state.crowd.ended + state.light.ended);
  PrintFigure(trial, "Connections ended", static_cast<double>(ended), kNone,
              StrFormat("%d clients for %g s, at %d us a message", trial.peers, trial.seconds,
                        CostOf(trial).count()));
  PrintFigure(trial, "Links broken",
              static_cast<double>(ended + state.crowd.reconnects + state.light.reconnects), kNone);
  PrintFigure(trial, "Goodput over capacity", goodput / state.capacity, {Target::kAtLeast, 0.95},
              StrFormat("%.0f of %.0f messages a second", goodput, state.capacity));
  PrintFigure(trial, "Least share over the mean", state.tally.LeastOverMean(trial.peers),
              {Target::kAtLeast, 0.5});
  PrintFigure(
      trial, "A light client's p99, in batches", state.light_p99_seconds / state.batch_seconds,
      {Target::kAtMost, 3},
      StrFormat("p99 %.1f ms, of %d answers; a batch %.1f ms", state.light_p99_seconds * 1e3,
                state.light_answers, state.batch_seconds * 1e3));
  PrintFigure(trial, "Wire bytes over delivered bytes", state.wire_bytes / state.delivered_bytes,
              {Target::kAtMost, 1.1});
  if (trial.transport != "tcp") return;
  PrintFigure(trial, "Socket buffers over the budget", state.socket_bytes / state.budget_bytes,
              {Target::kUnder, 0.25}, StrFormat("%.1f MiB at most", state.socket_bytes / kMiB));
}

}  // namespace

void Flood(const Trial& trial) {
  const Shared<FloodState> state;
  Process server(
      "the server", [&] { ServeSlowly(trial, *state); }, kReceiverCore);
  const std::string address = server.Read();
  Process crowd(
      "the clients", [&] { OfferTooMuch(trial, address, *state); }, kSenderCore);
  crowd.Read("ready");
  Process light(
      "the light client", [&] { AskLightly(trial, address, *state); }, kSenderCore);
  light.Read("ready");
  state->phase = FloodPhase::kConnected;
  server.Read("ready");

  state->phase = FloodPhase::kFlooding;
  const double goodput =
      RateOver(trial.seconds, [&] { return state->tally.Sum(trial.peers) / kFloodSize; });
  state->phase = FloodPhase::kOver;
  server.Read("done");
  light.Read("done");
  crowd.CheckAlive();
  PrintFlood(trial, *state, goodput);
}

}  // namespace neap::bench
