#include "core/flow/patience.h"

#include <gtest/gtest.h>

namespace neap::core {
namespace {

constexpr Patience::Progress kCrawling{.size = 16 * kMiB, .received = kMiB, .age = kSecond};

TEST(Patience, AMessageThatCrawlsMakesWayOnlyForOneThatMayBeQuicker) {
  EXPECT_GT(Patience().Lateness(kCrawling, /*for_quicker=*/true), 1);
  EXPECT_LT(Patience().Lateness(kCrawling, /*for_quicker=*/false), 1);
}

TEST(Patience, AMessageThatHasStoppedMakesWayForAny) {
  const Patience::Progress stopped{
      .size = 16 * kMiB, .received = 15 * kMiB, .age = 2 * kSecond, .idle = 2 * kSecond};
  EXPECT_GT(Patience().Lateness(stopped, /*for_quicker=*/false), 1);
}

TEST(Patience, AMessageIsNotJudgedBeforeItsPathCouldHaveBroughtIt) {
  const Patience::Progress begun{.size = kMiB, .age = kSecond / 2, .idle = kSecond / 2};
  EXPECT_GT(Patience().Lateness(begun, true), 1);
  EXPECT_EQ(Patience{.round_trip = 100 * kMillisecond}.Lateness(begun, true), 0);
}

TEST(Patience, ASlowSenderIsLeftToFinishInTheEnd) {
  EXPECT_LT(Patience{.evictions = 2}.Lateness(kCrawling, true), 1);
  const Patience::Progress slowest{.size = 1024 * kMiB, .received = kKiB, .age = kSecond};
  EXPECT_LT(Patience{.evictions = Patience::kMostEvictions}.Lateness(slowest, true), 1);
}

}  // namespace
}  // namespace neap::core
