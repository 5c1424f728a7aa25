// The memory benchmark: its scenarios and its rows. docs/memory.md has the results.
#include "tools/bench/memory.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <future>
#include <optional>

#include "absl/strings/str_format.h"
#include "neap.hpp"
#include "tools/bench/encryption.h"
#include "tools/bench/mechanisms.h"
#include "tools/bench/plot.h"
#include "tools/bench/relay.h"
#include "tools/bench/server.h"

namespace neap::bench {
namespace {

using absl::StrFormat;

constexpr std::array kLibraries = {"Neap", "UCX", "ZeroMQ"};

// Runs a scenario on Neap, and on TCP meanwhile on the others, whose lines match Neap's first ones.
using Scenario = std::function<std::vector<Line>(size_t library, Server& server)>;
void Compare(const std::string& transport, const Words& settings, const Scenario& scenario,
             const std::string& row, Words& failures) {
  const std::array<Words, 3> programs = {
      NeapPeer(transport, settings), {"ucx_peer"}, {"zeromq_peer"}};
  std::vector<std::future<std::vector<Line>>> runs;
  runs.reserve(programs.size());
  for (size_t library = 0; library < (transport == "tcp" ? programs.size() : 1); ++library) {
    runs.push_back(std::async(std::launch::async, [&, library] {
      Server server(programs[library]);
      return scenario(library, server);
    }));
  }
  std::array<std::vector<Line>, 3> lines = {runs[0].get()};
  for (size_t library = 1; library < lines.size(); ++library) {
    try {
      if (library < runs.size()) lines[library] = runs[library].get();
    } catch (const std::exception& error) {
      failures.emplace_back(error.what());
      lines[library] = {{.figure = "failed"}};
    }
    lines[library].resize(lines[0].size());
  }
  for (size_t i = 0; i < lines[0].size(); ++i)
    Print(row, lines[0][i], lines[1][i].figure, lines[2][i].figure);
}

double KernelBytes() {
  const std::string text = ReadFile("/proc/meminfo");
  return (NumberAfter(text, "SUnreclaim:") + NumberAfter(text, "VmallocUsed:")) * kKiB;
}

std::vector<Line> IdlePeers(const std::string& transport, int peers, size_t /*library*/,
                            Server& server) {
  const auto counts = [&] {
    return std::array{server.Resident(), server.Bytes("VmPin"), KernelBytes(),
                      server.neap() ? server.Number("shared") : 0};
  };
  const auto before = counts();
  Crowd crowd = server.Join(peers);
  Sleep(kSettleSeconds);
  auto each = counts();
  if (server.Descriptors() < peers && transport != "verbs") {
    throw std::runtime_error("the server does not have a socket for each peer");
  }
  crowd.Ask("pending");  // Throws if a peer has been lost.
  for (size_t i = 0; i < each.size(); ++i) each[i] = (each[i] - before[i]) / peers;
  const auto [resident, pinned, kernel, shared] = each;

  Line line{StrFormat("Resident for each of %d idle peers", peers), Size(resident)};
  if (transport == "tcp") return {{line.what, line.figure, "at most 1 KiB", resident <= kKiB}};
  if (transport == "shm")
    return {line, {"Of that, in its memfd", Size(shared), "at most 16 KiB", shared <= 16 * kKiB}};
  // The guest holds both ends of each connection.
  return {line,
          {"Pinned for each", Size(pinned), "none", pinned <= 0},
          {"The kernel's memory for each queue pair, with its mapped queue", Size(kernel / 2)}};
}

// With the command's default profile.
void IdleClientsOfServe(const std::string& row, Words& /*failures*/) {
  constexpr int kPeers = 1000;
  Process server({"neap", "serve", "--set", "listen=127.0.0.1:0"});
  const std::string line = server.Read("listening on ");
  const std::string address = line.substr(line.rfind(' ') + 1);
  const Crowd first(NeapPeer("tcp"), address, 1);
  Sleep(2);
  const double before = server.Bytes("VmRSS");
  Crowd crowd(NeapPeer("tcp"), address, kPeers);
  Sleep(kSettleSeconds);
  const double each = (server.Bytes("VmRSS") - before) / kPeers;
  crowd.Ask("pending");  // Throws if a peer has been lost.
  Print(row, {"Resident in `neap serve` for each of 1000 idle peers", Size(each), "at most 1.5 KiB",
              each <= 1.5 * kKiB});
}

// Every peer sends its share of `messages` at once. The server keeps them, and then frees them.
class Burst {
 public:
  static constexpr int kSize = 4096;
  static constexpr double kSoon = 1.5;

