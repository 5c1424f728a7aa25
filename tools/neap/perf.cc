// `neap perf`: takes its client nodes through the phases of a run, and reports.
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <deque>
#include <numeric>
#include <optional>
#include <random>
#include <system_error>
#include <vector>

#include "tools/neap/cli.h"
#include "tools/neap/commands.h"
#include "tools/neap/perf_client.h"

namespace neap::cli {
namespace {

using perf::Client;
using Phase = Client::Phase;

constexpr Clock::time_point kNoDeadline = Clock::time_point::max();

// Runs any number of clients on this thread.
class Fleet {
 public:
  Fleet(const Profile& profile, perf::Run& run)
      : spin_(run.options.spin), epoll_(epoll_create1(EPOLL_CLOEXEC)) {
    for (uint64_t i = 0; i < run.options.peers; ++i) {
      Node& node = clients_.emplace_back(profile, run, i).node();
      if (run.options.peers == 1) break;  // A lone node waits in its own poll, which is faster.
      epoll_event event{.events = EPOLLIN, .data = {.u64 = i}};
      const int fd = node.fd();
      if (fd < 0 || epoll_ctl(epoll_, EPOLL_CTL_ADD, fd, &event) != 0) {
        throw std::system_error(errno, std::generic_category(),
                                "cannot wait for so many nodes; lower --peers, or raise ulimit -n");
      }
    }
    stop_.emplace(clients_.front().node());
  }
  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;
  ~Fleet() { close(epoll_); }

  // Returns once every client has done the phase, at the deadline, or on a signal.
  void Drive(Phase phase, Clock::time_point deadline = kNoDeadline) {
    phase_ = phase;
    for (Client& client : clients_) client.Begin(phase);
    clients_.size() == 1 ? DriveOne(deadline) : DriveMany(deadline);
    if (phase < Phase::kLinger && stop_->requested()) throw std::runtime_error("interrupted");
  }

  const std::deque<Client>& clients() const { return clients_; }

 private:
  bool InTime(Clock::time_point deadline) const {
    if (phase_ != Phase::kClose && stop_->requested()) return false;
    return deadline == kNoDeadline || Clock::now() < deadline;
  }

  Duration Patience(bool busy, Clock::time_point deadline) const {
    if (busy || (spin_ && phase_ < Phase::kLinger)) return Duration::zero();
    return deadline == kNoDeadline ? kForever : Until(deadline);
  }

  void DriveOne(Clock::time_point deadline) {
    Client& client = clients_.front();
    while (!client.done() && InTime(deadline)) client.Step(Patience(client.can_send(), deadline));
  }

  // A round gives one step to each client that has an event or more to send.
  void DriveMany(Clock::time_point deadline) {
    std::vector<size_t> round(clients_.size());
    std::iota(round.begin(), round.end(), 0);
    std::vector<bool> in_round(clients_.size(), true);
    std::vector<epoll_event> events(clients_.size());
    size_t unfinished = clients_.size();
    while (InTime(deadline)) {
      std::erase_if(round, [&](size_t index) {
        Client& client = clients_[index];
        const bool was_done = client.done();
        client.Step(Duration::zero());
        if (client.done() && !was_done) {
          --unfinished;
          if (phase_ == Phase::kClose)
            epoll_ctl(epoll_, EPOLL_CTL_DEL, client.node().fd(), nullptr);
        }
        in_round[index] = client.can_send();
        return !client.can_send();
      });
      // The step may have used up the wake that came with a signal.
      if (unfinished == 0 || !InTime(deadline)) return;

      const Duration patience = Patience(!round.empty(), deadline);
      const auto millis = std::chrono::ceil<std::chrono::milliseconds>(patience).count();
      const int count = epoll_wait(epoll_, events.data(), static_cast<int>(events.size()),
                                   patience == kForever ? -1 : static_cast<int>(millis));
      for (int i = 0; i < count; ++i) {
        const size_t index = events[i].data.u64;
        if (!in_round[index]) round.push_back(index);
        in_round[index] = true;
      }
    }
  }

  const bool spin_;
  const int epoll_;
  std::deque<Client> clients_;
  std::optional<StopSignal> stop_;
  Phase phase_ = Phase::kStart;
};

Client::Tally Sum(const std::deque<Client>& clients) {
  Client::Tally sum;
  for (const Client& client : clients) {
    const Client::Tally& tally = client.tally();
    sum.sent += tally.sent;
    sum.delivered += tally.delivered;
    sum.reconnects += tally.reconnects;
    sum.unencrypted_links += tally.unencrypted_links;
    sum.moves += tally.moves;
    sum.resent += tally.resent;
    sum.faults += tally.faults;
  }
  return sum;
}

// Named figures, as one line of JSON or as a line each.
class Report {
 public:
  explicit Report(bool json) : json_(json) {}

