#include "core/memory/host_arena.h"

#include <gtest/gtest.h>

#include "core/memory/test_support.h"

namespace neap::core {
namespace {

struct Device final : Registrar {
  neap_status Register(Region& /*region*/) override { return NEAP_OK; }
  neap_status Deregister(const Region& /*region*/) override {
    pins = pins && busy;
    return pins ? NEAP_SYSTEM_ERROR : NEAP_OK;
  }
  bool FencePassed(uint64_t /*fence*/) override { return true; }
  bool Pins(const Region& /*region*/) const override { return pins; }

  bool pins = false;
  bool busy = false;
};

class ArenaTest : public ::testing::Test {
 protected:
  ArenaTest() {
    budget_.SetLimit(32 * page_, 0, 0);
    arena_.set_registrar(&device_);
    EXPECT_EQ(arena_.Map(16 * page_, page_, region_), NEAP_OK);
  }
  ~ArenaTest() override {
    EXPECT_EQ(arena_.Unmap(region_), NEAP_OK);
    EXPECT_EQ(budget_.mapped() + account_.used + arena_.absent(), 0);
  }

  void SetUp() override {
    if (page_ != kPageSize) GTEST_SKIP() << "larger pages are never discarded";
  }

  // By the kernel's count, and by each of ours.
  void ExpectPages(size_t count, Urgency urgency = Urgency::kRoutine) {
    EXPECT_FALSE(arena_.Flush(urgency));
    EXPECT_EQ(ResidentBytes(region_.data, region_.size), count * page_);
    EXPECT_EQ(account_.used, count * page_);
    EXPECT_EQ(budget_.mapped(), count * page_);
    EXPECT_EQ(arena_.absent(), region_.size - count * page_);
  }

  const size_t page_ = SystemPageSize();
  Stats stats_;
  Budget budget_{stats_};
  Account account_;
  Mapper mapper_;
  Device device_;
  HostArena arena_{budget_, &account_, mapper_};
  Region region_;
};

TEST_F(ArenaTest, PagesAreCountedOnceHoweverOftenAPluginNamesThem) {
  region_.data[0] = region_.data[9 * page_] = std::byte{7};
  arena_.Discard(region_, page_, 4 * page_);
  arena_.Discard(region_, page_, 8 * page_);
  ExpectPages(8);
  EXPECT_EQ(region_.data[0], std::byte{7});
  EXPECT_EQ(region_.data[9 * page_], std::byte{7});
  ASSERT_TRUE(arena_.Populate(region_, 0, 3 * page_));
  ASSERT_TRUE(arena_.Populate(region_, 0, 3 * page_));
  ExpectPages(10);
}

TEST_F(ArenaTest, OnlyWholePagesInsideTheRegionGo) {
  arena_.Discard(region_, page_ / 2, 2 * page_);
  arena_.Discard(region_, 8 * page_, 9 * page_);
  arena_.Discard(region_, SIZE_MAX, 2 * page_);
  ExpectPages(15);
  EXPECT_FALSE(arena_.Populate(region_, page_, 16 * page_));
  ASSERT_TRUE(arena_.Populate(region_, page_ * 3 / 2, 1));
  ExpectPages(16);
}

TEST_F(ArenaTest, PagesComeBackOnlyIfAllFitTheBudget) {
  arena_.Discard(region_, 0, 8 * page_);
  ExpectPages(8);
  Region other;
  ASSERT_EQ(arena_.Map(20 * page_, page_, other), NEAP_OK);
  EXPECT_FALSE(arena_.Populate(region_, 0, 5 * page_));
  EXPECT_FALSE(arena_.MakeWhole(region_));
  EXPECT_TRUE(arena_.Populate(region_, 0, 4 * page_));
  ASSERT_EQ(arena_.Unmap(other), NEAP_OK);
  ExpectPages(12);
}

TEST_F(ArenaTest, APinnedRegionIsWholeUntilItsDeviceLetsGo) {
  arena_.Discard(region_, 0, 4 * page_);
  ExpectPages(12);
  ASSERT_TRUE(arena_.MakeWhole(region_));
  device_.pins = true;
  arena_.Discard(region_, 8 * page_, 4 * page_);
  ASSERT_TRUE(arena_.Populate(region_, 0, page_));
  ExpectPages(16);
  device_.busy = true;
  ExpectPages(16, Urgency::kNow);
  device_.busy = false;
  ExpectPages(9, Urgency::kNow);
}

TEST_F(ArenaTest, PagesThatAreWantedAgainBeforeTheyHaveGoneStay) {
  arena_.Discard(region_, 0, 4 * page_);
  ASSERT_TRUE(arena_.Populate(region_, 0, 2 * page_));
  region_.data[0] = std::byte{7};
  ExpectPages(14);
  EXPECT_EQ(region_.data[0], std::byte{7});
}

TEST_F(ArenaTest, AReservationCostsNothingAndServesOnce) {
  const uint64_t space = arena_.Reserve(24 * page_);
  ASSERT_NE(space, 0);
  ExpectPages(16);
  Region part;
  ASSERT_EQ(arena_.MapAt(space + 4 * page_, 8 * page_, false, part), NEAP_OK);
  EXPECT_EQ(ResidentBytes(part.data, part.size), 8 * page_);
  EXPECT_EQ(budget_.mapped(), 24 * page_);
  Region again;
  EXPECT_EQ(arena_.MapAt(space + 12 * page_, page_, false, again), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(arena_.MapAt(arena_.Reserve(page_), 2 * page_, false, again), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(arena_.MapAt(arena_.Reserve(9 * page_), 9 * page_, false, again), NEAP_BUDGET_FULL);
  ASSERT_EQ(arena_.Unmap(part), NEAP_OK);
}

}  // namespace
}  // namespace neap::core
