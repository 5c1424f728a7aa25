#include "core/flow/shares.h"

#include <gtest/gtest.h>

namespace neap::core {
namespace {

TEST(Shares, APortWithOnlyItsReserveSetsNothingApart) {
  const Shares shares{.room = kMiB, .largest = kMiB};
  EXPECT_EQ(shares.for_newcomers(), 0);
  EXPECT_EQ(shares.for_small(), 0);
}

TEST(Shares, TheLargestMessageFitsBesideAllThatIsSetApart) {
  for (size_t room = 16 * kMiB; room < 100 * kMiB; room += kMiB) {
    const Shares shares{.room = room, .largest = 16 * kMiB};
    EXPECT_LE(shares.largest + shares.for_newcomers() + shares.for_small(), room);
  }
}

TEST(Shares, CongestionBeginsAtThreeQuartersAndEndsAtHalf) {
  const auto holding = [](size_t held) { return Shares{.held = held, .room = 100 - held}; };
  EXPECT_FALSE(holding(75).IsCongested(false));
  EXPECT_TRUE(holding(76).IsCongested(false));
  EXPECT_TRUE(holding(51).IsCongested(true));
  EXPECT_FALSE(holding(50).IsCongested(true));
}

TEST(Shares, MessagesThatAreStillComingCongestNothing) {
  EXPECT_FALSE((Shares{.held = 10, .receiving = 90}.IsCongested(true)));
}

}  // namespace
}  // namespace neap::core
