// The bundled plugins on real memory.
#include <gtest/gtest.h>

#include <cstring>

#include "core/memory/memory.h"
#include "core/memory/test_support.h"
#include "plugins/test_arena.h"
#include "plugins/test_pools.h"

namespace neap::core {
namespace {

using plugins::Role;

constexpr size_t kUnit = 256 * kKiB;
constexpr size_t kHuge = 2 * kMiB;

class PoolsTest : public ::testing::Test {
 protected:
  PoolsTest() { Start(); }
  void SetUp() override {
    if (SystemPageSize() != kPageSize) GTEST_SKIP() << "the counts are for pages of 4 KiB";
  }

  void Start(const std::map<Role, plugins::OptionValues>& options = {}, size_t huge = 0,
             size_t budget = 256 * kMiB) {
    memory_ = *Memory::Create(
        {.budget = budget},
        {.factory = plugins::TestPools("nsge", options), .clock = clock_, .huge_page_size = huge});
  }
  PoolSet& pools() { return memory_->pools(); }
  size_t mapped() { return memory_->budget().mapped(); }
  void Idle(Duration time) {
    const Time end = clock_->now + time;
    while (clock_->now <= end) clock_->now = memory_->Maintain(clock_->now);
    clock_->now = end;
  }

  std::byte* Take(size_t size, Lifetime lifetime = Lifetime::kKept) {
    return size == kPageSize ? pools().TakePage(lifetime) : pools().TakeChunk(size, lifetime);
  }
  void Give(std::byte* data, size_t size, Lifetime lifetime = Lifetime::kKept) {
    const Segment segment{data, size};
    pools().Free({&segment, 1}, kNoFence, lifetime);
  }
  // Takes that much in pieces, and frees all but every eighth. Returns them all.
  std::vector<std::byte*> Fragment(size_t total, size_t size) {
    std::vector<std::byte*> pieces(total / size);
    for (std::byte*& piece : pieces) std::memset(piece = Take(size), 7, size);
    for (size_t index = 0; index < pieces.size(); ++index) {
      if (index % 8 != 0) Give(pieces[index], size);
    }
    return pieces;
  }
  static size_t Resident(const std::vector<std::byte*>& pieces, size_t size) {
    size_t sum = 0;
    for (std::byte* piece : pieces) sum += ResidentBytes(piece, size);
    return sum;
  }

