#include "tools/bench/rows.h"

#include <fnmatch.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "tools/neap/cli.h"

namespace neap::bench {
namespace {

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

}  // namespace

int RunRows(std::vector<Row> rows, const Words& heading, const Choice& choice,
            const Words& arguments) {
  rows = Choose(std::move(rows), choice.patterns);
  if (choice.list) {
    for (const Row& row : rows) std::puts(row.name.c_str());
    return cli::kExitSuccess;
  }
  cli::RaiseDescriptorLimit();
  const size_t elsewhere = std::erase_if(
      rows, [&](const Row& row) { return row.name.starts_with("verbs") != choice.in_guest; });
  if (!rows.empty()) {
    PrintMachine(choice.in_guest);
    PrintHeading(heading);
  }
  bool ok = true;
  for (const Row& row : rows) ok &= RunRow(row, heading.size());
  if (elsewhere > 0 && !choice.in_guest) ContinueInGuest(arguments, ok);
  return ok ? cli::kExitSuccess : cli::kExitFailure;
}

}  // namespace neap::bench
