// The speed benchmark: its method and its rows. docs/performance.md has the results.
#include "tools/bench/speed.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <span>
#include <tuple>

#include "absl/strings/str_format.h"
#include "tools/bench/encryption.h"
#include "tools/bench/instructions.h"
#include "tools/bench/reply_contenders.h"
#include "tools/bench/spread.h"
#include "tools/bench/system_calls.h"

namespace neap::bench {
namespace {

using absl::StrFormat;

// Neap at its best against the best of its rivals. The target bounds the ratio of their medians:
// from below for a rate, and from above for a latency or a cost.
struct Race {
  Load load;
  std::vector<Contender> rivals;
  double target = 0;
  std::vector<Contender> others;           // Only shown.
  std::vector<Contender> neap = {Neap()};  // Its settings.
  double urgent_p99_target_us = 0;         // For a line of its own.
  bool cost = false;  // Compares the time that a message takes, and not the rate.
};

// One contender's runs.
struct Lane {
  Contender contender;
  uint64_t count = 0;
  bool failed = false;
  std::map<std::string, std::vector<Sample>> samples;  // By the state of the machine.
};

std::vector<double> Sorted(const std::vector<Sample>& samples, double Sample::*field) {
  std::vector<double> values;
  values.reserve(samples.size());
  for (const Sample& sample : samples) values.push_back(sample.*field);
  std::sort(values.begin(), values.end());
  return values;
}

double Median(const std::vector<Sample>& samples, double Sample::*field) {
  const std::vector<double> values = Sorted(samples, field);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

// Three significant digits, without an exponent.
std::string Round(double value) {
  return StrFormat("%.*f", value < 1 ? 3 : value < 10 ? 2 : value < 100 ? 1 : 0, value);
}

class Referee {
 public:
  Referee(Race race, const SpeedOptions& options)
      : race_(std::move(race)), options_(options), emulated_(race_.load.transport == "verbs") {
    race_.load.cores = options.cores;
    for (const Contender& setting : race_.neap) lanes_.push_back({setting});
    for (const Contender& rival : race_.rivals) lanes_.push_back({rival});
    for (const Contender& other : race_.others) lanes_.push_back({other});
  }

  // Each round gives every contender one run. Spare rounds make up for those in the other state.
  void Run(const std::string& name, Words& failures) {
    const Words states = emulated_ ? Words{"emulated"} : Words{"near", "far"};
    const auto complete = [&](const std::string& state) { return Runs(state) >= options_.runs; };
    for (size_t round = 0; round < 4 * options_.runs; ++round) {
      const auto done = static_cast<size_t>(std::count_if(states.begin(), states.end(), complete));
      if (done == states.size() || (done > 0 && round >= 2 * options_.runs)) break;
      for (Lane& lane : lanes_) {
        try {
          if (!lane.failed) RunOnce(lane);
        } catch (const std::exception& error) {
          if (&lane <= &neap().back()) throw;
          failures.emplace_back(error.what());
          lane.failed = true;
        }
      }
    }
    const bool any = std::any_of(states.begin(), states.end(), complete);
    if (Runs(states.front()) + Runs(states.back()) == 0) {
      throw std::runtime_error("no run could be compared; --verbose shows the states");
    }
    for (const std::string& state : states) {
      if (any ? !complete(state) : Runs(state) == 0) continue;
      Print(name, state);
      if (race_.urgent_p99_target_us > 0) PrintPings(name, state);
    }
  }

 private:
  std::span<Lane> neap() { return std::span(lanes_).first(race_.neap.size()); }
  std::span<Lane> rivals() { return std::span(lanes_).subspan(neap().size(), race_.rivals.size()); }
  bool rate() const { return figure() == &Sample::per_second; }
  double Sample::*figure() const {
    if (race_.cost) return &Sample::each_ns;
    return race_.load.ping_pong() ? &Sample::p50_us : &Sample::per_second;
  }

  // The fewest that Neap or a rival has.
  size_t Runs(const std::string& state) {
    size_t runs = SIZE_MAX;
    for (size_t i = 0; i < neap().size() + rivals().size(); ++i) {
      if (!lanes_[i].failed) runs = std::min(runs, lanes_[i].samples[state].size());
    }
    return runs;
  }

  std::string Probe() const {
    if (emulated_) return "emulated";
    const double micros = CacheLineMicros(options_.cores);
    if (micros < options_.discard_below_us) return "one core";
    return micros < options_.far_above_us ? "near" : "far";
  }

  Sample RunAndResize(Lane& lane) const {
    Sample sample = lane.contender.run(race_.load, lane.count);
    sample.each_ns = 1e9 / sample.per_second;
    lane.count =
        std::max<uint64_t>(static_cast<uint64_t>(sample.per_second * options_.seconds), 50);
    return sample;
  }

  void RunOnce(Lane& lane) const {
    if (lane.count == 0) {
      // Trial runs find how many messages fill the time.
      lane.count = race_.load.large() ? 50 : 1000;
      for (uint64_t tried = 0; lane.count > 3 * tried; RunAndResize(lane)) tried = lane.count;
    }
    const std::string before = Probe();
    const Sample sample = RunAndResize(lane);
    const std::string after = Probe();
    if (before == after) lane.samples[before].push_back(sample);
    if (!options_.verbose) return;
    absl::FPrintF(stderr, "%s, then %s: %s %s\n", before, after, lane.contender.name,
                  Describe({sample}));
  }

  std::string Describe(const std::vector<Sample>& samples) const {
    if (samples.empty()) return "not measured";
    const double median = Median(samples, figure());
    double scale = 1;
    const char* unit = "us";
    if (race_.cost) {
      unit = "ns";
    } else if (race_.load.large()) {
      std::tie(scale, unit) = std::pair(static_cast<double>(race_.load.size) / kMiB, "MiB/s");
    } else if (rate()) {
      const bool slow = emulated_ || !race_.load.stream();
      std::tie(scale, unit) = slow ? std::pair(1e-3, "k/s") : std::pair(1e-6, "M/s");
    }
    std::string text = StrFormat("%s %s", Round(median * scale), unit);
    if (const std::vector<double> all = Sorted(samples, figure()); all.size() > 1) {
      text += StrFormat(" (%s to %s)", Round(all.front() * scale), Round(all.back() * scale));
    }
    if (samples.front().p99_us > 0) {
      text += StrFormat(", p99 %s, p99.9 %s", Round(Median(samples, &Sample::p99_us)),
                        Round(Median(samples, &Sample::p999_us)));
    }
    return text;
  }

  void Print(const std::string& name, const std::string& state) {
    const auto median = [&](Lane& lane) { return Median(lane.samples[state], figure()); };
    const auto describe = [&](Lane& lane) {
      return lane.contender.name + " " + (lane.failed ? "failed" : Describe(lane.samples[state]));
    };
    const auto best_of = [&](std::span<Lane> lanes) {
      Lane* best = nullptr;
      for (Lane& lane : lanes) {
        if (lane.failed) continue;
        if (best == nullptr || (median(lane) > median(*best)) == rate()) best = &lane;
      }
      return best;
    };
    Lane& ours = *best_of(neap());
    Lane* best = best_of(rivals());
    const bool fair = Runs(state) >= options_.runs && std::ranges::none_of(rivals(), &Lane::failed);
    std::string others;
    for (Lane& lane : lanes_) {
      if (&lane == &ours || &lane == best) continue;
      others += (others.empty() ? "" : "; ") + describe(lane);
    }
    const double ratio = best == nullptr ? 0 : median(ours) / median(*best);
    const double target = race_.target;
    const std::string verdict =
        fair ? Verdict(rate() ? ratio >= target : ratio <= target) : "not judged";
    PrintCells({name, StrFormat("%s, %d runs", state, Runs(state)),
                neap().size() > 1 ? describe(ours) : Describe(ours.samples[state]),
                best == nullptr ? "" : describe(*best),
                best == nullptr ? "" : StrFormat("%.2f", ratio),
                target == 0 ? "" : StrFormat("at %s %g", rate() ? "least" : "most", target),
                target == 0 ? "" : verdict, others});
  }

  void PrintPings(const std::string& name, const std::string& state) {
    const std::vector<Sample>& samples = lanes_.front().samples[state];
    const std::vector<double> all = Sorted(samples, &Sample::urgent_p99_us);
    const double p99 = Median(samples, &Sample::urgent_p99_us);
    PrintCells(
        {name, StrFormat("%s, %d runs", state, samples.size()),
         StrFormat("ping p99 %s us (%s to %s)", Round(p99), Round(all.front()), Round(all.back())),
         "", "", StrFormat("under %g us", race_.urgent_p99_target_us),
         samples.size() >= options_.runs ? Verdict(p99 < race_.urgent_p99_target_us) : "not judged",
         StrFormat("p50 %s us", Round(Median(samples, &Sample::urgent_p50_us)))});
  }

  Race race_;
  const SpeedOptions options_;
  const bool emulated_;
  std::vector<Lane> lanes_;  // Neap, its rivals, and the others.
};

void IdleServer(const std::string& transport, const std::string& name, Words& /*failures*/) {
  Process server(NeapCommand({"serve"}, Settings(transport)));
  const auto measure = [&](const std::string& state) {
    Sleep(1);
    const Clock::time_point start = Clock::now();
    const double before = server.CpuSeconds();
    Sleep(2);
    const double percent = (server.CpuSeconds() - before) / SecondsSince(start) * 100;
    PrintCells({name, state, StrFormat("%.3f%% of a core", percent), "", "", "under 0.5%",
                Verdict(percent < 0.5), ""});
  };
  const std::string address = AddressOf(server);
  {
    const Crowd crowd(NeapPeer(transport), address, 1000);
    measure("1,000 peers");
  }
  measure("clients killed");
  const Crowd proof_of_life(NeapPeer(transport), address, 1);
}

// `neap perf` has no metrics to read, so this is the client of the memory benchmark.
void VerbsWork(const std::string& name, Words& /*failures*/) {
  Process server(NeapPeer("verbs"));
  Crowd client(NeapPeer("verbs"), server.Ask("listen"), 1);
  const auto measure = [&](const std::string& state, const std::function<double()>& work) {
    const std::string posts = "metric neap_transport_writes_total";
    const std::string completions = "metric neap_transport_reads_total";
    const double posts_before = client.Ask(posts);
    const double completions_before = client.Ask(completions);
    const double messages = work();
    PrintCells({name, state,
                StrFormat("%.4f posts and %.4f completions a message, at the client",
                          (client.Ask(posts) - posts_before) / messages,
                          (client.Ask(completions) - completions_before) / messages),
                "", "", "", "", ""});
  };
  measure("ping-pong", [&] { return client.Ask("ping 1"); });
  measure("stream", [&] {
    client.Ask("send 200000 64 64");
    Await("the stream", [&] { return client.Ask("pending") == 0; });
    return 200'000;
  });
}

std::vector<Row> EncryptedRows(const SpeedOptions& options) {
  using enum Pattern;
  const auto race = [&](const Race& rules) {
    return [=](const std::string& name, Words& failures) {
      Referee(rules, options).Run(name, failures);
    };
  };
  const auto encrypted = [&](size_t size, unsigned depth, const std::vector<Contender>& rivals,
                             double target) {
    return race({.load = {.transport = "tcp", .pattern = kReplies, .size = size, .depth = depth},
                 .rivals = rivals,
                 .target = target,
                 .neap = {EncryptedReplies("copied"), EncryptedReplies("borrowed", {"--borrow"})}});
  };
  const std::vector clear = {NeapReplies("clear"), NeapReplies("clear, borrowed", {"--borrow"})};
  const std::vector grpc = {GrpcRepliesWithTls()};
  return {
      {"tcp-encrypted-64", encrypted(64, 1, clear, 0.8)},
      {"tcp-encrypted-4k", encrypted(4 * kKiB, 1, clear, 0.8)},
      {"tcp-encrypted-1m", race({.load = {"tcp", kStream, kMiB},
                                 .rivals = {SlowerOf(Neap(), CipherAlone())},
                                 .target = 0.8,
                                 .others = {Neap("clear"), CipherAlone()},
                                 .neap = {EncryptedNeap()}})},
      {"tcp-encrypted-grpc-64", encrypted(64, 1, grpc, 2)},
      {"tcp-encrypted-grpc-4k", encrypted(4 * kKiB, 1, grpc, 2)},
      {"tcp-encrypted-grpc-4k-x32", encrypted(4 * kKiB, 32, grpc, 2)},
      {"tcp-encrypted-grpc-128k-x8", encrypted(128 * kKiB, 8, grpc, 2)},
      {"tcp-encrypted-grpc-1m-x4", encrypted(kMiB, 4, grpc, 2)},
  };
}

}  // namespace

Words SpeedHeading() {
  return {"Row", "State", "Neap", "Against", "Ratio", "Target", "Result", "Also"};
}

std::vector<Row> SpeedRows(const SpeedOptions& options) {
  using enum Pattern;
  const auto race = [&](const Race& rules) {
    return [=](const std::string& name, Words& failures) {
      Referee(rules, options).Run(name, failures);
    };
  };
  const auto crowded = [&](const std::string& transport) {
    return race({.load = {transport, kStream, 64},
                 .rivals = {NeapBeside("alone", 0)},
                 .target = 0.9,
                 .neap = {NeapBeside("beside 10,000", 10'000)}});
  };
  const auto one_sided = [&](const std::string& transport, Pattern pattern) {
    return race({{transport, pattern, kMiB}, {StreamingNeap()}, 0.9});
  };
  const auto replies = [&](const std::string& transport, size_t size, unsigned depth,
                           double target) {
    std::vector rivals = {UcxReplies(), TunedUcxReplies()};
    if (transport == "shm" && size > 8 * kKiB) rivals.push_back(WideUcxReplies());
    return race(
        {.load = {.transport = transport, .pattern = kReplies, .size = size, .depth = depth},
         .rivals = rivals,
         .target = target,
         .others = {transport == "shm" ? IceoryxReplies() : GrpcReplies()},
         .neap = {NeapReplies("copied"), NeapReplies("borrowed", {"--borrow"})}});
  };
  const auto calls = [&](const std::string& transport, size_t size, unsigned depth) {
    return race(
        {.load = {.transport = transport, .pattern = kReplies, .size = size, .depth = depth},
         .rivals = {NeapReplies("datagrams")},
         .target = 0.9,
         .others = transport == "tcp" ? std::vector{GrpcReplies()} : std::vector<Contender>(),
         .neap = {NeapReplies("calls", {"--calls"})}});
  };
  const auto threaded = [&](const std::string& transport) {
    return race({.load = {transport, kAwaitedReplies, 64},
                 .rivals = {NeapReplies("sleeping owner", {"--wait=sleep", kSmallWorkingSet})},
                 .target = 0.7,
                 .neap = {NeapReplies("progress thread", {"--wait=thread", kSmallWorkingSet})}});
  };
  const auto spread = [&](const std::string& transport) {
    return race({.load = {transport, kStream, 64},
                 .rivals = {NeapOverPorts("one port", 1)},
                 .target = 1.5,
                 .neap = {NeapOverPorts("256 ports", 256)},
                 .cost = true});
  };
  const std::vector ucx = {Ucx(), TunedUcx()};
  const std::vector sockets = {BareSocket(), BlockingSocket()};
  std::vector<Row> rows = {
      {"shm-latency", race({{"shm", kLatency, 64}, {Ucx()}, 1.25, {CacheLine()}})},
      {"shm-instructions", CountInstructions},
      {"shm-sleeping", race({{"shm", kSleeping, 64}})},
      {"shm-64", race({{"shm", kStream, 64}, {Ucx()}, 4})},
      {"shm-4k", race({{"shm", kStream, 4 * kKiB, /*lend=*/true}, ucx, 1.1, {CopyingNeap()}})},
      {"shm-1m", race({{"shm", kStream, kMiB}, {Ucx(), TunedUcx(), TunedUcxTags()}, 1})},
      {"shm-handed-over", race({.load = {"shm", kStream, 4 * kKiB},
                                .rivals = {NeapHandingOver("4 KiB", 4 * kKiB)},
                                .target = 2,
                                .neap = {NeapHandingOver("1 MiB", kMiB)},
                                .cost = true})},
      {"shm-read", one_sided("shm", kRead)},
      {"shm-write", one_sided("shm", kWrite)},
      {"shm-reply-64", replies("shm", 64, 1, 0.85)},
      {"shm-reply-4k", replies("shm", 4 * kKiB, 1, 1)},
      {"shm-reply-4k-x32", replies("shm", 4 * kKiB, 32, 1.3)},
      {"shm-reply-128k-x8", replies("shm", 128 * kKiB, 8, 1.5)},
      {"shm-reply-1m-x4", replies("shm", kMiB, 4, 1.8)},
      {"shm-call-64", calls("shm", 64, 1)},
      {"shm-call-4k-x32", calls("shm", 4 * kKiB, 32)},
      {"shm-call-128k-x8", calls("shm", 128 * kKiB, 8)},
      {"shm-thread", threaded("shm")},
      {"shm-epoll", std::bind_front(CountSystemCalls, "shm", options.cores)},
      {"shm-ports", spread("shm")},
      {"shm-crowded", crowded("shm")},
      {"shm-idle-cpu", std::bind_front(IdleServer, "shm")},
      {"tcp-latency", race({{"tcp", kLatency, 64}, {Ucx()}, 0.95, {BareSocket(), ZeroMq()}})},
      {"tcp-sleeping", race({{"tcp", kSleeping, 64}, {Ucx()}, 0, {BlockingSocket()}})},
      {"tcp-64", race({{"tcp", kStream, 64}, {ZeroMq()}, 6, {Ucx()}})},
      {"tcp-4k", race({{"tcp", kStream, 4 * kKiB}, {ZeroMq()}, 4, {TunedUcx()}})},
      {"tcp-1m", race({{"tcp", kStream, kMiB}, sockets, 0.75, {TunedUcxTags(), ZeroMq()}})},
      {"tcp-1m-no-checksums",
       race({{"tcp", kStream, kMiB}, sockets, 0.9, {}, {Neap("Neap", {"checksums=false"})}})},
      {"tcp-read", one_sided("tcp", kRead)},
      {"tcp-write", one_sided("tcp", kWrite)},
      {"tcp-urgent", race({.load = {"tcp", kStream, 16 * kMiB},
                           .rivals = {Neap("without pings")},
                           .target = 0.9,
                           .neap = {PingingNeap()},
                           .urgent_p99_target_us = 2000})},
      {"tcp-reply-64", replies("tcp", 64, 1, 1.2)},
      {"tcp-reply-4k", replies("tcp", 4 * kKiB, 1, 1.3)},
      {"tcp-reply-4k-x32", replies("tcp", 4 * kKiB, 32, 5)},
      {"tcp-reply-128k-x8", replies("tcp", 128 * kKiB, 8, 1.5)},
      {"tcp-reply-1m-x4", replies("tcp", kMiB, 4, 2)},
      {"tcp-call-64", calls("tcp", 64, 1)},
      {"tcp-call-4k-x32", calls("tcp", 4 * kKiB, 32)},
      {"tcp-call-128k-x8", calls("tcp", 128 * kKiB, 8)},
      {"tcp-thread", threaded("tcp")},
      {"tcp-epoll", std::bind_front(CountSystemCalls, "tcp", options.cores)},
      {"tcp-ports", spread("tcp")},
      {"tcp-crowded", crowded("tcp")},
      {"tcp-idle-cpu", std::bind_front(IdleServer, "tcp")},
      {"verbs-latency", race({{"verbs", kLatency, 64}, {Perftest("ib_send_lat")}, 1.5})},
      {"verbs-64", race({{"verbs", kStream, 64}, {Perftest("ib_send_bw")}, 3})},
      {"verbs-read", one_sided("verbs", kRead)},
      {"verbs-write", one_sided("verbs", kWrite)},
      {"verbs-read-bare", race({{"verbs", kRead, kMiB}, {Perftest("ib_read_bw")}, 0.8})},
      {"verbs-write-bare", race({{"verbs", kWrite, kMiB}, {Perftest("ib_write_bw")}, 0.8})},
      {"verbs-work", VerbsWork},
  };
  for (Row& row : EncryptedRows(options)) rows.push_back(std::move(row));
  return rows;
}

}  // namespace neap::bench