  const std::shared_ptr<plugins::TestClock> clock_ = std::make_shared<plugins::TestClock>();
  Memory::Owner memory_;
};

TEST_F(PoolsTest, FreePagesOfRegionsInUseGoBackAfterTheHysteresis) {
  for (const size_t huge : {size_t{0}, kHuge}) {
    for (const size_t size : {kPageSize, 32 * kKiB}) {
      Start({}, huge);
      const std::vector<std::byte*> pieces = Fragment(16 * kMiB, size);
      Idle(990 * kMillisecond);
      EXPECT_EQ(mapped(), 16 * kMiB);
      Idle(100 * kMillisecond);
      EXPECT_EQ(mapped(), 2 * kMiB);
      EXPECT_EQ(Resident(pieces, size), 2 * kMiB);
      const PoolStats& stats =
          memory_->stats().pools[size == kPageSize ? PoolKind::kPages : PoolKind::kChunks];
      EXPECT_EQ(stats.shrink_released_bytes.get(), 14 * kMiB);
      EXPECT_EQ(stats.cached_bytes.get() + stats.stranded_bytes.get(), 0);
      EXPECT_EQ(memory_->Maintain(clock_->now), kNever);
      for (size_t index = 0; index < pieces.size(); index += 8)
        ASSERT_EQ(std::count(pieces[index], pieces[index] + size, std::byte{7}), size);

      // The holes are used again, and are resident and charged before anyone touches them.
      for (size_t taken = 0; taken < 14 * kMiB; taken += size) Take(size);
      EXPECT_EQ(mapped(), 16 * kMiB);
      EXPECT_EQ(Resident(pieces, size), 16 * kMiB);
    }
  }
}

TEST_F(PoolsTest, PagesThatAreUsedWithinTheHysteresisStay) {
  Take(32 * kKiB);
  for (int round = 0; round < 20; ++round) {
    Give(Take(512 * kKiB), 512 * kKiB);
    Idle(400 * kMillisecond);
  }
  EXPECT_EQ(mapped(), 544 * kKiB);
  EXPECT_EQ(memory_->stats().pools[PoolKind::kChunks].grown_bytes.get(), kMiB);
}

TEST_F(PoolsTest, TheMinimumAndShrinkOffHoldUntilTheBudgetIsShort) {
  for (const auto& [options, stays] :
       {std::pair<plugins::OptionValues, size_t>{{{"min_size", 4 * kMiB}}, 4 * kMiB},
        {{{"shrink", 0}}, 8 * kMiB}}) {
    Start({{Role::kPages, options}});
    Fragment(8 * kMiB, kPageSize);
    Idle(10 * kSecond);
    EXPECT_GE(mapped(), stays);
    EXPECT_LT(mapped(), stays + kUnit);
    EXPECT_TRUE(pools().ReleaseCached());
    EXPECT_EQ(mapped(), kMiB);
  }
}

TEST_F(PoolsTest, AShortBudgetIsRelievedOneStepAtATime) {
  Fragment(64 * kMiB, kPageSize);
  while (memory_->budget().TryMap(kMiB)) {
  }
  const size_t full = mapped();
  ASSERT_NE(Take(kMiB), nullptr);
  EXPECT_GT(mapped(), full - 10 * kMiB);
  Idle(100 * kMillisecond);
  EXPECT_LE(mapped(), full - 55 * kMiB);
}

TEST_F(PoolsTest, WhatIsKeptSharesNoRegionWithWhatPassesThrough) {
  for (const size_t size : {kPageSize, 32 * kKiB}) {
    Start();
    std::vector<std::byte*> passing;
    for (size_t taken = 0; taken < 4 * kMiB; taken += size) {
      passing.push_back(Take(size, Lifetime::kPassing));
      Take(size);
    }
    for (std::byte* piece : passing) Give(piece, size, Lifetime::kPassing);
    memory_->Maintain(clock_->now);
    for (const PoolStats& stats : memory_->stats().pools) EXPECT_EQ(stats.stranded_bytes.get(), 0);
  }
}

TEST_F(PoolsTest, APoolAtItsMaximumMixesThem) {
  Start({{Role::kPages, {{"max_size", kUnit}}}});
  ASSERT_NE(Take(kPageSize, Lifetime::kPassing), nullptr);
  for (size_t taken = kPageSize; taken < kUnit; taken += kPageSize)
    ASSERT_EQ(pools().chunk_arena().Find(Take(kPageSize)), nullptr) << taken;
}

TEST_F(PoolsTest, AligningCostsNoMemory) {
  // Mappings of odd sizes in between put the exact ones out of line.
  for (size_t count = 1; count <= 16; ++count) {
    ASSERT_NE(pools().MapAlone(PoolKind::kPages, kMiB + kPageSize), nullptr);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(Take(kMiB)) % kMiB, 0);
    EXPECT_EQ(memory_->stats().peak_bytes.get(), count * (2 * kMiB + kPageSize));
  }
  EXPECT_GT(memory_->stats().pools[PoolKind::kChunks].alignment_fallbacks.get(), 0);
}

TEST_F(PoolsTest, RegionsAreHugePagesOnlyWhereThatIsWantedAndAffordable) {
  const auto step = [&](const plugins::OptionValues& options, size_t huge, size_t budget) {
    Start({{Role::kChunks, options}}, huge, budget);
    const Region* region = pools().chunk_arena().Find(Take(64 * kKiB));
    EXPECT_EQ(region->address % region->size, 0);
    return mapped();
  };
  EXPECT_EQ(step({{"huge_pages", 1}}, kHuge, 128 * kMiB), kHuge);
  EXPECT_EQ(step({{"huge_pages", 1}}, kHuge, 127 * kMiB), kMiB);
  EXPECT_EQ(step({{"huge_pages", 1}}, 0, 128 * kMiB), kMiB);
  EXPECT_EQ(step({{"huge_pages", 0}}, kHuge, 128 * kMiB), kMiB);
  EXPECT_EQ(step({{"huge_pages", 1}, {"region_size", kUnit}}, kHuge, 128 * kMiB), kUnit);
}

}  // namespace
}  // namespace neap::core
