#include "tools/bench/system_calls.h"

#include <cmath>
#include <map>
#include <sstream>

#include "absl/strings/str_format.h"
#include "tools/bench/reply_contenders.h"

namespace neap::bench {
namespace {

constexpr double kMostCalls = 4;
// The difference between two runs leaves out the start and the end.
constexpr int kShortRun = 100;
constexpr int kLongRun = 2100;

// A server's calls in all its life, by name, and their sum as "total".
std::map<std::string, double> TraceServer(const std::string& transport, Cores cores, int requests,
                                          int pause_us) {
  const Words program = Words{"neap_replies", kSmallWorkingSet} + SetOptions(Settings(transport));
  // With --daemonize the server is the child, and the tracer ends when that does.
  Process server(Words{"strace", "--daemonize", "--follow-forks", "--summary-only",
                       "--summary-columns=calls,name", "--output=|cat"} +
                     program + Words{"serve", "--wait=epoll"},
                 cores.server);
  Process client(
      program + Words{"ask", AddressOf(server), "--warmup=0", "--count=" + std::to_string(requests),
                      "--pause=" + std::to_string(pause_us)},
      cores.client);
  client.Read("replies a second");
  client.AwaitEnd();
  server.Terminate();

  std::map<std::string, double> calls;
  while (!calls.contains("total")) {
    std::istringstream line(server.Read());
    double count = 0;
    if (std::string name; line >> count >> name) calls[name] = count;
  }
  return calls;
}

void PrintCalls(const std::string& transport, Cores cores, const std::string& row,
                const std::string& state, int pause_us) {
  std::map<std::string, double> before = TraceServer(transport, cores, kShortRun, pause_us);
  double total = 0;
  std::string parts;
  for (const auto& [name, count] : TraceServer(transport, cores, kLongRun, pause_us)) {
    // Timers add a few calls to a whole run, which are no request's cost.
    const double each = std::round((count - before[name]) / (kLongRun - kShortRun) * 100) / 100;
    if (name == "total") {
      total = each;
    } else if (each > 0) {
      absl::StrAppendFormat(&parts, "%s%s %.2f", parts.empty() ? "" : "; ", name, each);
    }
  }
  PrintCells({row, state, absl::StrFormat("%.2f system calls", total), "", "",
              absl::StrFormat("at most %g", kMostCalls), Verdict(total <= kMostCalls), parts});
}

}  // namespace

void CountSystemCalls(const std::string& transport, Cores cores, const std::string& row,
                      Words& /*failures*/) {
  PrintCalls(transport, cores, row, "back to back", 0);
  // The tracer slows the server, which may then find the next request without going to sleep.
  PrintCalls(transport, cores, row, "1 ms apart", 1000);
}

}  // namespace neap::bench
