// The subcommands of `neap`. Each returns its exit status, or throws.
#ifndef NEAP_TOOLS_NEAP_COMMANDS_H_
#define NEAP_TOOLS_NEAP_COMMANDS_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>

#include "neap.hpp"
#include "tools/neap/protocol.h"

namespace neap::cli {

using Clock = std::chrono::steady_clock;

// How long a command that is done waits for its last acks and goodbyes.
inline constexpr Duration kCloseTimeout = std::chrono::seconds(2);

inline Duration Seconds(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// A timeout for a poll, which would take a negative one for no limit.
inline Duration Until(Clock::time_point moment) {
  return std::max(moment - Clock::now(), Duration::zero());
}

// The error for a PEER_DOWN that came before the work was done.
inline Error PeerDownError(const std::string& address, const Event& down) {
  const std::string details(down.details());
  return {down.cause().code(),
          "giving up on " + (details.empty() ? address + ": " + down.cause().text() : details)};
}

struct ProfileOptions;

int Doctor(const Profile& profile);

// With an empty `address`, it brings its own server.
int SelfTest(const ProfileOptions& profile, const std::string& address);

struct InfoOptions {
  std::string address;
  double watch_seconds = 0;
  bool json = false;
};
int Info(const Profile& profile, const InfoOptions& options);

struct ServeOptions {
  bool spin = false;
  bool verbose = false;
};
int Serve(const ProfileOptions& profile, const ServeOptions& options);

struct PingOptions {
  std::string address;
  uint64_t count = 4;
  uint64_t size = 0;
  double interval_seconds = 0;
};
int Ping(const Profile& profile, const PingOptions& options);

struct PerfOptions {
  std::string address;
  perf::Mode mode = perf::Mode::kStream;
  uint64_t size = 64;
  uint64_t count = 100'000;
  uint64_t warmup = 0;
  uint64_t peers = 1;
  uint64_t depth = 1;
  double linger_seconds = 0;
  bool verify = false;
  bool borrow = false;
  bool urgent_pings = false;
  bool spin = false;
  bool json = false;
};
int Perf(const Profile& profile, const PerfOptions& options);

}  // namespace neap::cli

#endif  // NEAP_TOOLS_NEAP_COMMANDS_H_
