#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <new>
#include <thread>
#include <vector>

namespace {
thread_local int pauses = 0;
}  // namespace
#define NEAP_ATTACH_PAUSE() (++pauses)

#include "neap_plugin.h"
#include "plugins/test_arena.h"
#include "plugins/test_pools.h"

namespace neap::plugins {
namespace {

using core::kMiB;
using core::kMillisecond;
using core::kNever;
using core::kPageSize;
using core::kSecond;
using core::Urgency;
using Pages = std::vector<std::byte*>;

constexpr size_t kUnitPages = 64;
constexpr size_t kUnit = kUnitPages * kPageSize;
constexpr uint64_t kLockedAndAttached = NEAP_ATTACH_LOCKED | NEAP_ATTACH_ATTACHED;

class Dca : public testing::Test {
 protected:
  Dca() { Start({}); }
  ~Dca() override {
    pool_.reset();
    EXPECT_EQ(arena_.mapped, 0);
  }

  void Start(const OptionValues& options, size_t unit_size = 0) {
    pool_ = *TestPools("nsge", {{Role::kPages, options}})
                 ->NewPagePool(arena_, clock_, stats_, unit_size);
  }

  Pages Take(size_t count) {
    Pages pages(count);
    pages.resize(pool_->Allocate(pages));
    return pages;
  }

  void Idle(core::Duration duration) { clock_.Idle(*pool_, duration); }

  std::byte* Post(core::Attachment& attachment) const {
    const auto pages = attachment.Acquire();
    std::byte* first = pages.empty() ? nullptr : pages[0];
    attachment.Release(clock_.now);
    return first;
  }

