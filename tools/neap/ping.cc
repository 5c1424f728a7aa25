// `neap ping`: round trips to port 0, which every node answers.
#include <cinttypes>
#include <cstdio>
#include <vector>

#include "tools/neap/cli.h"
#include "tools/neap/commands.h"
#include "tools/neap/port_zero.h"

namespace neap::cli {
namespace {

double Microseconds(Duration time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

}  // namespace

int Ping(const Profile& profile, const PingOptions& options) {
  PortZero pinger(profile, options.address, NEAP_MAX_PING);
  const std::vector<std::byte> payload(options.size);
  uint64_t replies = 0;
  Duration fastest = Duration::max();
  Duration slowest{};
  Duration total{};
  for (bool going = pinger.Connect(); going;
       going = replies < options.count && pinger.Sleep(Seconds(options.interval_seconds))) {
    const Clock::time_point start = Clock::now();
    if (!pinger.Ask(perf::BytesOf(replies), payload)) break;
    const Duration time = Clock::now() - start;
    fastest = std::min(fastest, time);
    slowest = std::max(slowest, time);
    total += time;
    std::printf("reply %" PRIu64 " from %s: %.1f us\n", ++replies, pinger.Describe().c_str(),
                Microseconds(time));
    std::fflush(stdout);
  }
  if (replies > 0) {
    std::printf("%" PRIu64 " of %" PRIu64
                " answered; round trip min %.1f, mean %.1f, max %.1f us\n",
                replies, options.count, Microseconds(fastest), Microseconds(total / replies),
                Microseconds(slowest));
  }
  pinger.Close();
  return replies == options.count ? kExitSuccess : kExitFailure;
}

}  // namespace neap::cli
