#include "bindings/libfabric/delayed_ack.h"

#include <gtest/gtest.h>

namespace neap::fabric {
namespace {

using std::chrono::microseconds;

class DelayedAckTest : public ::testing::Test {
 protected:
  // Takes messages and comes back after `away` each time. Returns how many acks were delayed.
  int Receive(int count, microseconds away) {
    int delayed = 0;
    for (int i = 0; i < count; ++i) {
      delayed += ack_.MayDelay(now_) ? 1 : 0;
      ack_.OnReturn(now_ += away);
    }
    return delayed;
  }

  DelayedAck ack_;
  DelayedAck::Time now_{microseconds(1)};
};

TEST_F(DelayedAckTest, AnApplicationThatRepliesAtOnceHasNearlyAllDelayed) {
  EXPECT_EQ(Receive(1000, microseconds(5)), 984);
}

TEST_F(DelayedAckTest, OneThatComputesAfterEachBatchMakesItsSendersWaitOnlyAFewTimes) {
  int waits = 0;
  for (int round = 0; round < 100; ++round) {
    Receive(500, microseconds(5));
    waits += Receive(1, microseconds(5000));
  }
  EXPECT_EQ(waits, 3);
}

}  // namespace
}  // namespace neap::fabric
