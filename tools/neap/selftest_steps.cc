#include "tools/neap/selftest_steps.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <random>
#include <stdexcept>
#include <vector>

#include "tools/neap/perf_client.h"

namespace neap::selftest {
namespace {

using cli::Clock;
using perf::Mode;
using Phase = perf::Client::Phase;

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;
constexpr Duration kLookInterval = std::chrono::milliseconds(20);

std::string KiBText(uint64_t bytes) { return std::to_string(bytes / kKiB) + " KiB"; }

// The far end for one step.
class Server {
 public:
  explicit Server(const Route& route, const std::vector<std::string>& settings = {})
      : profile_(route.Load(settings)) {
    if (route.local) local_.emplace(profile_);
    address_ = local_ ? local_->address() : route.address;
  }

  const Profile& profile() const { return profile_; }
  const std::string& address() const { return address_; }
  const std::optional<LocalServer>& local() const { return local_; }

 private:
  const Profile profile_;
  std::optional<LocalServer> local_;
  std::string address_;
};

// One verified run of perf, on a connection of its own.
class Trial {
 public:
  Trial(const Server& server, cli::PerfOptions options, Clock::time_point deadline)
      : run_{.options = Complete(std::move(options), server), .id = std::random_device()()},
        client_(server.profile(), run_, 0),
        deadline_(deadline) {
    if (!perf::IsOneSided(run_.options.mode)) run_.pattern = perf::Pattern(run_.options.size);
  }
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  // So that the server lets go now, and not after a timeout.
  ~Trial() { client_.node().Close(std::chrono::milliseconds(200)); }

  perf::Client& client() { return client_; }

  void Connect() { Drive(Phase::kStart, "connecting"); }
  // `meanwhile` is called between polls.
  void Transfer(const std::function<void()>& meanwhile = [] {}) {
    Drive(Phase::kMeasure, "transferring", meanwhile);
    Drive(Phase::kFinish, "awaiting the server's verdict");
    const perf::Client::Tally& tally = client_.tally();
    if (tally.faults == perf::Faults() && tally.delivered == tally.sent) return;
    throw std::runtime_error(Describe() + ": " + std::to_string(tally.delivered) + " delivered, " +
                             std::to_string(tally.faults.lost) + " lost, " +
                             std::to_string(tally.faults.duplicated) + " duplicated, " +
                             std::to_string(tally.faults.reordered) + " reordered, " +
                             std::to_string(tally.faults.corrupt) + " corrupt");
  }
  // For a run in which nothing has broken a link on purpose.
  void ExpectNoReconnect() const {
    if (client_.tally().reconnects == 0) return;
    throw std::runtime_error(Describe() + ": all arrived, but " +
                             std::to_string(client_.tally().reconnects) +
                             " links broke by themselves");
  }

 private:
  static cli::PerfOptions Complete(cli::PerfOptions options, const Server& server) {
    options.address = server.address();
    options.verify = true;
    return options;
  }

  std::string Describe() const {
    const cli::PerfOptions& options = run_.options;
    return std::string(perf::kModeNames.at(static_cast<size_t>(options.mode))) + " of " +
           std::to_string(options.count) + " x " + std::to_string(options.size) + " bytes";
  }

  void Drive(
      Phase phase, const char* doing, const std::function<void()>& meanwhile = [] {}) {
    try {
      for (client_.Begin(phase); !client_.done(); meanwhile()) {
        if (Clock::now() >= deadline_) {
          throw Error(NEAP_DEADLINE, "time ran out after " + std::to_string(client_.sent()) +
                                         " had been sent, and " +
                                         std::to_string(client_.node().stats().reconnects) +
                                         " links replaced");
        }
        client_.Step(client_.can_send() ? Duration::zero() : cli::Until(deadline_));
      }
    } catch (const Error& error) {
      if (phase == Phase::kStart) throw;
      throw Error(error.status().code(), Describe() + ", while " + doing + ": " + error.what());
    }
  }

