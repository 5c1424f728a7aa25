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
  kLatency,  // Ping-pong, spinning.
  kSleeping  // Ping-pong, with both ends asleep in between.
};

// The work, which is the same for all contenders.
struct Load {
  std::string transport;
  Pattern pattern = Pattern::kStream;
  size_t size = 0;
  bool lend = false;  // Small payloads too, where the rival never copies them.
  bool urgent_pings = false;
  Cores cores;

  bool stream() const { return pattern < Pattern::kLatency; }
  bool spin() const { return pattern != Pattern::kSleeping; }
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
};

struct Contender {
  std::string name;
  // Times `count` messages, after a quarter as many to warm up.
  std::function<Sample(const Load& load, uint64_t count)> run;
};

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

// `neap serve` or `neap perf`, with these settings.
Words NeapCommand(Words command, const Words& settings);
// The address that `neap serve` announces.
std::string AddressOf(Process& server);

// How long a cache line takes from one core to the other just now, in microseconds.
double CacheLineMicros(Cores cores, uint64_t trips = 10'000);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_CONTENDERS_H_
