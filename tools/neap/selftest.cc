// `neap selftest`: a report on this machine, and on how each of its transports has fared.
#include <gnu/libc-version.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "tools/neap/cli.h"
#include "tools/neap/commands.h"
#include "tools/neap/port_zero.h"
#include "tools/neap/selftest_route.h"
#include "tools/neap/selftest_steps.h"
#include "yaml-cpp/yaml.h"

namespace neap::cli {
namespace {

// A step that hangs must leave time for the others, and the whole must end within a minute.
constexpr Duration kStepTime = std::chrono::seconds(20);
constexpr Duration kTotalTime = std::chrono::seconds(55);

void DescribeMachine(const Profile& profile) {
  utsname system{};
  uname(&system);
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  const std::string limit = locked.rlim_cur == RLIM_INFINITY
                                ? "unlimited"
                                : std::to_string(locked.rlim_cur / 1024) + " KiB";
  std::printf("neap %s on %s %s, %s, glibc %s\n", neap_version(), system.sysname, system.release,
              system.machine, gnu_get_libc_version());
  std::printf("%ld processors, pages of %ld KiB, locked memory %s\n\n",
              sysconf(_SC_NPROCESSORS_ONLN), sysconf(_SC_PAGESIZE) / 1024, limit.c_str());
  Doctor(profile);  // What it finds about the profile's addresses does not stop a test.
  std::puts("");
}

class Scoreboard {
 public:
  void Try(const ProfileOptions& profile, const std::string& transport, const std::string& server) {
    selftest::Routes routes;
    try {
      routes = selftest::FindRoutes(profile, transport, server);
    } catch (const std::exception& error) {
      return Print(false, transport, selftest::Steps().front(), error.what(), {});
    }
    if (routes.found.empty()) {
      std::printf("%-8s %s: %s\n", "skipped", transport.c_str(), routes.why_none.c_str());
    }
    for (const selftest::Route& route : routes.found) TrySteps(transport, route);
  }

  void TrySteps(const std::string& transport, const selftest::Route& route) {
    for (const selftest::Step& step : selftest::Steps()) {
      if (Clock::now() >= end_) return Print(false, transport, step, "no time was left for it", {});
      const Clock::time_point start = Clock::now();
      try {
        const std::string result = step.run(route, std::min(start + kStepTime, end_));
        Print(true, transport, step, result, Clock::now() - start);
      } catch (const std::exception& error) {
        Print(false, transport, step, error.what(), Clock::now() - start);
        if (&step == selftest::Steps().data()) return;
      }
    }
  }

  int Conclude() const {
    if (passed_ + failed_ == 0) {
      std::puts("\nFAILED: no transport of the profile works here");
    } else {
      std::printf("\n%s: %d steps passed, and %d failed\n", failed_ == 0 ? "PASSED" : "FAILED",
                  passed_, failed_);
    }
    return failed_ == 0 && passed_ != 0 ? kExitSuccess : kExitFailure;
  }

 private:
  void Print(bool passed, const std::string& transport, const selftest::Step& step,
             const std::string& text, std::chrono::duration<double> time) {
    ++(passed ? passed_ : failed_);
    std::printf("%-8s %s, %s: %s (%.1f s)\n", passed ? "ok" : "FAILED", transport.c_str(),
                step.name, text.c_str(), time.count());
    std::fflush(stdout);
  }

  const Clock::time_point end_ = Clock::now() + kTotalTime;
  int passed_ = 0;
  int failed_ = 0;
};

// Each transport is tried on its own, and all must meet the same server.
std::string Locate(const Profile& profile, const std::string& names) {
  if (const Result<std::string> same = Resolve(names); same.ok() && same.value() == names)
    return names;
  PortZero scout(profile, names, NEAP_MAX_PING);
  if (!scout.Connect()) throw std::runtime_error("interrupted");
  std::string address = scout.info().address;
  scout.Close();
  return address;
}

}  // namespace

int SelfTest(const ProfileOptions& profile, const std::string& address) {
  Scoreboard scoreboard;
  const Profile loaded = profile.Load();
  const std::string server = address.empty() ? "" : Locate(loaded, address);
  DescribeMachine(loaded);
  const YAML::Node settings = YAML::Load(std::string(loaded.yaml()));
  for (const YAML::Node& item : settings["transports"]) {
    scoreboard.Try(profile, item.as<std::string>(), server);
  }
  return scoreboard.Conclude();
}

}  // namespace neap::cli
