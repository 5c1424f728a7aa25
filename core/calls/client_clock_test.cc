#include "core/calls/client_clock.h"

#include <gtest/gtest.h>

namespace neap::core::calls {
namespace {

// The client's clock is just about to wrap.
class ClientClockTest : public ::testing::Test {
 protected:
  // Returns the time left at the server, for a request with one second that arrives after `delay`.
  Duration Arrive(Duration delay, uint8_t flags = 0) {
    const Envelope request{
        .client_time = WrappedMicros(client_), .time_left = 1'000'000, .flags = flags};
    return clock_.DeadlineOf(request, server_ + delay) - (server_ + delay);
  }
  void Pass(Duration at_client, Duration at_server) {
    client_ += at_client;
    server_ += at_server;
  }

  ClientClock clock_;
  Time client_{UINT32_MAX * kMicrosecond};
  Time server_{77 * kSecond};
};

TEST_F(ClientClockTest, TheTimeInQueuesIsTakenOff) {
  EXPECT_EQ(Arrive({}), kSecond);
  Pass(kMillisecond, kMillisecond);
  const Duration left = Arrive(700 * kMillisecond);
  EXPECT_GE(left, 300 * kMillisecond);
  EXPECT_LE(left, 301 * kMillisecond);
}

TEST_F(ClientClockTest, AQuickerRequestCorrectsASlowFirstOne) {
  EXPECT_EQ(Arrive(500 * kMillisecond), kSecond);
  Pass(kSecond, kSecond);
  EXPECT_EQ(Arrive({}), kSecond);
  EXPECT_LT(Arrive(500 * kMillisecond), 501 * kMillisecond);
}

TEST_F(ClientClockTest, DriftEitherWayTakesNoTimeAway) {
  for (const int parts_in_a_million : {500, -500}) {
    for (int minute = 0; minute < 1000; ++minute) {
      ASSERT_EQ(Arrive({}), kSecond);
      Pass(60 * kSecond, 60 * (kSecond + parts_in_a_million * kMicrosecond));
    }
  }
}

TEST_F(ClientClockTest, AClientWhoseClockHasStoodStillResetsTheEstimate) {
  Arrive({});
  Pass({}, 10 * kSecond);
  EXPECT_LT(Arrive({}), Duration());
  EXPECT_EQ(Arrive({}, Envelope::kResetClock), kSecond);
  EXPECT_EQ(Arrive({}), kSecond);
}

}  // namespace
}  // namespace neap::core::calls
