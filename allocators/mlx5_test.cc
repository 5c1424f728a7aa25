// mlx5-dbr and mlx5-icm, as the core sees them.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "plugins/test_arena.h"
#include "plugins/test_pools.h"

namespace neap::plugins {
namespace {

using core::Chunk;
using core::kKiB;
using core::kMiB;
using core::kMillisecond;
using core::kNoFence;
using core::kPageSize;
using core::kRecordSize;
using core::kSecond;
using core::Urgency;
using Requests = std::vector<TestArena::Request>;

bool IsZero(const void* record) {
  const auto* bytes = static_cast<const char*>(record);
  return std::count(bytes, bytes + kRecordSize, 0) == kRecordSize;
}

class Dbr : public testing::Test {
 protected:
  void Start(const OptionValues& options = {}, core::RecordCallbacks callbacks = {}) {
    pool_ = *TestPools("nsge", {{Role::kRecords, options}})
                 ->NewRecordPool(arena_, clock_, stats_, callbacks);
  }

  // The application answers each request with `answer_`.
  void StartWithCallbacks() {
    own_.fill(1);
    Start({}, {.context = this,
               .allocate =
                   [](void* context, size_t size, size_t alignment, uint64_t resource) {
                     auto* test = static_cast<Dbr*>(context);
                     test->asked_ = {size, alignment, resource};
                     return test->answer_;
                   },
               .free =
                   [](void* context, void* record, uint64_t resource) {
                     static_cast<Dbr*>(context)->returned_.emplace_back(record, resource);
                   }});
  }

  using Returned = std::vector<std::pair<void*, uint64_t>>;

