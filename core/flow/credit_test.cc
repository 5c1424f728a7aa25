#include "core/flow/credit.h"

#include <gtest/gtest.h>

namespace neap::core {
namespace {

TEST(Credit, BothEndsAgreeWhileTheirCountsWrap) {
  ReceiveCredit credit(0);
  uint32_t spent = 0;
  for (int turn = 0; turn < 20; ++turn) {
    credit.Fill(1024 * kMiB);
    ASSERT_EQ(CreditLeft(credit.limit(), spent), 1024 * kMiB);
    spent += 700 * kMiB;
    EXPECT_EQ(CreditLeft(credit.limit(), spent), 324 * kMiB);
    EXPECT_FALSE(credit.low());
    EXPECT_TRUE(credit.Spend(700 * kMiB));
    EXPECT_TRUE(credit.low());
  }
}

TEST(Credit, WhatCrossesATakingBackIsOwed) {
  ReceiveCredit credit(1000);
  credit.TakeBack(0);
  EXPECT_EQ(CreditLeft(credit.limit(), /*spent=*/600), 0);
  EXPECT_FALSE(credit.Spend(600));
  EXPECT_EQ(credit.overdrawn(), 600);
  credit.Fill(1000);
  EXPECT_EQ(CreditLeft(credit.limit(), 600), 1000);
}

TEST(Credit, ANewLinkAddsNone) {
  ReceiveCredit credit(1000);
  credit.Spend(900);
  credit.OnNewLink();
  EXPECT_EQ(CreditLeft(credit.limit(), 0), 100);
}

TEST(Credit, NoWeightTurnsADebtIntoCredit) {
  ReceiveCredit credit(0);
  for (int frame = 0; frame < 5; ++frame) EXPECT_FALSE(credit.Spend(Weight(UINT32_MAX)));
}

TEST(Credit, TheFirstAllowanceShrinksWithACrowdButAlwaysFitsAPage) {
  EXPECT_GE(FirstAllowance(256 * kMiB, 1), Weight(64 * kKiB + NEAP_MAX_HEADER));
  EXPECT_LE(1000 * FirstAllowance(256 * kMiB, 1000), 8 * kMiB);
  EXPECT_GE(FirstAllowance(kMiB, 100'000), Weight(kPageSize + NEAP_MAX_HEADER));
}

}  // namespace
}  // namespace neap::core
