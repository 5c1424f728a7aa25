// The benchmarks' command. `run` builds it, and puts the programs that it starts on PATH.
#include <fnmatch.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "CLI/CLI.hpp"
#include "tools/bench/harness.h"
#include "tools/bench/memory.h"
#include "tools/bench/speed.h"
#include "tools/neap/cli.h"

namespace neap::bench {
namespace {

struct Options {
  std::string benchmark;
  Words rows = {"*"};
  bool list = false;
  bool in_guest = false;
  std::string plot_path;
  SpeedOptions speed;
};

bool Matches(const std::string& pattern, const Row& row) {
  return fnmatch(pattern.c_str(), row.name.c_str(), 0) == 0;
}

std::vector<Row> Choose(std::vector<Row> rows, const Words& patterns) {
  for (const std::string& pattern : patterns) {
    if (std::none_of(rows.begin(), rows.end(), std::bind_front(Matches, pattern))) {
      throw cli::UsageError("no row matches " + pattern + "; --list names them");
    }
  }
  std::erase_if(rows, [&](const Row& row) {
    return std::none_of(patterns.begin(), patterns.end(),
                        [&](const std::string& pattern) { return Matches(pattern, row); });
  });
  return rows;
}

// Spinning on one core, a ping-pong would all but stand still.
void CheckCores(Cores cores) {
  cpu_set_t allowed{};
  Check(sched_getaffinity(0, sizeof allowed, &allowed), "read the allowed cores");
  if (cores.server == cores.client || !CPU_ISSET(cores.server, &allowed) ||
      !CPU_ISSET(cores.client, &allowed)) {
    throw cli::UsageError("--server-core and --client-core must be two that this process may use");
  }
}

std::string ReadLine(const std::string& path, const std::string& label = "") {
  const std::string text = ReadFile(path);
  const size_t at = text.find(label);
  if (at == std::string::npos) return "unknown";
  return text.substr(at + label.size(), text.find('\n', at) - at - label.size());
}

void PrintMachine(bool in_guest) {
  utsname system{};
  uname(&system);
  if (in_guest) {
    std::printf("\nEmulated: soft-RoCE in a QEMU guest, Linux %s.\n\n", system.release);
    return;
  }
  std::printf("\n%s, %ld cores, Linux %s, TCP congestion control %s.\n\n",
              ReadLine("/proc/cpuinfo", "model name\t: ").c_str(), sysconf(_SC_NPROCESSORS_ONLN),
              system.release, ReadLine("/proc/sys/net/ipv4/tcp_congestion_control").c_str());
}

// Returns false if a row could not be measured in full.
bool RunRow(const Row& row, size_t columns) {
  Words failures;
  try {
    row.run(row.name, failures);
  } catch (const std::exception& error) {
    failures.emplace_back(error.what());
    Words cells = {row.name, "**failed to run**"};
    cells.resize(columns);
    PrintCells(cells);
  }
  for (const std::string& failure : failures) cli::Log(row.name + ": " + failure);
  return failures.empty();
}

// Replaces this process with a guest that runs the same command.
void ContinueInGuest(const Words& arguments, bool ok) {
  std::string command;
  for (const std::string& argument : arguments) {
    command += '\'' + CLI::detail::find_and_replace(argument, "'", "'\\''") + "' ";
  }
  command += ok ? "--in-guest" : "--in-guest; false";
  std::fflush(stdout);
  Check(execl("tools/guest/run", "run", command.c_str(), nullptr), "run tools/guest/run");
}

int Run(const Options& options, const Words& arguments) {
  const bool speed = options.benchmark == "speed";
  std::vector<Row> rows =
      Choose(speed ? SpeedRows(options.speed) : MemoryRows(options.plot_path), options.rows);
  if (options.list) {
    for (const Row& row : rows) std::puts(row.name.c_str());
    return cli::kExitSuccess;
  }
  if (speed) CheckCores(options.speed.cores);
  cli::RaiseDescriptorLimit();
  const size_t elsewhere = std::erase_if(
      rows, [&](const Row& row) { return row.name.starts_with("verbs") != options.in_guest; });
  const Words heading = speed ? SpeedHeading() : MemoryHeading();
  if (!rows.empty()) {
    PrintMachine(options.in_guest);
    PrintHeading(heading);
  }
  bool ok = true;
  for (const Row& row : rows) ok &= RunRow(row, heading.size());
  if (elsewhere > 0 && !options.in_guest) ContinueInGuest(arguments, ok);
  return ok ? cli::kExitSuccess : cli::kExitFailure;
}

int Main(int argc, char** argv) {
  Options options;
  SpeedOptions& speed = options.speed;
  CLI::App app("Measures Neap beside its peers, and prints a Markdown table", "tools/bench/run");
  app.option_defaults()->always_capture_default();
  app.add_option("BENCHMARK", options.benchmark)
      ->required()
      ->check(CLI::IsMember({"memory", "speed"}));
  app.add_option("ROW", options.rows, "Names of rows, or patterns such as 'tcp-*'");
  app.add_flag("--list", options.list, "Only name the rows");
  app.add_flag("--in-guest", options.in_guest)->group("");

  app.add_option("--plot", options.plot_path, "Where the row tcp-burst draws its SVG plot")
      ->group("Memory");
  app.option_defaults()->group("Speed");
  app.add_option("--runs", speed.runs, "Runs of each contender in one state")
      ->check(CLI::Range(1, 100));
  app.add_option("--seconds", speed.seconds, "The length of a run")->check(CLI::Range(0.001, 10.0));
  app.add_option("--server-core", speed.cores.server);
  app.add_option("--client-core", speed.cores.client);
  app.add_option("--discard-below", speed.discard_below_us,
                 "Discard a run if a cache line crosses in fewer microseconds");
  app.add_option("--far-above", speed.far_above_us, "Call the state far if it takes more");
  app.add_flag("--verbose", speed.verbose, "Log each run");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? cli::kExitSuccess : cli::kExitUsage;
  }
  if (options.in_guest) speed.cores = {};  // It has two of its own, whichever the host's were.
  return cli::Run([&] { return Run(options, Words(argv, argv + argc)); });
}

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) { return neap::bench::Main(argc, argv); }