  TestArena arena_;
  TestClock clock_;
  core::PoolStats stats_;
  uint64_t status_ = 0;
  std::unique_ptr<core::PagePool> pool_;
};

TEST_F(Dca, HandsOutAscendingNeighboursEvenAfterAReversedFree) {
  const Pages pages = Take(kUnitPages);
  for (size_t i = 1; i < kUnitPages; ++i) ASSERT_EQ(pages[i], pages[i - 1] + kPageSize);
  pool_->Free(Pages(pages.rbegin(), pages.rend()));
  EXPECT_EQ(Take(kUnitPages), pages);
  EXPECT_EQ(stats_.grown_bytes.get(), kUnit);
}

TEST_F(Dca, FillsTheFullestUnitFirst) {
  const Pages fuller = Take(kUnitPages);
  const Pages emptier = Take(kUnitPages);
  const Pages empty = Take(kUnitPages);
  pool_->Free(std::span(fuller).first(4));
  pool_->Free(std::span(emptier).first(40));
  pool_->Free(empty);
  EXPECT_EQ(Take(5), (Pages{fuller[0], fuller[1], fuller[2], fuller[3], emptier[0]}));
}

TEST_F(Dca, ReturnsABurstInSmallStepsWithinThreeSeconds) {
  pool_->Free(Take(250 * kMiB / kPageSize));
  // The slower case: a busy node, which does not call when asked but every 50 ms.
  for (int step = 0; step < 60; ++step) {
    const size_t before = arena_.mapped;
    pool_->Shrink(clock_.now += 50 * kMillisecond, Urgency::kRoutine);
    ASSERT_LE(before - arena_.mapped, 8 * kMiB);
  }
  EXPECT_EQ(arena_.mapped, 0);
  EXPECT_EQ(pool_->Shrink(clock_.now, Urgency::kRoutine), kNever);
  EXPECT_EQ(stats_.shrink_released_bytes.get(), 250 * kMiB);
  EXPECT_EQ(stats_.shrink_runs.get(), 32);
}

TEST_F(Dca, ASwingingLoadAndEmptyPollsMapNothing) {
  for (int swing = 0; swing < 100; ++swing) {
    const Pages pages = Take(10 * kUnitPages);
    Idle(100 * kMillisecond);
    pool_->Free(pages);
    for (int poll = 0; poll < 100; ++poll) Idle(kMillisecond);
  }
  EXPECT_EQ(arena_.requests.size(), 10);
  EXPECT_EQ(arena_.unmaps, 0);
}

TEST_F(Dca, ATrickleDoesNotKeepABurstAlive) {
  pool_->Free(Take(20 * kUnitPages));
  for (int i = 0; i < 40; ++i) {
    pool_->Free(Take(1));
    Idle(50 * kMillisecond);
  }
  EXPECT_EQ(arena_.mapped, kUnit);
}

TEST_F(Dca, KeptPagesStrandOnlyTheirOwnUnits) {
  const Pages pages = Take(64'000);
  for (size_t i = 0; i < 64; ++i) pool_->Free(std::span(pages).subspan(i * 1000 + 1, 999));
  Idle(3 * kSecond);
  EXPECT_EQ(arena_.mapped, 64 * kUnit);
  EXPECT_EQ(pool_->footprint().in_use, 64 * kPageSize);
  EXPECT_EQ(pool_->footprint().stranded, 64 * (kUnit - kPageSize));
  EXPECT_EQ(pool_->footprint().cached, pool_->footprint().stranded);
}

TEST_F(Dca, OnlyAShortBudgetCrossesTheMinimum) {
  Start({{"min_size", 2 * kUnit + 1}});
  pool_->Free(Take(8 * kUnitPages));
  Idle(10 * kSecond);
  EXPECT_EQ(arena_.mapped, 3 * kUnit);
  EXPECT_EQ(pool_->Shrink(clock_.now, Urgency::kRoutine), kNever);
  pool_->Shrink(clock_.now, Urgency::kNow);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Dca, WithShrinkingOffOnlyAShortBudgetReleases) {
  Start({{"shrink", 0}});
  pool_->Free(Take(1));
  Idle(100 * kSecond);
  EXPECT_EQ(arena_.mapped, kUnit);
  pool_->Shrink(clock_.now, Urgency::kNow);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Dca, NewOptionsApplyToWhatIsIdleAlready) {
  Start({{"idle_time", 1000 * kSecond.count()}, {"hysteresis", 1000 * kSecond.count()}});
  const auto attachment = pool_->NewAttachment(1, &status_);
  Post(*attachment);
  pool_->Free(Take(3 * kUnitPages));
  Idle(10 * kSecond);
  EXPECT_EQ(status_, NEAP_ATTACH_ATTACHED);
  EXPECT_EQ(arena_.mapped, 4 * kUnit);

  TestPools("nsge", {{Role::kPages, {{"min_size", kUnit}}}})->Retune(*pool_);
  Idle(2 * kSecond);
  EXPECT_EQ(status_, 0);
  EXPECT_EQ(arena_.mapped, kUnit);
}

TEST_F(Dca, ReachesTheMaximumExactly) {
  Start({{"max_size", 100 * kPageSize}});
  EXPECT_EQ(Take(200).size(), 100);
  EXPECT_TRUE(Take(1).empty());
  EXPECT_EQ(arena_.peak, 100 * kPageSize);
  EXPECT_EQ(stats_.grow_failures.get(), 2);
}

TEST_F(Dca, TheHostsUnitLiftsTheMinimumAndMaximum) {
  Start({{"min_size", kUnit}, {"max_size", kUnit}}, 2 * kPageSize);
  pool_->Free(Take(200));
  EXPECT_EQ(arena_.requests.size(), 100);
  Idle(3 * kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Dca, AUnitThatCannotBeDeregisteredStaysCountedAndIsRetried) {
  pool_->Free(Take(1));
  arena_.unmap_fails = true;
  Idle(3 * kSecond);
  EXPECT_EQ(arena_.unmaps, 3);
  EXPECT_EQ(pool_->footprint().cached, kUnit);
  EXPECT_EQ(stats_.shrink_runs.get(), 0);
  arena_.unmap_fails = false;
  Idle(kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Dca, CountsShrinkTimeAndOnlyPromptRegrowth) {
  pool_->Free(Take(1));
  clock_.tick = core::Duration(7);
  pool_->Shrink(clock_.now, Urgency::kNow);
  EXPECT_EQ(stats_.shrink_nanos.get(), 7);
  pool_->Free(Take(3 * kUnitPages));
  EXPECT_EQ(stats_.regrown_bytes.get(), kUnit);
  Idle(10 * kSecond);
  Take(1);
  EXPECT_EQ(stats_.regrown_bytes.get(), kUnit);
  EXPECT_EQ(stats_.grown_bytes.get(), 5 * kUnit);
}

TEST_F(Dca, PagesAttachOnDemandAndGoOnceIdle) {
  const auto attachment = pool_->NewAttachment(2, &status_);
  EXPECT_EQ(arena_.mapped, 0);
  std::byte* const first = attachment->Acquire()[0];
  EXPECT_EQ(attachment->Acquire().size(), 2);
  EXPECT_EQ(pool_->footprint().in_use, 2 * kPageSize);
  attachment->Release(clock_.now);
  EXPECT_EQ(pool_->footprint().cached, kUnit);
  EXPECT_EQ(Post(*attachment), first);
  EXPECT_EQ(stats_.slow_attaches.get(), 1);
  EXPECT_EQ(stats_.fast_attaches.get(), 1);

  Idle(499 * kMillisecond);
  EXPECT_EQ(status_, NEAP_ATTACH_ATTACHED);
  Idle(10 * kMillisecond);
  EXPECT_EQ(status_, 0);
  Idle(kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Dca, AnAttachUsesAllTheGrowthThatItCauses) {
  Start({{"unit_size", kPageSize}});
  arena_.limit = 9 * kPageSize;
  EXPECT_EQ(pool_->NewAttachment(9, &status_)->Acquire().size(), 9);
  EXPECT_EQ(arena_.requests.size(), 9);
  EXPECT_EQ(status_, 0);
}

TEST_F(Dca, AFailedAttachLeavesItDetachedAndUnlocked) {
  arena_.limit = kUnit;
  const Pages held = Take(kUnitPages - 1);
  const auto attachment = pool_->NewAttachment(2, &status_);
  EXPECT_TRUE(attachment->Acquire().empty());
  EXPECT_EQ(status_, 0);
  EXPECT_EQ(pool_->footprint().cached, kPageSize);
  pool_->Free(held);
  EXPECT_EQ(attachment->Acquire().size(), 2);
}

TEST_F(Dca, IdleAttachmentsYieldBeforeThePoolRefuses) {
  arena_.limit = kUnit;
  uint64_t busy_status = 0;
  const auto idle = pool_->NewAttachment(2, &status_);
  const auto busy = pool_->NewAttachment(2, &busy_status);
  Post(*idle);
  busy->Acquire();
  EXPECT_EQ(Take(kUnitPages).size(), kUnitPages - 2);
  EXPECT_EQ(status_, 0);
}

TEST_F(Dca, BusyConnectionsDoNotPostponeAnIdleOne) {
  std::array<uint64_t, 65> words{};
  std::vector<std::unique_ptr<core::Attachment>> attachments;
  for (uint64_t& word : words) Post(*attachments.emplace_back(pool_->NewAttachment(1, &word)));
  for (int round = 0; round < 11; ++round) {
    for (size_t i = 0; i < words.size(); i += 2) Post(*attachments[i]);
    Idle(50 * kMillisecond);
  }
  for (size_t i = 0; i < words.size(); ++i) {
    EXPECT_EQ(words[i], i % 2 == 0 ? NEAP_ATTACH_ATTACHED : 0) << i;
  }
  EXPECT_EQ(stats_.slow_attaches.get(), words.size());
}

TEST_F(Dca, PagesWithWorkOutstandingAreNeverReclaimed) {
  const auto attachment = pool_->NewAttachment(1, &status_);
  Post(*attachment);
  Idle(499 * kMillisecond);
  std::byte* const page = attachment->Acquire()[0];
  status_ = 0;  // Not even if another process forges the word.
  Idle(10 * kSecond);
  pool_->Shrink(clock_.now, Urgency::kNow);
  const Pages others = Take(2 * kUnitPages);
  EXPECT_EQ(std::count(others.begin(), others.end(), page), 0);
  EXPECT_EQ(arena_.unmaps, 0);
}

TEST_F(Dca, AForcedAttachTakesFreshPagesAndLeavesTheLockAlone) {
  const auto attachment = pool_->NewAttachment(1, &status_);
  std::byte* const attached = Post(*attachment);
  ASSERT_EQ(neap_attach_lock(&status_, 1), NEAP_ATTACH_ATTACHED);
  EXPECT_NE(attachment->Acquire()[0], attached);
  Idle(10 * kSecond);
  EXPECT_EQ(pool_->footprint().in_use, kPageSize);
  attachment->Release(clock_.now);
  EXPECT_EQ(status_, kLockedAndAttached);
  EXPECT_EQ(stats_.forced_attaches.get(), 1);

  // With no fresh page to be had, the poster has to wait.
  arena_.limit = kUnit;
  const Pages rest = Take(kUnitPages);
  EXPECT_EQ(Post(*attachment), nullptr);
  EXPECT_EQ(status_, kLockedAndAttached);
  neap_attach_unlock(&status_, false);
  EXPECT_EQ(Post(*attachment), attached);
  EXPECT_EQ(stats_.slow_attaches.get(), 2);
}

TEST_F(Dca, AMissingOrForgedStatusWordTakesTheSlowPath) {
  status_ = NEAP_ATTACH_ATTACHED;
  EXPECT_NE(Post(*pool_->NewAttachment(1, &status_)), nullptr);
  EXPECT_NE(Post(*pool_->NewAttachment(1, nullptr)), nullptr);
  EXPECT_EQ(stats_.slow_attaches.get(), 2);
  EXPECT_EQ(stats_.fast_attaches.get(), 0);
}

TEST_F(Dca, TheLockIsTriedExactlyAsOftenAsAsked) {
  status_ = kLockedAndAttached;
  pauses = 0;
  EXPECT_EQ(neap_attach_lock(&status_, 10), NEAP_ATTACH_LOCKED);
  EXPECT_EQ(pauses, 9);
  EXPECT_EQ(status_, kLockedAndAttached);
}

// Only the status word orders the two sides: the counters are relaxed, so that they hide no race.
struct Race {
  static constexpr int kReclaims = 200;

  void Reclaim() {
    for (int reclaims = 0; reclaims < kReclaims; std::this_thread::yield()) {
      const int seen = neap_attach_lock(&status, 1);
      if (seen == NEAP_ATTACH_LOCKED) continue;
      if (seen == NEAP_ATTACH_ATTACHED) {
        // Now and then it stalls with the lock, until a whole post has had to go round it.
        const int until = posts.load(std::memory_order_relaxed) + (++reclaims % 10 == 0 ? 2 : 0);
        do {
          std::memset(page, 0xff, kPageSize);
          std::this_thread::yield();
        } while (posts.load(std::memory_order_relaxed) < until);
      }
      neap_attach_unlock(&status, false);
    }
    done.store(true, std::memory_order_relaxed);
  }

  uint64_t status = 0;
  std::byte* page = nullptr;  // Guarded by the lock bit.
  std::atomic<int> posts = 0;
  std::atomic<bool> done = false;
};

class DcaRace : public Dca {
 protected:
  // A page that is never freed keeps the one unit, which a child process also has.
  DcaRace() : race_(*new(Take(1)[0]) Race) {}

  void PostUntilDone() {
    const auto attachment = pool_->NewAttachment(1, &race_.status);
    int spoiled = 0;
    for (int i = 0; !race_.done.load(std::memory_order_relaxed); ++i) {
      const uint64_t forced = stats_.forced_attaches.get();
      std::byte* const page = attachment->Acquire()[0];
      if (stats_.forced_attaches.get() == forced) race_.page = page;
      std::memset(page, i % 255, kPageSize);
      if (i % 3 == 0) std::this_thread::yield();
      spoiled += std::memchr(page, 0xff, kPageSize) != nullptr ? 1 : 0;
      attachment->Release(clock_.now);
      race_.posts.store(i + 1, std::memory_order_relaxed);
      if (i % 7 == 0) pool_->Shrink(clock_.now += kSecond, Urgency::kRoutine);
      if (i % 2 == 0) std::this_thread::yield();
    }
    EXPECT_EQ(spoiled, 0);
    EXPECT_GE(stats_.forced_attaches.get(), Race::kReclaims / 10);
    EXPECT_GE(stats_.slow_attaches.get(), Race::kReclaims);
    EXPECT_EQ(pool_->footprint().in_use, kPageSize);
  }

  Race& race_;
};

TEST_F(DcaRace, APosterAndAnotherThreadNeverShareAPage) {
  std::thread reclaimer([this] { race_.Reclaim(); });
  PostUntilDone();
  reclaimer.join();
}

TEST_F(DcaRace, APosterAndAnotherProcessNeverShareAPage) {
  const pid_t reclaimer = fork();
  ASSERT_GE(reclaimer, 0);
  if (reclaimer == 0) {
    alarm(60);  // In case the poster dies.
    race_.Reclaim();
    _exit(0);
  }
  PostUntilDone();
  int status = -1;
  waitpid(reclaimer, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(DcaThreads, PoolsFromOneFactoryShareNothing) {
  const auto factory = TestPools();
  const auto churn = [&] {
    TestArena arena;
    TestClock clock;
    core::PoolStats stats;
    const auto pool = *factory->NewPagePool(arena, clock, stats, 0);
    for (int i = 0; i < 50; ++i) {
      Pages pages(100);
      pool->Free(std::span(pages).first(pool->Allocate(pages)));
      clock.Idle(*pool, 2 * kSecond);
    }
    EXPECT_EQ(arena.unmaps, 100);
  };
  std::thread other(churn);
  churn();
  other.join();
}

}  // namespace
}  // namespace neap::plugins
