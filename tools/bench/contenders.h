// One timed run of each library and floor that the speed benchmark compares.
#ifndef NEAP_TOOLS_BENCH_CONTENDERS_H_
#define NEAP_TOOLS_BENCH_CONTENDERS_H_

#include <cstdint>
#include <functional>
#include <string>

#include "tools/bench/harness.h"

namespace neap::bench {

struct Cores {
  int server = 0;
  int client = 1;
};

enum class Pattern {
  kStream,  // One way.
  kRead,    // One-sided, as is the next.
  kWrite,
  kLatency,        // Ping-pong, spinning.
  kSleeping,       // Ping-pong, with both ends asleep in between.
  kReplies,        // Small requests, and replies of the load's size.
  kAwaitedReplies  // The same, with ends that do not spin.
};

// The work, which is the same for all contenders.
struct Load {
  std::string transport;
  Pattern pattern = Pattern::kStream;
  size_t size = 0;
  bool lend = false;  // Small payloads too, where the rival never copies them.
  bool urgent_pings = false;
  Cores cores;
  unsigned depth = 1;  // Requests under way.

  bool stream() const { return pattern < Pattern::kLatency; }
  bool ping_pong() const { return pattern == Pattern::kLatency || pattern == Pattern::kSleeping; }
  bool spin() const { return pattern != Pattern::kSleeping && pattern != Pattern::kAwaitedReplies; }
  bool large() const { return size >= 64 * kKiB; }
  bool borrow() const { return large() || lend; }
};

// A latency is half a round trip. What a contender does not measure is 0.
struct Sample {
  double per_second = 0;  // Messages or round trips.
  double p50_us = 0;
  double p99_us = 0;
  double p999_us = 0;
  // Whole round trips of urgent pings, beside a stream.
  double urgent_p50_us = 0;
  double urgent_p99_us = 0;
  double each_ns = 0;  // The inverse of the rate, which the referee fills in.
};

struct Contender {
  std::string name;
  // Times `count` messages, after a quarter as many to warm up.
  std::function<Sample(const Load& load, uint64_t count)> run;
};

inline uint64_t WarmUp(uint64_t count) { return count / 4 + 1; }

// `neap perf` against `neap serve`.
Contender Neap(const std::string& name = "Neap", const Words& settings = {});
Contender CopyingNeap();
Contender PingingNeap();    // With urgent pings on the same connection.
Contender StreamingNeap();  // Datagrams, whatever the load's pattern.
// The same, against a server that sleeps when it can, and lasts with its idle peers across runs.
Contender NeapBeside(const std::string& name, int idle_peers);
// ucx_perftest, with active messages or with tags. Tuning turns rendezvous off, and enlarges TCP's
// segments.
Contender Ucx();
Contender TunedUcx();
Contender TunedUcxTags();
Contender ZeroMq();
Contender BareSocket();
Contender BlockingSocket();
Contender CacheLine();
// ib_send_lat, ib_send_bw, ib_read_bw or ib_write_bw.
Contender Perftest(const std::string& program);

Words operator+(Words words, const Words& more);
// The start of a command that runs UCX on the load's transport.
Words UcxEnvironment(const Load& load, bool tuned);
// A --set option for each setting.
Words SetOptions(Words settings);
// `neap serve` or `neap perf`, with these settings.
Words NeapCommand(const Words& command, const Words& settings);
// The address that a server announces.
std::string AddressOf(Process& server);

// How long a cache line takes from one core to the other just now, in microseconds.
double CacheLineMicros(Cores cores, uint64_t trips = 10'000);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_CONTENDERS_H_
