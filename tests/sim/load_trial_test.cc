#include "tests/sim/load_trial.h"

#include "tests/sim/call_trial.h"
#include "tests/sim/seeds.h"

namespace neap::sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kMixedSeeds = 60;
constexpr uint64_t kSeedsForEach = 3;
#else
constexpr uint64_t kMixedSeeds = 1000;
constexpr uint64_t kSeedsForEach = 20;
#endif

TEST(Simulation, ThePromisesHoldUnderLoad) {
  const auto sums = RunSeeds(kMixedSeeds, [](uint64_t seed) { return RunLoadTrial(seed); });
  // The fixed seeds must reach what they are there to check.
  if (SeedsAreFixed() && kMixedSeeds >= 1000) {
    EXPECT_EQ(sums.size(), kPickedTroubles + 3);
  }
}

TEST(Simulation, CallsHoldUnderLoad) {
  const auto sums = RunSeeds(kMixedSeeds / 2, RunCallLoadTrial);
  if (SeedsAreFixed()) {
    EXPECT_GE(sums.size(), 6);
  }
}

TEST(Simulation, SeedsThatOnceFailedUnderLoadPass) {
  const auto run = [](uint64_t seed) { return RunLoadTrial(seed); };
  RunEach({15719, 45137, 49507, 85277}, run);  // Shares of senders without credit.
  RunEach({41800, 81500, 98808}, run);         // A light client behind a crowd.
  RunEach({50500, 51300}, run);                // Copies for credit that has lapsed.
  RunEach({46674, 101234, 103610}, run);       // A healthy sender among slow ones.
  RunEach({35851, 94409}, run);                // The use of a slow path.
  RunEach({56792, 82445}, run);                // A flooded server without work.
  RunEach({55067}, run);                       // Flows that go between the lines.
}

class OneTrouble : public ::testing::TestWithParam<size_t> {};

TEST_P(OneTrouble, BreaksNoPromise) {
  RunSeeds(kSeedsForEach,
           [](uint64_t seed) { return RunLoadTrial(seed, static_cast<Trouble>(GetParam())); });
}

INSTANTIATE_TEST_SUITE_P(, OneTrouble, ::testing::Range<size_t>(0, kTroubleNames.size()),
                         [](const auto& each) { return kTroubleNames.at(each.param); });

TEST(Simulation, ASeedUnderLoadReplaysExactly) {
  EXPECT_EQ(RunLoadTrial(1).trace, RunLoadTrial(1).trace);
  EXPECT_NE(RunLoadTrial(1).trace, RunLoadTrial(2).trace);
}

}  // namespace
}  // namespace neap::sim