  Burst(Server& server, int peers, int messages)
      : server_(server), crowd_(server.Join(peers)), peers_(peers), messages_(messages) {
    Sleep(kSettleSeconds);
  }

  std::vector<Line> Run(const std::string& transport, Curve& curve) {
    const double payload = static_cast<double>(messages_) * kSize;
    const double idle = server_.Resident();
    const double pinned = server_.Bytes("VmPin");
    const double counted = Metric("neap_memory_bytes{");

    const Clock::time_point start = Clock::now();
    std::promise<void> stop;
    auto recording = std::async(std::launch::async, [&, stopped = stop.get_future()] {
      do {
        curve.points.push_back({SecondsSince(start), server_.Bytes("VmRSS") / kMiB});
      } while (stopped.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout);
    });
    std::optional ending(std::move(stop));  // Ends the recording, also on an exception.
    Sleep(0.5);
    Fill();
    const double pinned_peak = server_.Bytes("VmPin") - pinned;
    Sleep(std::max(3 - SecondsSince(start), 0.5));  // So that the curves line up.
    const double held = server_.Resident() - idle;
    const double peak = std::max(held, server_.Bytes("VmHWM") - idle);
    const double agreement = (Metric("neap_memory_bytes{") - counted) / held;
    curve.freed_at = SecondsSince(start);
    const double after = Free(0, kSoon) - idle;
    Sleep(kSettleSeconds - kSoon);
    const double pinned_after = server_.Bytes("VmPin") - pinned;
    ending.reset();
    recording.get();

    Fill();
    const double second_peak = server_.Resident() - idle;
    const double left = Free(1000, kSettleSeconds) - idle;
    std::vector<Line> lines = {
        {StrFormat("Peak over idle, holding %s from %d peers", Size(payload), peers_),
         StrFormat("%s, %.2f times", Size(peak), peak / payload), "at most 1.15 times",
         peak <= 1.15 * payload},
        {"Over idle, 1.5 s after it is freed", Size(after), "at most 1 MiB", after <= kMiB},
        {"Over idle, 3 s after all but one message in 1,000 are freed",
         StrFormat("%s, %.1f%% of the peak", Size(left), left / second_peak * 100), "at most 3 MiB",
         left <= 3 * kMiB}};
    if (!server_.neap()) return lines;
    lines.push_back({"Of that, reported as stranded", Size(Metric("neap_memory_stranded_bytes"))});
    lines.push_back({"Growth in `neap_memory_bytes`, against the kernel's",
                     StrFormat("%.1f%%", agreement * 100), "within 5%",
                     std::abs(agreement - 1) <= 0.05});
    if (transport == "verbs") {
      lines.push_back({"Pinned over idle, as the burst ends and 3 s after",
                       Size(pinned_peak) + ", " + Size(pinned_after), "at most 4 MiB after",
                       pinned_after <= 4 * kMiB});
    }
    return lines;
  }

 private:
  double Metric(const std::string& prefix) { return server_.neap() ? server_.Metric(prefix) : 0; }

  void Fill() {
    const double goal = server_.Number("received") + messages_;
    server_.Ask("hold");
    crowd_.Ask(StrFormat("send %d %d %d", messages_ / peers_, kSize, kSize));
    server_.AwaitReceived(goal);
  }
  double Free(int except_one_in, double seconds) {
    server_.Ask(StrFormat("free %d", except_one_in));
    Sleep(seconds);
    return server_.Resident();
  }

