#include "tests/sim/trial.h"

#include "tests/sim/call_trial.h"
#include "tests/sim/seeds.h"

namespace neap::sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kFixedSeeds = 300;
#else
constexpr uint64_t kFixedSeeds = 3000;  // About a minute.
#endif

TEST(Simulation, ThePromisesHoldUnderFaults) {
  const auto sums = RunSeeds(kFixedSeeds, RunTrial);
  if (!SeedsAreFixed()) return;
  // The fixed seeds must reach what they are there to check.
  EXPECT_EQ(sums.size(), 16);
  for (const auto& [what, times] : sums) EXPECT_GT(times, 10) << what;
}

TEST(Simulation, CallsHoldUnderFaults) {
  const auto sums = RunSeeds(kFixedSeeds / 6, RunCallTrial);
  if (!SeedsAreFixed()) return;
  EXPECT_EQ(sums.size(), 8);
  for (const auto& [what, times] : sums) EXPECT_GT(times, 10) << what;
}

TEST(Simulation, SeedsThatOnceFailedPass) {
  RunEach({88892}, RunTrial);
  RunEach({700, 2641}, RunCallTrial);  // A borrowed reply in a node's last batch.
  RunEach({75939}, RunCallTrial);      // A port that has to wait for its reserve.
}

TEST(Simulation, ASeedReplaysExactly) {
  for (const uint64_t seed : {1, 2, 3}) {
    EXPECT_EQ(RunTrial(seed).trace, RunTrial(seed).trace);
    EXPECT_NE(RunTrial(seed).trace, RunTrial(seed + 1).trace);
  }
}

}  // namespace
}  // namespace neap::sim
