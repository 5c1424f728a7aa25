// What the rows of the memory benchmark share: the server that is measured, and lines about it.
#ifndef NEAP_TOOLS_BENCH_SERVER_H_
#define NEAP_TOOLS_BENCH_SERVER_H_

#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>

#include "absl/strings/str_format.h"
#include "tools/bench/harness.h"

namespace neap::bench {

inline constexpr double kSettleSeconds = 3;
inline constexpr const char* kRoomyBudget = "memory.budget=1GiB";

inline std::string Size(double bytes) {
  if (std::abs(bytes) >= kMiB) return absl::StrFormat("%.1f MiB", bytes / kMiB);
  return absl::StrFormat("%.*f KiB",
                         std::abs(bytes) < 10 * kKiB    ? 2
                         : std::abs(bytes) < 100 * kKiB ? 1
                                                        : 0,
                         bytes / kKiB);
}

// A line of the table. Without a target it only reports.
struct Line {
  std::string what;
  std::string figure;
  std::string target;
  bool met = false;
};

inline void Print(const std::string& row, const Line& line, const std::string& ucx = "",
                  const std::string& zeromq = "") {
  PrintCells({row, line.what, line.figure, ucx, zeromq, line.target,
              line.target.empty() ? "" : Verdict(line.met)});
}

// A server that has had one peer, so that what it sets up on first use is not counted as growth.
class Server : public Process {
 public:
  explicit Server(const Words& program)
      : Process(program), program_(program), address_(Ask("listen")) {
    first_.emplace(Join(1));
    if (neap()) Metric("neap_peers");
    Sleep(2);
  }

  bool neap() const { return program_.front() == "neap_peer"; }
  const std::string& address() const { return address_; }
  double Metric(const std::string& prefix) { return Number("metric " + prefix); }

  // A memfd counts in full, also the pages that only its other process has touched.
  double Resident() {
    const double shared = neap() ? Number("shared") : Bytes("RssShmem");
    return Bytes("VmRSS") - Bytes("RssShmem") + shared;
  }

  // The clients run the server's program, unless given another.
  Crowd Join(int peers, const Words& program = {}, const std::string& via = "") {
    const double goal = Number("received") + peers;
    Crowd crowd(program.empty() ? program_ : program, via.empty() ? address_ : via, peers);
    AwaitReceived(goal);
    return crowd;
  }
  void AwaitReceived(double count) {
    Await(absl::StrFormat("%.0f messages", count), [&] { return Number("received") >= count; });
    if (Number("received") != count) throw std::runtime_error("more messages came than were sent");
  }

 private:
  const Words program_;
  const std::string address_;
  std::optional<Crowd> first_;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_SERVER_H_
