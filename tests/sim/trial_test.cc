// NEAP_SEEDS=FIRST:COUNT runs other seeds than the fixed ones, or replays one. With
// NEAP_TRACES set, it prints a hash of each seed's events, by which two builds can be compared.
#include "tests/sim/trial.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <sstream>

namespace neap::sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kFixedSeeds = 300;
#else
constexpr uint64_t kFixedSeeds = 3000;  // About a minute.
#endif

TEST(Simulation, ThePromisesHoldUnderFaults) {
  uint64_t first = 1;
  uint64_t count = kFixedSeeds;
  const char* chosen = std::getenv("NEAP_SEEDS");
  char colon = ':';
  if (chosen != nullptr) {
    ASSERT_TRUE(std::istringstream(chosen) >> first >> colon >> count) << "write FIRST:COUNT";
  }
  std::map<std::string, uint64_t> sums;
  const bool traces = std::getenv("NEAP_TRACES") != nullptr;
  int failures = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    const TrialResult result = RunTrial(seed);
    if (traces) std::cout << "trace " << seed << " " << result.trace << "\n";
    if (!result.violation.empty()) {
      ADD_FAILURE() << "seed " << seed << ": " << result.violation
                    << "\nReplay it with NEAP_SEEDS=" << seed << ":1";
      if (++failures == 10) return;
    }
    for (const auto& [what, times] : result.reached) sums[what] += times;
  }
  for (const auto& [what, times] : sums) std::cout << times << "\t" << what << "\n";
  if (chosen != nullptr) return;
  // The fixed seeds must reach what they are there to check.
  EXPECT_EQ(sums.size(), 15);
  for (const auto& [what, times] : sums) EXPECT_GT(times, 10) << what;
}

TEST(Simulation, ASeedReplaysExactly) {
  for (const uint64_t seed : {1, 2, 3}) {
    EXPECT_EQ(RunTrial(seed).trace, RunTrial(seed).trace);
    EXPECT_NE(RunTrial(seed).trace, RunTrial(seed + 1).trace);
  }
}

}  // namespace
}  // namespace neap::sim
