// The benchmarks' command. `run` builds it, and puts the programs that it starts on PATH.
#include <sched.h>

#include "CLI/CLI.hpp"
#include "tools/bench/harness.h"
#include "tools/bench/memory.h"
#include "tools/bench/rows.h"
#include "tools/bench/speed.h"
#include "tools/neap/cli.h"

namespace neap::bench {
namespace {

struct Options {
  std::string benchmark;
  Choice choice;
  std::string plot_path;
  SpeedOptions speed;
};

// Spinning on one core, a ping-pong would all but stand still.
void CheckCores(Cores cores) {
  cpu_set_t allowed{};
  Check(sched_getaffinity(0, sizeof allowed, &allowed), "read the allowed cores");
  if (cores.server == cores.client || !CPU_ISSET(cores.server, &allowed) ||
      !CPU_ISSET(cores.client, &allowed)) {
    throw cli::UsageError("--server-core and --client-core must be two that this process may use");
  }
}

int Run(const Options& options, const Words& arguments) {
  if (options.benchmark == "memory") {
    return RunRows(MemoryRows(options.plot_path), MemoryHeading(), options.choice, arguments);
  }
  if (!options.choice.list) CheckCores(options.speed.cores);
  return RunRows(SpeedRows(options.speed), SpeedHeading(), options.choice, arguments);
}

int Main(int argc, char** argv) {
  Options options;
  SpeedOptions& speed = options.speed;
  CLI::App app("Measures Neap beside its peers, and prints a Markdown table", "tools/bench/run");
  app.option_defaults()->always_capture_default();
  app.add_option("BENCHMARK", options.benchmark)
      ->required()
      ->check(CLI::IsMember({"memory", "speed"}));
  options.choice.AddTo(app);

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
  // The guest has two cores of its own, whichever the host's were.
  if (options.choice.in_guest) speed.cores = {};
  return cli::Run([&] { return Run(options, Words(argv, argv + argc)); });
}

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) { return neap::bench::Main(argc, argv); }