  void AddWord(const char* name, const std::string& word) {
    Append(name, json_ ? '"' + word + '"' : word);
  }
  void AddFlag(const char* name, bool flag) { Append(name, flag ? "true" : "false"); }
  void AddCount(const char* name, uint64_t count) { Append(name, std::to_string(count)); }
  void AddReal(const char* name, double value, int decimals) {
    std::array<char, 64> text{};
    std::snprintf(text.data(), text.size(), "%.*f", decimals, value);
    Append(name, text.data());
  }

  void Print() const {
    std::printf(json_ ? "{%s}\n" : "%s", text_.c_str());
    std::fflush(stdout);
  }

 private:
  void Append(std::string name, const std::string& value) {
    if (json_) {
      text_ += (text_.empty() ? "\"" : ", \"") + name + "\": " + value;
    } else {
      name.resize(15, ' ');
      text_ += name + value + "\n";
    }
  }

  const bool json_;
  std::string text_;
};

void PrintReport(const perf::Run& run, const Client::Tally& tally, double seconds) {
  const PerfOptions& options = run.options;
  const double rate = static_cast<double>(tally.delivered) / seconds;
  Report report(options.json);
  report.AddWord("mode", perf::kModeNames.at(static_cast<size_t>(options.mode)));
  std::string transports;
  for (const std::string& name : run.transports)
    transports += (transports.empty() ? "" : "+") + name;
  report.AddWord("transport", transports);
  report.AddFlag("encrypted", tally.unencrypted_links == 0);
  report.AddCount("size", options.size);
  report.AddCount("peers", options.peers);
  if (options.mode == perf::Mode::kCall) report.AddCount("depth", options.depth);
  report.AddCount("sent", tally.sent);
  report.AddCount("delivered", tally.delivered);
  report.AddReal("seconds", seconds, 6);
  report.AddReal("msgs_per_s", rate, 1);
  report.AddReal("mib_per_s", rate * static_cast<double>(options.size) / (1 << 20), 3);
  if (options.mode == perf::Mode::kLatency) {
    for (const auto& [name, share] :
         {std::pair("p50_us", 0.5), {"p99_us", 0.99}, {"p999_us", 0.999}}) {
      // Half a round trip.
      report.AddReal(name, static_cast<double>(run.round_trips.Quantile(share)) / 2000, 3);
    }
  }
  if (options.urgent_pings) {
    const perf::Histogram& pings = run.urgent_round_trips;
    report.AddCount("urgent_pings", pings.total());
    for (const auto& [name, share] :
         {std::pair("urgent_p50_us", 0.5), {"urgent_p99_us", 0.99}, {"urgent_max_us", 1.0}}) {
      report.AddReal(name, static_cast<double>(pings.Quantile(share)) / 1000, 3);
    }
  }
  report.AddCount("reconnects", tally.reconnects);
  report.AddCount("moves", tally.moves);
  report.AddCount("resent", tally.resent);
  if (options.verify) {
    report.AddCount("lost", tally.faults.lost);
    report.AddCount("duplicated", tally.faults.duplicated);
    report.AddCount("reordered", tally.faults.reordered);
    report.AddCount("corrupt", tally.faults.corrupt);
  }
  report.Print();
}

}  // namespace

int Perf(const Profile& profile, const PerfOptions& options) {
  const bool one_sided = perf::IsOneSided(options.mode);
  if (one_sided && (options.size == 0 || options.size > NEAP_MAX_TRANSFER)) {
    throw UsageError("--size: a read or a write moves 1 byte to 1GiB");
  }
  if (options.depth != 1 && options.mode != perf::Mode::kCall)
    throw UsageError("--depth: it counts calls, so add --mode call");
  RaiseDescriptorLimit();
  std::random_device random;
  perf::Run run{.options = options, .id = uint64_t{random()} << 32 | random()};
  Fleet fleet(profile, run);
  // Only now that the ports are bound is the size known to be within the profile's limit.
  if (!one_sided) run.pattern = perf::Pattern(options.size);

  Client::Tally tally;
  try {
    fleet.Drive(Phase::kStart);
    if (options.warmup > 0) fleet.Drive(Phase::kWarmUp);
    const Clock::time_point start = Clock::now();
    fleet.Drive(Phase::kMeasure);
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    fleet.Drive(Phase::kFinish);
    tally = Sum(fleet.clients());
    PrintReport(run, tally, elapsed.count());
  } catch (const std::exception&) {
    fleet.Drive(Phase::kClose);  // So that the server lets go now, and not after a timeout.
    throw;
  }
  fleet.Drive(Phase::kLinger, Clock::now() + Seconds(options.linger_seconds));
  fleet.Drive(Phase::kClose);

  if (tally.faults == perf::Faults() && tally.delivered == tally.sent) return kExitSuccess;
  Log("not every message arrived whole, once and in order");
  return kExitFailure;
}

}  // namespace neap::cli
