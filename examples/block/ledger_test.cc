#include "examples/block/ledger.h"

#include <gtest/gtest.h>

namespace block {
namespace {

class LedgerTest : public testing::Test {
 protected:
  LedgerTest() { Do(Kind::kFence); }

  bool Do(Kind kind, uint32_t flags = 0) {
    return ledger_.OnReply({kind, flags}, ledger_.Now(), server_);
  }
  void Restart(bool clean = false) {
    if (clean) server_.clean_run = server_.run;
    ++server_.run;
    Do(Kind::kHello);
  }

  Reply server_{.run = 1};
  Ledger ledger_;
  const uint64_t user_ = ledger_.AddUser();
};

TEST_F(LedgerTest, ACrashLosesNothingThatWasFlushed) {
  Do(Kind::kWrite);
  Do(Kind::kFlush);
  Do(Kind::kRead);
  Restart();
  Do(Kind::kWrite);
  Do(Kind::kZero, kThenFlush);
  Restart();
  EXPECT_TRUE(ledger_.MayVouch());
}

TEST_F(LedgerTest, OnlyTheCleanEndOfTheVeryRunCounts) {
  Do(Kind::kWrite);
  Restart(/*clean=*/true);
  EXPECT_TRUE(ledger_.MayVouch());
  Do(Kind::kTrim);
  ++server_.run;  // That one crashes, and the client never meets the next.
  Restart(/*clean=*/true);
  EXPECT_FALSE(ledger_.MayVouch());
}

TEST_F(LedgerTest, AFlushDoesNotCoverAWriteThatEndedAfterItWasSent) {
  const Ledger::Stamp sent = ledger_.Now();
  Do(Kind::kWrite);
  EXPECT_TRUE(ledger_.OnReply({Kind::kFlush}, sent, server_));
  Restart();
  EXPECT_FALSE(ledger_.MayVouch());
}

TEST_F(LedgerTest, ALateReplyOfAnEarlierRunCountsForNothing) {
  const Ledger::Stamp sent = ledger_.Now();
  const Reply late = server_;
  Restart();
  EXPECT_FALSE(ledger_.OnReply({Kind::kWrite}, sent, late));
  EXPECT_EQ(ledger_.Now().run, server_.run);
}

TEST_F(LedgerTest, ALossLastsWhileAnyUserSharesInIt) {
  Do(Kind::kWrite);
  Restart();
  EXPECT_FALSE(ledger_.MayVouch());
  ledger_.AddUser();
  Do(Kind::kFlush);
  EXPECT_FALSE(ledger_.MayVouch());
  ledger_.RemoveUser(user_);
  EXPECT_TRUE(ledger_.MayVouch());
}

TEST_F(LedgerTest, ALossThatNobodyWasToldOfPassesToTheNextUser) {
  Do(Kind::kWrite);
  ledger_.RemoveUser(user_);
  Restart();
  const uint64_t next = ledger_.AddUser();
  EXPECT_FALSE(ledger_.MayVouch());
  EXPECT_FALSE(ledger_.MayVouch());
  ledger_.RemoveUser(next);
  ledger_.AddUser();
  EXPECT_TRUE(ledger_.MayVouch());
}

TEST_F(LedgerTest, OnlyAFenceThatWasSentAfterADoubtEndsIt) {
  EXPECT_TRUE(Ledger().needs_fence());
  EXPECT_FALSE(ledger_.needs_fence());
  const Ledger::Stamp sent = ledger_.Now();
  ledger_.OnDoubt();
  ledger_.OnReply({Kind::kFence}, sent, server_);
  EXPECT_TRUE(ledger_.needs_fence());
  Do(Kind::kFence);
  EXPECT_FALSE(ledger_.needs_fence());
}

}  // namespace
}  // namespace block
