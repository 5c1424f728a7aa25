// Runs a mode of the simulation as a test. NEAP_SEEDS=FIRST:COUNT runs other seeds than the fixed
// ones, or replays one. With NEAP_TRACES set, it prints a hash of each seed's events, by which two
// builds can be compared.
#ifndef NEAP_TESTS_SIM_SEEDS_H_
#define NEAP_TESTS_SIM_SEEDS_H_

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <initializer_list>
#include <iostream>
#include <sstream>

#include "tests/sim/trial.h"

namespace neap::sim {

inline bool SeedsAreFixed() { return std::getenv("NEAP_SEEDS") == nullptr; }

// For seeds that a soak has once failed on.
inline void RunEach(std::initializer_list<uint64_t> seeds,
                    const std::function<TrialResult(uint64_t)>& run) {
  for (const uint64_t seed : seeds) EXPECT_EQ(run(seed).violation, "") << "seed " << seed;
}

// Returns how often the runs came to each kind of thing.
inline std::map<std::string, uint64_t> RunSeeds(uint64_t count,
                                                const std::function<TrialResult(uint64_t)>& run) {
  uint64_t first = 1;
  char colon = ':';
  if (!SeedsAreFixed()) {
    EXPECT_TRUE(std::istringstream(std::getenv("NEAP_SEEDS")) >> first >> colon >> count)
        << "write FIRST:COUNT";
  }
  std::map<std::string, uint64_t> sums;
  const bool traces = std::getenv("NEAP_TRACES") != nullptr;
  int failures = 0;
  for (uint64_t seed = first; seed < first + count && failures < 10; ++seed) {
    const TrialResult result = run(seed);
    if (traces) std::cout << "trace " << seed << " " << result.trace << "\n";
    if (!result.violation.empty()) {
      ADD_FAILURE() << "seed " << seed << ": " << result.violation
                    << "\nReplay it with NEAP_SEEDS=" << seed << ":1";
      ++failures;
    }
    for (const auto& [what, times] : result.reached) sums[what] += times;
  }
  for (const auto& [what, times] : sums) std::cout << times << "\t" << what << "\n";
  return sums;
}

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_SEEDS_H_
