#include "core/flow/pace.h"

#include <gtest/gtest.h>

namespace neap::core {
namespace {

// Runs ten seconds in which more flows want to send than may, and returns how many then do. Each
// has a path with the one rate, and together they have a path with the other.
size_t FlowsAtOnce(size_t each_rate, size_t shared_rate) {
  Pace pace;
  size_t flows = 0;
  for (Time now; now < Time(10 * kSecond); now += 10 * kMillisecond) {
    pace.Advance(now);
    flows = std::min<size_t>(RoundUp(pace.limit(), Pace::kMostPerFlow) / Pace::kMostPerFlow, 100);
    pace.OnLimited();
    pace.OnArrived(std::min(flows * each_rate, shared_rate) / 100, now);
  }
  return flows;
}

TEST(Pace, FewSendAtOnceOnASharedSlowPath) { EXPECT_LE(FlowsAtOnce(100 * kMiB, kMiB), 5); }

TEST(Pace, AllSendAtOnceOnSeparateSlowPaths) { EXPECT_EQ(FlowsAtOnce(200 * kKiB, SIZE_MAX), 100); }

TEST(Pace, EnoughSendAtOnceToFillAPathThatEachCanUseOnlyAPartOf) {
  const size_t flows = FlowsAtOnce(128 * kKiB, 2 * kMiB);
  EXPECT_GE(flows, 15);
  EXPECT_LE(flows, 40);
}

TEST(Pace, FlowsThatSendNothingDoNotKeepOthersWaiting) { EXPECT_EQ(FlowsAtOnce(0, 0), 100); }

TEST(Pace, ASlowApplicationDoesNotMakeASteadyRateSeemToRise) {
  Pace pace;
  Time now;
  for (int pass = 0; pass < 200; ++pass, now += 102 * kMillisecond) {
    // Some passes serve the port before they read, and all do afterwards.
    if (pass % 7 == 0) pace.Advance(now);
    pace.OnArrived(64 * kKiB, now);
    pace.Advance(now);
    pace.OnLimited();
    ASSERT_LE(pace.limit(), 4 * Pace::kMostPerFlow) << pass;
  }
}

TEST(Pace, LateTriesBecomeSeldomWhileTheyAreAskedFor) {
  Pace pace;
  Time now;
  const auto tries_in = [&](Duration time) {
    int tries = 0;
    for (const Time end = now + time; now < end; now += 25 * kMillisecond) {
      pace.Advance(now);
      tries += pace.TakeLateTry(now) ? 1 : 0;
    }
    return tries;
  };
  EXPECT_GE(tries_in(kSecond), 4);
  tries_in(9 * kSecond);
  EXPECT_EQ(tries_in(30 * kSecond), 10);
  now += 20 * kSecond;
  EXPECT_GE(tries_in(kSecond), 4);
}

TEST(Pace, BytesThatCameInPartsCountOnce) {
  Pace whole;
  Pace parts;
  whole.OnArrived(kMiB, Time());
  parts.OnPart(kMiB / 2, Time());
  parts.OnPart(kMiB / 4, Time());
  parts.OnArrived(kMiB, Time());
  EXPECT_EQ(parts.limit(), whole.limit());
}

}  // namespace
}  // namespace neap::core