  alignas(kRecordSize) std::array<char, 2 * kRecordSize> own_{};
  void* answer_ = own_.data();
  std::vector<uint64_t> asked_;
  Returned returned_;
  TestArena arena_;
  TestClock clock_;
  core::PoolStats stats_;
  std::unique_ptr<core::RecordPool> pool_;
};

TEST_F(Dbr, NoTwoRecordsShareACacheLine) {
  Start();
  std::set<uintptr_t> lines;
  for (int i = 0; i < 128; ++i) {
    const auto address = reinterpret_cast<uintptr_t>(pool_->Allocate(1));
    EXPECT_EQ(address % 64, 0);
    lines.insert(address / 64);
  }
  EXPECT_EQ(lines.size(), 128);
  EXPECT_EQ(arena_.mapped, 2 * kPageSize);
}

TEST_F(Dbr, AReusedRecordIsZeroed) {
  Start();
  void* record = pool_->Allocate(1);
  std::memset(record, 0xff, kRecordSize);
  ASSERT_TRUE(pool_->Free(record, 1));
  ASSERT_EQ(pool_->Allocate(1), record);
  EXPECT_TRUE(IsZero(record));
}

TEST_F(Dbr, WithWideLinesThe33rdRecordStartsAPageWhichGoesWithIt) {
  Start({{"cache_line", 128}});
  for (int i = 0; i < 32; ++i) pool_->Allocate(1);
  EXPECT_EQ(arena_.mapped, kPageSize);
  void* record = pool_->Allocate(1);
  EXPECT_EQ(record, arena_.regions.rbegin()->second.data);
  ASSERT_TRUE(pool_->Free(record, 1));
  clock_.Idle(*pool_, 2 * kSecond);
  EXPECT_EQ(arena_.mapped, kPageSize);
}

TEST_F(Dbr, ShrinkingCanBeTurnedOnWhileItRuns) {
  Start({{"shrink", 0}});
  ASSERT_TRUE(pool_->Free(pool_->Allocate(1), 1));
  clock_.Idle(*pool_, 10 * kSecond);
  EXPECT_EQ(arena_.mapped, kPageSize);
  TestPools()->Retune(*pool_);
  clock_.Idle(*pool_, 2 * kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Dbr, DetectsForeignAndSecondFrees) {
  Start();
  auto* record = static_cast<char*>(pool_->Allocate(1));
  pool_->Allocate(1);
  EXPECT_FALSE(pool_->Free(nullptr, 1));
  EXPECT_FALSE(pool_->Free(own_.data(), 1));
  EXPECT_FALSE(pool_->Free(record + 8, 1));
  EXPECT_FALSE(pool_->Free(record + 2 * kRecordSize, 1));
  EXPECT_TRUE(pool_->Free(record, 1));
  EXPECT_FALSE(pool_->Free(record, 1));
  EXPECT_EQ(pool_->footprint().in_use, kRecordSize);
}

TEST_F(Dbr, EachRecordGoesBackWhereItCameFrom) {
  StartWithCallbacks();
  ASSERT_EQ(pool_->Allocate(7), own_.data());
  EXPECT_EQ(asked_, (std::vector<uint64_t>{64, 64, 7}));
  EXPECT_TRUE(IsZero(own_.data()));
  EXPECT_EQ(arena_.mapped, 0);

  answer_ = NEAP_RECORD_USE_DEFAULT;
  void* from_plugin = pool_->Allocate(8);
  EXPECT_EQ(from_plugin, arena_.regions.begin()->second.data);
  EXPECT_TRUE(pool_->Free(from_plugin, 8));
  EXPECT_TRUE(pool_->Free(own_.data(), 7));
  EXPECT_FALSE(pool_->Free(own_.data(), 7));
  EXPECT_EQ(returned_, (Returned{{own_.data(), 7}}));
}

TEST_F(Dbr, TheApplicationsFailureHasNoFallback) {
  StartWithCallbacks();
  answer_ = nullptr;
  EXPECT_EQ(pool_->Allocate(1), nullptr);
  EXPECT_EQ(arena_.mapped, 0);
  EXPECT_EQ(stats_.grow_failures.get(), 1);
}

TEST_F(Dbr, AMisalignedRecordIsHandedBackUntouched) {
  StartWithCallbacks();
  answer_ = &own_[8];
  EXPECT_EQ(pool_->Allocate(1), nullptr);
  EXPECT_EQ(returned_, (Returned{{answer_, 1}}));
  EXPECT_EQ(own_[8], 1);
}

TEST_F(Dbr, ARecordOfferedTwiceIsRefusedAndReturnedOnceAtTheEnd) {
  StartWithCallbacks();
  ASSERT_EQ(pool_->Allocate(1), own_.data());
  own_[0] = 5;
  EXPECT_EQ(pool_->Allocate(2), nullptr);
  EXPECT_EQ(own_[0], 5);
  pool_.reset();
  EXPECT_EQ(returned_, (Returned{{own_.data(), 1}}));
}

class Icm : public testing::Test {
 protected:
  Icm() { Start({}); }
  ~Icm() override {
    pool_.reset();
    EXPECT_EQ(arena_.mapped, 0);
  }

  void Start(core::ChunkLimits limits) {
    pool_ = *TestPools()->NewChunkPool(arena_, clock_, stats_, limits);
  }

  Chunk Take(size_t size) {
    Chunk chunk;
    EXPECT_TRUE(pool_->Allocate(size, chunk));
    EXPECT_EQ(chunk.address % size, 0);
    return chunk;
  }

  bool Refuses(size_t size) {
    Chunk chunk;
    return !pool_->Allocate(size, chunk);
  }

  TestArena arena_;
  TestClock clock_;
  core::PoolStats stats_;
  std::unique_ptr<core::ChunkPool> pool_;
};

TEST_F(Icm, SplitsAndMergesOneRegion) {
  std::vector<std::pair<Chunk, size_t>> chunks = {{Take(kPageSize), kPageSize}};
  for (size_t size = kPageSize; size < kMiB; size *= 2) chunks.emplace_back(Take(size), size);
  EXPECT_EQ(pool_->footprint().in_use, kMiB);
  for (const auto& [chunk, size] : chunks) pool_->Free(chunk.address, size, kNoFence);
  EXPECT_EQ(Take(kMiB).data, chunks[0].first.data);
  EXPECT_EQ(arena_.requests, (Requests{{kMiB, kMiB}}));
}

TEST_F(Icm, SmallChunksFillGapsBeforeTheySplitAnything) {
  const Chunk half = Take(512 * kKiB);
  const Chunk small = Take(kPageSize);
  const Chunk whole = Take(kMiB);
  pool_->Free(half.address, 512 * kKiB, kNoFence);
  pool_->Free(whole.address, kMiB, kNoFence);
  EXPECT_EQ(Take(kPageSize).address, small.address + kPageSize);
  EXPECT_EQ(pool_->footprint().stranded, kMiB - 2 * kPageSize);
}

TEST_F(Icm, KeepsRegionsThroughSwingsAndReturnsThemAfterwards) {
  for (int swing = 0; swing < 20; ++swing) {
    std::array<Chunk, 250> chunks;
    for (Chunk& chunk : chunks) chunk = Take(kMiB);
    for (const Chunk& chunk : chunks) pool_->Free(chunk.address, kMiB, kNoFence);
    clock_.Idle(*pool_, 100 * kMillisecond);
  }
  EXPECT_EQ(arena_.requests.size(), 250);
  clock_.Idle(*pool_, 2 * kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Icm, ALongerHysteresisAppliesToARegionThatIsEmptyAlready) {
  pool_->Free(Take(kMiB).address, kMiB, kNoFence);
  clock_.Idle(*pool_, 100 * kMillisecond);
  TestPools("nsge", {{Role::kChunks, {{"hysteresis", 10 * kSecond.count()}}}})->Retune(*pool_);
  clock_.Idle(*pool_, 9 * kSecond);
  EXPECT_EQ(arena_.mapped, kMiB);
  clock_.Idle(*pool_, 2 * kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Icm, AHotChunkIsNeitherReusedNorUnmappedUntilItsFencePasses) {
  arena_.limit = 2 * kMiB;
  const Chunk late = Take(kMiB);
  const Chunk early = Take(kMiB);
  pool_->Free(late.address, kMiB, 9);
  pool_->Free(early.address, kMiB, 5);
  clock_.Idle(*pool_, 10 * kSecond);
  pool_->Shrink(clock_.now, Urgency::kNow);
  EXPECT_TRUE(Refuses(kPageSize));
  EXPECT_EQ(pool_->footprint().hot, 2 * kMiB);

  arena_.passed_fence = 5;
  EXPECT_EQ(Take(kMiB).address, early.address);
  EXPECT_TRUE(Refuses(kPageSize));
  arena_.passed_fence = 9;
  clock_.Idle(*pool_, 2 * kSecond);
  EXPECT_EQ(arena_.mapped, kMiB);
}

TEST_F(Icm, PadsOnlyAfterAMisalignedRegionAndReportsIt) {
  arena_.skews = {3 * kPageSize, 0};
  EXPECT_EQ(Take(kMiB).offset, 0);
  Take(kMiB);
  EXPECT_EQ(arena_.requests,
            (Requests{{kMiB, kMiB}, {2 * kMiB - kPageSize, kPageSize}, {kMiB, kMiB}}));
  EXPECT_EQ(pool_->footprint().padding, kMiB - kPageSize);
  EXPECT_EQ(pool_->footprint().in_use, arena_.mapped);
  EXPECT_EQ(stats_.alignment_fallbacks.get(), 1);
  EXPECT_EQ(stats_.grown_bytes.get(), arena_.mapped);
}

TEST_F(Icm, DeviceAddressAndOffsetNameOneByteAtEveryMisalignment) {
  arena_.device = true;
  Start({.region_size = 2 * kKiB, .min_size = 64});
  for (size_t skew = 0; skew < 2 * kKiB; skew += 64) {
    arena_.skews = {64, skew};
    for (size_t i = 0; i < 32; ++i) {
      const Chunk chunk = Take(64);
      const auto* region = static_cast<const core::Region*>(chunk.region_handle);
      ASSERT_EQ(chunk.data, nullptr);
      ASSERT_EQ(chunk.offset, (skew == 0 ? 0 : 2 * kKiB - skew) + i * 64);
      ASSERT_EQ(chunk.address, region->address + chunk.offset);
      ASSERT_LE(chunk.offset + 64, region->size);
    }
  }
}

TEST_F(Icm, AFailedRetryLeaksNothing) {
  arena_.limit = kMiB;  // The padding counts too.
  arena_.skews = {kPageSize};
  EXPECT_TRUE(Refuses(kPageSize));
  EXPECT_EQ(arena_.requests.size(), 2);
  EXPECT_EQ(arena_.mapped, 0);
  EXPECT_EQ(stats_.grow_failures.get(), 1);

  arena_.limit = SIZE_MAX;
  arena_.device = true;
  arena_.skews = {kPageSize, 64};  // Worse than the padding allows for.
  EXPECT_TRUE(Refuses(kPageSize));
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Icm, AMisalignedRegionThatCannotBeUnmappedStaysCounted) {
  arena_.skews = {kPageSize};
  arena_.unmap_fails = true;
  EXPECT_TRUE(Refuses(kMiB));
  EXPECT_TRUE(Refuses(kMiB));
  EXPECT_EQ(arena_.requests.size(), 1);
  EXPECT_EQ(pool_->footprint().padding, kMiB);
  clock_.Idle(*pool_, 2 * kSecond);
  arena_.unmap_fails = false;
  clock_.Idle(*pool_, 2 * kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Icm, RefusesOddAndOverflowingSizes) {
  for (const size_t size : {size_t{0}, 2 * kKiB, 3 * kPageSize, 2 * kMiB, size_t{1} << 63}) {
    EXPECT_TRUE(Refuses(size)) << size;
  }
  for (const core::ChunkLimits limits :
       {core::ChunkLimits{3000, 64}, {size_t{1} << 63, 0}, {2048, 48}, {2048, 4096}}) {
    const auto pool = TestPools()->NewChunkPool(arena_, clock_, stats_, limits);
    EXPECT_NE(pool.status().message().find("power of two"), std::string::npos) << pool.status();
  }
  EXPECT_TRUE(arena_.requests.empty());
}

}  // namespace
}  // namespace neap::plugins
