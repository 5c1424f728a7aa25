#include "tools/bench/instructions.h"

#include "absl/strings/str_format.h"

namespace neap::bench {
namespace {

constexpr int kCountedRounds = 10'000;

// Only what runs inside Neap's two calls counts, with the fake clock.
void PrintInstructions(const std::string& row, const std::string& mode, const std::string& state,
                       double most) {
  Process run({"valgrind", "--tool=callgrind", "--log-fd=1", "--callgrind-out-file=/dev/null",
               "--zero-before=Measured", "--toggle-collect=neap_send", "--toggle-collect=neap_poll",
               "hops", "shm", mode, std::to_string(kCountedRounds)});
  run.Read("measured");
  const double each = NumberAfter(run.Read("Collected"), ":") / kCountedRounds;
  PrintCells({row, state, absl::StrFormat("%.0f instructions", each), "", "",
              absl::StrFormat("at most %g", most), Verdict(each <= most), ""});
}

}  // namespace

void CountInstructions(const std::string& row, Words& /*failures*/) {
  PrintInstructions(row, "hop", "a hop", 1500);
  PrintInstructions(row, "empty", "an empty poll", 120);
}

}  // namespace neap::bench