  perf::Run run_;
  perf::Client client_;
  const Clock::time_point deadline_;
};

void RunPlain(const Server& server, const cli::PerfOptions& options, Clock::time_point deadline) {
  Trial trial(server, options, deadline);
  trial.Connect();
  trial.Transfer();
  trial.ExpectNoReconnect();
}

// Calls `use` with each size, until one is above a profile's limit. Returns the last that was not.
uint64_t UpToTheLimit(std::initializer_list<uint64_t> sizes,
                      const std::function<void(uint64_t)>& use) {
  uint64_t largest = 0;
  for (const uint64_t size : sizes) {
    try {
      use(size);
    } catch (const Error& error) {
      // Every profile allows 1 KiB.
      if (error.status().code() != NEAP_TOO_LARGE || size <= kKiB) throw;
      break;
    }
    largest = size;
  }
  return largest;
}

std::string Connect(const Route& route, Clock::time_point deadline) {
  // The cause comes with the end of the connection, so that must come before the deadline.
  const Server server(route, {"timeouts.connect=5s"});
  Trial trial(server, {}, deadline);
  trial.Connect();
  return "to " + server.address();
}

// The sizes lie on each side of the limits for inline data, device memory, pages, frames and loans.
std::string Messages(const Route& route, Clock::time_point deadline) {
  const Server server(route);
  const uint64_t largest = UpToTheLimit(
      {0, 1, 150, 900, 4 * kKiB + 1, 64 * kKiB - 1, kMiB + 1, 16 * kMiB}, [&](uint64_t size) {
        const uint64_t count = std::clamp<uint64_t>(kMiB / (size + 1), 1, 100);
        RunPlain(server, {.mode = Mode::kLatency, .size = size, .count = count}, deadline);
        if (size < kKiB || size > 2 * kMiB) return;
        RunPlain(server, {.size = size, .count = 4 * count, .borrow = true}, deadline);
      });
  return "0 to " + std::to_string(largest) + " bytes, copied and borrowed, and back";
}

std::string OneSided(const Route& route, Clock::time_point deadline) {
  const Server server(route);
  for (const Mode mode : {Mode::kRead, Mode::kWrite}) {
    for (const uint64_t size : {uint64_t{1}, 4 * kKiB + 1, kMiB}) {
      RunPlain(server, {.mode = mode, .size = size, .count = 4}, deadline);
    }
  }
  return "reads and writes of 1 byte to 1 MiB";
}

std::string BrokenLinks(const Route& route, Clock::time_point deadline) {
  constexpr uint64_t kBreaks = 3;
  // A narrow window spreads the sends, and so the breaks, over the whole run.
  const Server server(route, {"limits.flow_window=64KiB"});
  uint64_t reconnects = 0;
  for (const cli::PerfOptions& options :
       {cli::PerfOptions{.size = kKiB, .count = 1000},
        {.mode = Mode::kWrite, .size = 256 * kKiB, .count = 48}}) {
    Trial trial(server, options, deadline);
    trial.Connect();
    perf::Client& client = trial.client();
    uint64_t breaks = 0;
    trial.Transfer([&] {
      if (breaks == kBreaks || client.sent() <= breaks * options.count / kBreaks ||
          client.node().Info(client.peer()).value().linked == 0) {
        return;
      }
      client.node().Flush();
      if (client.node().ResetLink(client.peer()).ok()) ++breaks;
    });
    if (client.tally().reconnects == 0) throw std::runtime_error("no link was replaced");
    reconnects += client.tally().reconnects;
  }
  return "nothing lost or repeated across " + std::to_string(reconnects) + " new links";
}

constexpr uint64_t kBurstBytes = 8 * kMiB;

// The server keeps all of it for a second.
cli::PerfOptions BurstOf(uint64_t size) {
  return {.mode = Mode::kBurst, .size = size, .count = kBurstBytes / size};
}

std::string Burst(const Route& route, Clock::time_point deadline) {
  const Server server(route);
  RunPlain(server, BurstOf(kKiB), deadline);
  return std::to_string(BurstOf(kKiB).count) + " messages at once";
}

std::string MemoryGoesBack(const Route& route, Clock::time_point deadline) {
  // A profile may choose to keep its memory, so this step has the default policy.
  const Server server(route, {"allocators=", "ring=", "memory=", "limits=", "ports="});
  Trial trial(server, BurstOf(server.local() ? 64 * kKiB : kKiB), deadline);
  trial.Connect();
  perf::Client& client = trial.client();
  // Another machine's memory is not ours to judge.
  const auto total = [&](uint64_t neap_node_stats::*figure) {
    return client.node().stats().*figure + (server.local() ? server.local()->stats().*figure : 0);
  };
  const uint64_t before = total(&neap_node_stats::memory_bytes);
  trial.Transfer();
  const uint64_t peak = total(&neap_node_stats::memory_peak_bytes);
  const auto figures = [&] {
    return KiBText(before) + " before a burst, " + KiBText(peak) + " in it, and " +
           KiBText(total(&neap_node_stats::memory_bytes)) + " after";
  };
  client.Begin(Phase::kLinger);
  while (total(&neap_node_stats::memory_bytes) >
         before + std::max((peak - before) / 16, kMiB / 2)) {
    if (Clock::now() >= deadline) throw std::runtime_error("memory stays: " + figures());
    client.Step(kLookInterval);
  }
  return figures();
}

constexpr std::array kSteps = {
    Step{"connect", Connect},          Step{"messages", Messages}, Step{"one-sided", OneSided},
    Step{"broken links", BrokenLinks}, Step{"burst", Burst},       Step{"memory", MemoryGoesBack},
};

}  // namespace

std::span<const Step> Steps() { return kSteps; }

}  // namespace neap::selftest