  Server& server_;
  Crowd crowd_;
  const int peers_;
  const int messages_;
};

void Bursts(const std::string& transport, int peers, int messages, const std::string& plot_path,
            const std::string& row, Words& failures) {
  std::vector<Curve> curves(kLibraries.size());
  const Scenario scenario = [&](size_t library, Server& server) {
    curves[library].name = kLibraries[library];
    return Burst(server, peers, messages).Run(transport, curves[library]);
  };
  Compare(transport, {kRoomyBudget}, scenario, row, failures);
  std::erase_if(curves, [](const Curve& curve) { return curve.freed_at == 0; });
  if (plot_path.empty()) return;
  const std::string title =
      StrFormat("A server's resident memory as %d TCP peers send it a burst of %d MiB", peers,
                messages / (kMiB / Burst::kSize));
  if (!(std::ofstream(plot_path) << Plot(title, curves) << std::flush)) {
    failures.push_back("cannot write " + plot_path);
  }
}

enum class Senders { kObey, kIgnoreCredit };

void Flood(const std::string& transport, int size, Senders senders, const std::string& row,
           Words& /*failures*/) {
  constexpr int kSenders = 32;
  Server server(NeapPeer(transport, {"memory.budget=64MiB"}));
  const double idle = server.Resident();
  const std::string& address = server.address();
  const auto port = static_cast<uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  std::optional<Process> relay;
  if (senders == Senders::kIgnoreCredit)
    relay.emplace("the relay", [=] { RelayWithoutFlowControl(port); });
  Crowd crowd = server.Join(kSenders, NeapPeer(transport), relay ? relay->Read() : "");
  const double greetings = server.Number("received") - crowd.Ask("sent");

  server.Ask("pause");
  crowd.Ask(StrFormat("send 10000000 %d %d", size, size));
  double sent = 0;
  Await("the senders to block", [&] {
    Sleep(0.5);
    const double before = std::exchange(sent, crowd.Ask("sent"));
    return sent == before && server.Metric("neap_flow_stops_total") >= kSenders;
  });
  const double blocked = server.Resident();
  if (relay && server.Metric("neap_flow_stops_total{reason=\"memory\"") == 0) {
    throw std::runtime_error("nothing was refused, so the senders have kept to their credit");
  }
  crowd.Ask("stop");
  sent = crowd.Ask("sent");
  server.Ask("resume");
  server.AwaitReceived(greetings + sent);

  const double growth = std::max(blocked, server.Bytes("VmHWM")) - idle;
  Print(row, {StrFormat("Peak growth as 32 senders %sflood a paused port with %d B messages",
                        relay ? "that ignore their credit " : "", size),
              StrFormat("%s; all %.0f delivered, %.1f%% sent twice", Size(growth), sent,
                        crowd.Ask("metric neap_messages_resent_total") / sent * 100),
              "at most the budget, 64 MiB", growth <= 64 * kMiB});
}

void SmallestBudget(const std::string& row, Words& /*failures*/) {
  const auto setting = [](double bytes) { return Words{StrFormat("memory.budget=%.0f", bytes)}; };
  const Result<Profile> tiny = Profile::Load({}, Settings("tcp", setting(kMiB)));
  if (tiny.ok()) throw std::runtime_error("a budget of 1 MiB was accepted");
  const double least = NumberAfter(tiny.error().what(), "at least ") * kKiB;
  const bool refused = !Profile::Load({}, Settings("tcp", setting(least - 1))).ok();
  Print(row, {StrFormat("A budget one byte under the smallest, %s", Size(least)),
              refused ? "refused" : "accepted", "refused at load", refused});

  const Words program = NeapPeer("tcp", setting(least));
  std::array<Process, 2> nodes = {Process(program), Process(program)};
  nodes[1].Ask("connect " + nodes[0].Ask("listen") + " 1");
  nodes[1].Ask("send 1 1 1");
  Await("the first message", [&] { return nodes[0].Number("received") == 1; });
  for (Process& node : nodes) node.Ask(StrFormat("send 10000000 1 %d", 16 * kMiB));
  std::array<double, 2> received = {1, 0};
  double slowest = INFINITY;
  for (int interval = 0; interval < 6; ++interval) {
    Sleep(0.5);
    for (size_t i = 0; i < 2; ++i) {
      const double before = std::exchange(received[i], nodes[i].Number("received"));
      slowest = std::min(slowest, received[i] - before);
    }
  }
  for (Process& node : nodes) node.Ask("stop");
  Await("the last messages", [&] {
    return nodes[0].Number("received") == nodes[1].Number("sent") &&
           nodes[1].Number("received") == nodes[0].Number("sent");
  });
  Print(row, {"Two such nodes flood each other with 1 B to 16 MiB",
              StrFormat("each received %.0f or more in every 0.5 s", slowest), "both keep moving",
              slowest > 0});
}

// 8 MiB are held for 100 ms, and then nothing for 100 ms, while another peer pings.
void Swing(const std::string& row, Words& /*failures*/) {
  constexpr int kSeconds = 3;
  constexpr double kUnit = 256 * kKiB;
  const auto measure = [&](const std::string& what, const Words& settings, bool judged) {
    Words undisturbed = settings;
    undisturbed.emplace_back("memory.heed_pressure=false");
    Server server(NeapPeer("tcp", undisturbed));
    Crowd load = server.Join(1, NeapPeer("tcp"));
    Process pinger(NeapPeer("tcp"));
    pinger.Ask("connect " + server.address() + " 1");
    const auto swing = [&](int seconds) {
      const Clock::time_point start = Clock::now();
      for (int step = 1; step <= 10 * seconds; ++step) {
        server.Ask(step % 2 == 1 ? "hold" : "free 0");
        if (step % 2 == 1) load.Ask("send 2048 4096 4096");
        Sleep(step * 0.1 - SecondsSince(start));
      }
    };
    const auto units = [&] {
      return std::array{server.Metric("neap_memory_grown_bytes_total") / kUnit,
                        server.Metric("neap_shrink_released_bytes_total") / kUnit};
    };
    swing(1);
    const auto before = units();
    pinger.Tell(StrFormat("ping %d", kSeconds));
    swing(kSeconds);
    const auto after = units();
    const double mapped = after[0] - before[0];
    const double unmapped = after[1] - before[1];
    Print(row, {"15 swings of 8 MiB, " + what,
                StrFormat("%.0f units mapped, %.0f unmapped; p99 round trip %.0f us", mapped,
                          unmapped, NumberAfter(pinger.Read(), "p99")),
                judged ? "fewer than one swing's 32" : "", std::max(mapped, unmapped) < 32});
  };
  measure("shrinking on", {}, true);
  measure("shrinking off", {"allocators.pages.shrink=false", "allocators.chunks.shrink=false"},
          false);
  measure("no hysteresis", {"allocators.pages.hysteresis=0", "allocators.chunks.hysteresis=0"},
          false);
}

}  // namespace

Words MemoryHeading() { return {"Row", "Case", "Neap", "UCX", "ZeroMQ", "Target", "Result"}; }

std::vector<Row> MemoryRows(const std::string& plot_path) {
  using enum Senders;
  using std::bind_front;
  const auto idle = [](const std::string& transport, int peers) {
    return bind_front(Compare, transport, Words{kRoomyBudget},
                      Scenario(bind_front(IdlePeers, transport, peers)));
  };
  return {
      {"tcp-idle-1000", idle("tcp", 1000)},
      {"tcp-idle-10000", idle("tcp", 10'000)},
      {"tcp-idle-serve", IdleClientsOfServe},
      {"tcp-encrypted-idle", IdleEncryptedPeers},
      {"tcp-encrypted-crowd", EncryptedCrowd},
      {"tcp-burst", bind_front(Bursts, "tcp", 1000, 64'000, plot_path)},
      {"tcp-flood-4k", bind_front(Flood, "tcp", 4096, kObey)},
      {"tcp-flood-1", bind_front(Flood, "tcp", 1, kObey)},
      {"tcp-flood-0", bind_front(Flood, "tcp", 0, kObey)},
      {"tcp-flood-deaf-4k", bind_front(Flood, "tcp", 4096, kIgnoreCredit)},
      {"tcp-flood-deaf-0", bind_front(Flood, "tcp", 0, kIgnoreCredit)},
      {"tcp-smallest", SmallestBudget},
      {"tcp-swing", Swing},
      {"tcp-thinned", bind_front(Thinned, "tcp", 128 * kMiB)},
      {"tcp-nsge", bind_front(Rings, "tcp", 16'000)},
      {"tcp-dca", bind_front(FreePages, "tcp")},
      {"tcp-icm", bind_front(HugePages, "tcp")},
      {"shm-idle-1000", idle("shm", 1000)},
      {"shm-burst", bind_front(Bursts, "shm", 1000, 64'000, "")},
      {"shm-flood-4k", bind_front(Flood, "shm", 4096, kObey)},
      {"shm-flood-1", bind_front(Flood, "shm", 1, kObey)},
      {"shm-flood-0", bind_front(Flood, "shm", 0, kObey)},
      {"shm-thinned", bind_front(Thinned, "shm", 128 * kMiB)},
      {"shm-dca", SharedRings},
      {"shm-icm", bind_front(HugePages, "shm")},
      {"shm-dbr", Doorbells},
      {"verbs-idle-200", idle("verbs", 200)},
      {"verbs-burst", bind_front(Bursts, "verbs", 8, 16'000, "")},
      {"verbs-thinned", bind_front(Thinned, "verbs", 32 * kMiB)},
      {"verbs-nsge", bind_front(Rings, "verbs", 2000)},
  };
}

}  // namespace neap::bench
