// Runs the rows that a command line chooses, those for verbs in the guest.
#ifndef NEAP_TOOLS_BENCH_ROWS_H_
#define NEAP_TOOLS_BENCH_ROWS_H_

#include <vector>

#include "CLI/CLI.hpp"
#include "tools/bench/harness.h"

namespace neap::bench {

struct Choice {
  Words patterns = {"*"};
  bool list = false;
  bool in_guest = false;

  void AddTo(CLI::App& app) {
    app.add_option("ROW", patterns, "Names of rows, or patterns such as 'tcp-*'");
    app.add_flag("--list", list, "Only name the rows");
    app.add_flag("--in-guest", in_guest)->group("");
  }
};

// Prints the table, and returns the exit status. If rows for verbs are chosen, this process is
// replaced instead by a guest that runs `arguments` again.
int RunRows(std::vector<Row> rows, const Words& heading, const Choice& choice,
            const Words& arguments);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_ROWS_H_
