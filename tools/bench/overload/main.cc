// The rows of `make bench-overload`, with their sizes, and its command line.
#include <functional>
#include <optional>

#include "CLI/CLI.hpp"
#include "tools/bench/overload/cases.h"
#include "tools/bench/overload/table.h"
#include "tools/bench/overload/tally.h"
#include "tools/bench/rows.h"
#include "tools/neap/cli.h"

namespace neap::bench {
namespace {

struct Scale {
  size_t peers = 1;
  double seconds = 0;
  size_t runs = 1;
};

struct Case {
  std::string name;
  std::function<void(const Trial&)> run;
  Scale native;
  std::optional<Scale> emulated;  // A case without it runs on TCP alone.
};

std::vector<Case> Cases() {
  using std::bind_front;
  return {
      {"flood", Flood, {1000, 60}, Scale{20, 10}},
      {"shares", SenderShares, {1000, 10}, Scale{20, 15}},
      {"stalled-peers",
       bind_front(Beside, Neighbour::kStalledPeers),
       {1000, 0.25, 11},
       Scale{50, 1, 3}},
      {"stalled-port", bind_front(Beside, Neighbour::kStalledPort), {1, 0.25, 11}, Scale{1, 1, 3}},
      {"frozen-senders",
       bind_front(Beside, Neighbour::kFrozenSenders),
       {8, 0.25, 11},
       Scale{4, 1, 3}},
      {"poll-peers", PollsWithBlockedPeers, {10000, 3}, Scale{50, 3}},
      {"poll-huge", PollsWithHugeMessage, {}, Scale{}},
      {"many-calls", ManyCalls, {1, 0, 7}},
      {"slow-path-1m", bind_front(SlowPath, kMiB), {100, 30}},
      {"slow-path-4k", bind_front(SlowPath, 4 * kKiB), {100, 15}},
      {"long-path-urgent", UrgentOnLongPath, {1, 3, 3}},
  };
}

struct Overrides {
  std::optional<size_t> peers;
  std::optional<double> seconds;
  std::optional<size_t> runs;
};

std::vector<Row> OverloadRows(const Overrides& overrides) {
  std::vector<Row> rows;
  for (const std::string& transport : Words{"shm", "tcp", "verbs"}) {
    for (const Case& one : Cases()) {
      if (!one.emulated && transport != "tcp") continue;
      const Scale scale = transport == "verbs" ? *one.emulated : one.native;
      const Trial trial = {.name = transport + "-" + one.name,
                           .transport = transport,
                           .peers = overrides.peers.value_or(scale.peers),
                           .seconds = overrides.seconds.value_or(scale.seconds),
                           .runs = overrides.runs.value_or(scale.runs)};
      rows.push_back(
          {trial.name, [trial, run = one.run](const std::string&, Words&) { run(trial); }});
    }
  }
  return rows;
}

int Main(int argc, char** argv) {
  Choice choice;
  Overrides overrides;
  CLI::App app("Measures Neap under overload, and prints a Markdown table", "overload");
  choice.AddTo(app);
  app.add_option("--peers", overrides.peers,
                 "Clients, stuck peers or senders, instead of each row's own number")
      ->check(CLI::Range(size_t{1}, kMaxPeers));
  app.add_option("--seconds", overrides.seconds, "The length of a run, instead of each row's own")
      ->check(CLI::Range(0.01, 600.0));
  app.add_option("--runs", overrides.runs, "Runs of each side, in the rows that take medians")
      ->check(CLI::Range(1, 100));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? cli::kExitSuccess : cli::kExitUsage;
  }
  return cli::Run([&] {
    return RunRows(OverloadRows(overrides), OverloadHeading(), choice, Words(argv, argv + argc));
  });
}

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) { return neap::bench::Main(argc, argv); }
