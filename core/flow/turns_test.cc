#include "core/flow/turns.h"

#include <gtest/gtest.h>

#include <array>
#include <deque>

namespace neap::core {
namespace {

struct Taker : Turn {
  size_t size = 0;
  size_t got = 0;
};

// Serves that many bytes. Whoever has had a turn wants another.
void ServeBacklogs(Turns<Taker>& turns, size_t bytes) {
  for (size_t served = 0; served < bytes;) {
    Taker& taker = *turns.front();
    turns.Charge(taker, taker.size);
    taker.got += taker.size;
    served += taker.size;
    turns.Join(taker);
  }
}

TEST(Turns, SharesAreEqualWhateverTheSizes) {
  std::array<Taker, 4> takers;
  Turns<Taker> turns;
  for (size_t size = 128; Taker & taker : takers) {
    taker.size = std::exchange(size, 16 * size);
    turns.Join(taker);
  }
  ServeBacklogs(turns, 64 * kMiB);
  for (const Taker& taker : takers) EXPECT_NEAR(taker.got, 16 * kMiB, kMiB) << taker.size;
}

TEST(Turns, WhatIsNotUsedOfATurnIsNotCharged) {
  constexpr size_t kTurn = 64 * kKiB;
  std::array<Taker, 2> takers;
  takers[0].size = kTurn / 4;
  takers[1].size = kTurn;
  Turns<Taker> turns;
  for (Taker& taker : takers) turns.Join(taker);
  while (takers[1].got < 16 * kMiB) {
    Taker& taker = *turns.front();
    turns.Charge(taker, kTurn);
    taker.got += taker.size;
    Turns<Taker>::Refund(taker, kTurn - taker.size);
    turns.Join(taker);
  }
  EXPECT_NEAR(takers[0].got, takers[1].got, 2 * kTurn);
}

TEST(Turns, OneThatWasIdleGoesFirstButSavesNothingUp) {
  std::array<Taker, 100> heavy;
  Turns<Taker> turns;
  for (Taker& taker : heavy) {
    taker.size = 16 * kKiB;
    turns.Join(taker);
  }
  ServeBacklogs(turns, 10 * kMiB);
  Taker late;
  late.size = 16 * kKiB;
  turns.Join(late);
  EXPECT_EQ(turns.front(), &late);
  ServeBacklogs(turns, 101 * late.size);
  EXPECT_LE(late.got, 2 * late.size);
}

TEST(Turns, AStreamOfNewcomersLeavesAQuarter) {
  Taker backlogged;
  Turns<Taker> turns;
  turns.Join(backlogged);
  std::deque<Taker> newcomers;
  for (int turn = 0; turn < 4000; ++turn) {
    turns.Join(newcomers.emplace_back());
    Taker& taker = *turns.front();
    turns.Charge(taker, 16 * kKiB);
    if (&taker != &backlogged) continue;
    ++backlogged.got;
    turns.Join(backlogged);
  }
  EXPECT_NEAR(backlogged.got, 1000, 10);
}

TEST(Turns, ADebtSurvivesAWaitInAnotherLine) {
  Turns<Taker> turns;
  Turns<Taker> aside;
  Taker debtor;
  Taker other;
  other.size = 16 * kKiB;
  turns.Join(other);
  ServeBacklogs(turns, 10 * kMiB);
  turns.Join(debtor);
  turns.Charge(debtor, kMiB);
  aside.Join(debtor, turns);
  turns.Join(debtor, aside);
  debtor.size = kMiB;
  ServeBacklogs(turns, kMiB - 2 * other.size);
  EXPECT_EQ(debtor.got, 0);
}

TEST(Turns, OneThatIsSentToAnotherLineAndBackKeepsItsPlace) {
  Turns<Taker> turns;
  Turns<Taker> aside;
  std::array<Taker, 3> takers;
  turns.Join(takers[0], aside);
  aside.Join(takers[1], turns);
  turns.Join(takers[2], aside);
  aside.TakeOver(takers[0]);
  EXPECT_EQ(aside.front(), takers.data());
  turns.TakeOver(takers[0]);
  EXPECT_EQ(turns.front(), takers.data());
}

TEST(Turns, OneThatOvertakesGoesBeforeACrowdOfNewcomersDespiteItsDebt) {
  Turns<Taker> turns;
  Taker light;
  turns.Join(light);
  turns.Charge(light, kMiB);
  std::array<Taker, 100> crowd;
  for (Taker& taker : crowd) turns.Join(taker);
  turns.Overtake(light);
  EXPECT_EQ(turns.front(), &light);
}

TEST(Turns, ThoseThatOvertakeKeepTheirOrderAndStarveNobody) {
  Turns<Taker> turns;
  Taker waiting;
  turns.Join(waiting);
  std::array<Taker, 2> light;
  for (Taker& taker : light) turns.Overtake(taker);
  size_t count = 0;
  for (; count < 100 && turns.front() != &waiting; ++count) {
    Taker& taker = light[count % 2];
    ASSERT_EQ(turns.front(), &taker);
    turns.Charge(taker, 128);
    turns.Overtake(taker);
  }
  EXPECT_NEAR(count, 16, 1);
}

}  // namespace
}  // namespace neap::core
