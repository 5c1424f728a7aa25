// The `neap` command.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "tools/neap/command_line.h"
#include "tools/neap/commands.h"

namespace neap::cli {
namespace {

// Small enough that peers times messages cannot overflow.
constexpr uint64_t kMaxCount = 1'000'000'000'000;
constexpr uint64_t kMaxPeers = 65536;
constexpr uint64_t kMaxDepth = 1'000'000;
constexpr double kMaxSeconds = 7 * 24 * 3600;

void AddAddress(CLI::App& command, std::string& address) {
  command.add_option("ADDR", address, "The server, as HOST:PORT, or several with commas")
      ->required()
      ->type_name("");
}

CLI::Option* AddSeconds(CLI::App& command, const std::string& name, double& seconds,
                        const std::string& help) {
  const std::map<std::string, double> units = {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3},
                                               {"s", 1},     {"m", 60},    {"h", 3600}};
  return command.add_option(name, seconds, help)
      ->type_name("SECONDS")
      ->transform(CLI::AsNumberWithUnit(units).description(""))
      ->check([](const std::string& text) {
        const double value = std::strtod(text.c_str(), nullptr);
        return value >= 0 && value <= kMaxSeconds ? "" : "give 0 seconds to a week";
      });
}

// A command about a profile, which it also takes as FILE.
void AddProfileCommand(CommandLine& line, const std::string& name, const std::string& description,
                       std::string& file, int (*run)(const Profile&)) {
  line.Add(name, description,
           [&file, run](ProfileOptions profile) {
             if (!file.empty()) profile.path = file;
             return run(profile.Load());
           })
      .add_option("FILE", file, "The profile; without one, the default")
      ->type_name("")
      ->check(CommandLine::NotEmpty())
      ->excludes("--profile");
}

int Check(const Profile& profile) {
  std::cout << profile.yaml();
  return kExitSuccess;
}

void AddInfo(CommandLine& line, InfoOptions& options) {
  CLI::App& info =
      line.Add("info", "Show a running node's peers, ports, queues and pools",
               [&options](const ProfileOptions& profile) { return Info(profile.Load(), options); });
  AddAddress(info, options.address);
  AddSeconds(info, "--watch", options.watch_seconds, "Ask again at this interval, or each second")
      ->expected(0, 1)
      ->default_str("1");
  info.add_flag("--json", options.json, "Print one line of JSON");
}

void AddSelfTest(CommandLine& line, std::string& address) {
  line.Add("selftest", "Try each transport of this machine, and print a report",
           [&address](const ProfileOptions& profile) { return SelfTest(profile, address); })
      .add_option("ADDR", address, "A `neap serve`, as HOST:PORT; without one, it tests alone")
      ->type_name("")
      ->check(CommandLine::NotEmpty());
}

void AddServe(CommandLine& line, ServeOptions& options) {
  CLI::App& serve =
      line.Add("serve", "Answer ping and perf, until SIGTERM or SIGINT; SIGHUP reloads",
               [&options](const ProfileOptions& profile) { return Serve(profile, options); });
  serve.add_flag("--spin", options.spin, "Poll without sleeping");
  serve.add_flag("--verbose", options.verbose, "Log more than warnings");
}

void AddPing(CommandLine& line, PingOptions& options) {
  CLI::App& ping =
      line.Add("ping", "Time round trips to any Neap node",
               [&options](const ProfileOptions& profile) { return Ping(profile.Load(), options); });
  AddAddress(ping, options.address);
  AddNumber(ping, "--count", options.count, 1, kMaxCount, "Round trips");
  AddSize(ping, "--size", options.size, NEAP_MAX_PING, "The size of each payload, up to 1KiB");
  AddSeconds(ping, "--interval", options.interval_seconds, "The pause between round trips");
}

void AddPerf(CommandLine& line, PerfOptions& options) {
  CLI::App& perf =
      line.Add("perf", "Measure latency or throughput against `neap serve`",
               [&options](const ProfileOptions& profile) { return Perf(profile.Load(), options); });
  AddAddress(perf, options.address);
  const std::vector<std::string> modes(perf::kModeNames.begin(), perf::kModeNames.end());
  perf.add_option_function<std::string>(
          "--mode",
          [&options, modes](const std::string& name) {
            const auto index = std::find(modes.begin(), modes.end(), name) - modes.begin();
            options.mode = static_cast<perf::Mode>(index);
          },
          "The default is stream; in a burst the server keeps the messages; read and write are "
          "one-sided; in call the server echoes requests")
      ->type_name("MODE")
      ->check(CLI::IsMember(modes));
  AddSize(perf, "--size", options.size, kMaxSize, "The size of each payload, such as 64 or 4KiB");
  AddNumber(perf, "--count", options.count, 1, kMaxCount, "Messages or transfers from each peer");
  AddNumber(perf, "--warmup", options.warmup, 0, kMaxCount, "Unmeasured messages before those");
  AddNumber(perf, "--peers", options.peers, 1, kMaxPeers, "Client nodes, all on one thread");
  AddNumber(perf, "--depth", options.depth, 1, kMaxDepth, "Calls that each peer has under way");
  AddSeconds(perf, "--linger", options.linger_seconds, "Stay connected after printing the result");
  perf.add_flag("--verify", options.verify, "Check every byte and every message's number");
  perf.add_flag("--borrow", options.borrow, "Lend the payloads instead of having them copied");
  perf.add_flag("--urgent-pings", options.urgent_pings,
                "Meanwhile, time urgent round trips on the same connections");
  perf.add_flag("--spin", options.spin, "Poll without sleeping");
  perf.add_flag("--json", options.json, "Print one line of JSON");
}

int Main(int argc, char** argv) {
  std::string file;
  std::string address;
  ServeOptions serve;
  InfoOptions info;
  PingOptions ping;
  PerfOptions perf;
  CommandLine line("neap", "Reliable datagrams over RDMA, shared memory and TCP");
  AddProfileCommand(line, "check", "Print the effective profile, or what is wrong with it", file,
                    Check);
  AddProfileCommand(line, "doctor", "Check a profile against this machine", file, Doctor);
  AddSelfTest(line, address);
  AddServe(line, serve);
  AddInfo(line, info);
  AddPing(line, ping);
  AddPerf(line, perf);
  return line.Main(argc, argv);
}

}  // namespace
}  // namespace neap::cli

int main(int argc, char** argv) { return neap::cli::Main(argc, argv); }
