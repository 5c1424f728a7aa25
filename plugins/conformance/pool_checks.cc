// What every pages, records and chunks plugin must do, whatever its policy.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "plugins/conformance/subject.h"

namespace neap::plugins::conformance {
namespace {

constexpr size_t kRecord = NEAP_PLUGIN_RECORD_SIZE;
constexpr int64_t kYear = core::kSecond.count() * 3600 * 24 * 365;

// Drives any of the three roles in the same way.
class Pool : public Subject {
 public:
  using Subject::Subject;

  size_t count() const { return live_.size(); }
  size_t Random(size_t bound) { return random_() % bound; }

  // One batch of pages, or that many records or chunks. Returns how many it got.
  size_t Allocate(size_t wanted) {
    const size_t before = count();
    if (table().role == NEAP_PLUGIN_PAGES) {
      std::vector<void*> pages(wanted);
      const size_t taken =
          Either(table().allocate_pages, table().allocate_kept_pages)(self(), pages.data(), wanted);
      Require(taken <= wanted, "it counted more pages than were asked for");
      for (size_t i = 0; i < taken; ++i) Keep({reinterpret_cast<uintptr_t>(pages[i]), kPage});
    } else {
      const bool records = table().role == NEAP_PLUGIN_RECORDS;
      for (size_t i = 0; i < wanted; ++i) {
        if (!(records ? AllocateRecord() : AllocateChunk(RandomChunkSize()))) break;
      }
    }
    return count() - before;
  }

  void MustAllocate(size_t wanted) {
    Require(Allocate(wanted) > 0, "it gave nothing, although the host had memory");
  }

  bool AllocateChunk(size_t length) {
    uint64_t offset = 0;
    const neap_plugin_region* region =
        Either(table().allocate_chunk, table().allocate_kept_chunk)(self(), length, &offset);
    if (region == nullptr) return false;
    Require(Gave(region) && offset + length <= region->length,
            "a chunk lies outside the region that it names");
    Keep({region->address + offset, length});
    return true;
  }

  // Stops owning a piece chosen at random. It is still tracked.
  Piece Pick() {
    std::swap(live_[Random(count())], live_.back());
    const Piece piece = live_.back();
    live_.pop_back();
    return piece;
  }

  bool TryFree(Piece piece, uint64_t fence = 0) {
    void* data = reinterpret_cast<void*>(piece.address);
    if (table().role == NEAP_PLUGIN_PAGES) return table().free_pages(self(), &data, 1);
    if (table().role == NEAP_PLUGIN_RECORDS) return table().free_record(self(), data, 1);
    return table().free_chunk(self(), piece.address, piece.length, fence);
  }

  void Free(size_t wanted) {
    std::vector<void*> pages;
    bool freed = true;
    for (; wanted > 0 && count() > 0; --wanted) {
      const Piece piece = Pick();
      Forget(piece);
      if (table().role == NEAP_PLUGIN_PAGES) {
        pages.push_back(reinterpret_cast<void*>(piece.address));
      } else {
        freed &= TryFree(piece);
      }
    }
    if (!pages.empty()) freed = table().free_pages(self(), pages.data(), pages.size());
    Require(freed, "it refused to free what it had handed out");
  }

  int64_t Shrink(bool urgent) { return table().shrink(self(), conditions().now, urgent); }

  // Calls shrink() when it asks, until it asks no more.
  void Settle() {
    for (int calls = 0; calls < 100'000; ++calls) {
      const int64_t next = Shrink(false);
      if (next == NEAP_PLUGIN_NEVER) return;
      conditions().now = std::max(next, conditions().now + core::kMillisecond.count());
    }
    Require(false, "shrink() asks to be called for ever, although nothing happens");
  }

  void RequireDrains() {
    Free(count());
    Shrink(true);
    Require(held() == 0, "an urgent shrink() kept memory, although none is in use");
  }

  neap_plugin_usage Usage() {
    neap_plugin_usage usage{.size = sizeof(usage)};
    table().usage(self(), &usage);
    Require(usage.in_use + usage.hot + usage.stranded <= held() && usage.padding <= usage.in_use,
            "usage() reports more than is mapped");
    return usage;
  }

  void Churn(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      // The load rises and falls, so that regions fill, fragment and drain.
      const size_t target = round / 50 % 2 == 0 ? 300 : 10;
      if (count() < Random(2 * target)) {
        Allocate(1 + Random(64));
      } else {
        Free(1 + Random(64));
      }
      conditions().now += 100 * core::kMillisecond.count();
      Shrink(Random(20) == 0);

      size_t bytes = 0;
      for (const Piece& piece : live_) bytes += piece.length;
      const neap_plugin_usage usage = Usage();
      // A record may take up more than its own size.
      const bool exact = table().role != NEAP_PLUGIN_RECORDS || bytes == 0;
      Require(exact ? usage.in_use - usage.padding == bytes : usage.in_use >= bytes,
              "usage() miscounts what is in use");
    }
  }

 private:
  template <typename Function>
  Function Either(Function plain, Function optional) {
    return optional != nullptr && Random(2) == 0 ? optional : plain;
  }

  size_t RandomChunkSize() {
    const size_t min = info().min_chunk_size;
    return min << Random(std::bit_width(info().unit_size / min));
  }

  bool AllocateRecord() {
    const auto* record = static_cast<const uint8_t*>(table().allocate_record(self(), 1));
    if (record == nullptr) return false;
    Require(std::count(record, record + kRecord, 0) == kRecord, "a record is not zeroed");
    Keep({reinterpret_cast<uintptr_t>(record), kRecord});
    return true;
  }

  void Keep(Piece piece) {
    Require(piece.address % piece.length == 0, "it handed out memory not aligned to its size");
    Track(piece);
    live_.push_back(piece);
  }

  std::vector<Piece> live_;
  std::minstd_rand random_;  // Its default seed, so that a failure repeats.
};

void SurvivesChurn(const Candidate& candidate) {
  Pool pool(candidate);
  pool.MustAllocate(1);
  pool.Churn(400);
  pool.RequireDrains();
}

void ReusesMemory(const Candidate& candidate) {
  Pool pool(candidate);
  pool.MustAllocate(1);
  pool.conditions().limit = pool.held();
  for (int round = 0; round < 1000; ++round) {
    pool.Free(1);
    pool.MustAllocate(1);
  }
}

void SurvivesRefusal(const Candidate& candidate) {
  Pool pool(candidate);
  pool.conditions().limit = 0;
  Require(pool.Allocate(8) == 0, "it handed out memory that the host had refused");
  pool.conditions().limit = 2 * pool.info().unit_size;
  pool.Churn(100);
  pool.RequireDrains();
  pool.conditions().limit = SIZE_MAX;
  pool.MustAllocate(8);
}

void SchedulesShrinking(const Candidate& candidate) {
  Pool pool(candidate);
  pool.MustAllocate(300);
  for (const size_t kept : {3, 0}) {
    pool.Free(pool.count() - std::min(kept, pool.count()));
    pool.Settle();
    const size_t settled = pool.held();
    pool.conditions().now += kYear;
    pool.Shrink(false);
    Require(pool.held() == settled, "shrink() said never, and later had more to release");
  }
}

void SurvivesFailedUnmap(const Candidate& candidate) {
  Pool pool(candidate);
  pool.conditions().unmap_fails = true;
  pool.MustAllocate(100);
  pool.Churn(100);
  pool.Free(pool.count());
  pool.Shrink(true);
  pool.conditions().unmap_fails = false;
  pool.RequireDrains();
}

void DetectsBadFrees(const Candidate& candidate) {
  Pool pool(candidate);
  Pool other(candidate);
  pool.MustAllocate(8);
  other.MustAllocate(1);
  Require(!pool.TryFree(other.Pick()), "it accepted another instance's memory");
  const Piece piece = pool.Pick();
  Require(!pool.TryFree({piece.address + 8, piece.length}), "it accepted an inner pointer");
  pool.Forget(piece);
  Require(pool.TryFree(piece), "it refused to free what it had handed out");
  Require(!pool.TryFree(piece), "it accepted a second free");
  pool.Churn(20);
  pool.RequireDrains();
}

void TakesTheHostsUnit(const Candidate& candidate) {
  for (const size_t unit : {kPage, 16 * kPage, 512 * kPage}) {
    Pool pool(candidate, {.unit_size = unit});
    Require(pool.info().unit_size == unit, "it ignores the config's unit_size");
    pool.MustAllocate(1);
    Require(pool.held() == unit, "it grew by another step than its unit_size");
    pool.Churn(20);
  }
}

void HonoursFences(const Candidate& candidate) {
  Pool pool(candidate);
  pool.MustAllocate(40);
  std::vector<std::pair<uint64_t, Piece>> hot;
  while (pool.count() > 0) {
    const auto& [fence, piece] = hot.emplace_back(1 + pool.Random(4), pool.Pick());
    Require(pool.TryFree(piece, fence), "it refused to free what it had handed out");
    Require(!pool.TryFree(piece), "it accepted a second free of a hot chunk");
  }
  for (uint64_t passed = 0; passed <= 4; ++passed) {
    pool.conditions().passed_fence = passed;
    size_t hot_bytes = 0;
    for (const auto& [fence, piece] : hot) {
      if (fence == passed) pool.Forget(piece);
      if (fence > passed) hot_bytes += piece.length;
    }
    pool.Churn(20);
    pool.Free(pool.count());
    pool.Shrink(true);
    Require(pool.Usage().hot == hot_bytes, "usage() miscounts what is hot");
    Require(hot_bytes == 0 || pool.Shrink(false) != NEAP_PLUGIN_NEVER,
            "shrink() said never, although a fence may yet pass");
  }
  pool.RequireDrains();
}

void AlignsMisalignedRegions(const Candidate& candidate) {
  for (const size_t pages : {1, 2, 7, 15}) {
    Pool pool(candidate, {.unit_size = 16 * kPage});
    pool.conditions().misalignment = pages * kPage;
    Require(pool.AllocateChunk(16 * kPage), "it gave up on a host that does not align");
    pool.Churn(20);
    pool.RequireDrains();
  }
}

void ServesDeviceMemory(const Candidate& candidate) {
  for (const size_t misalignment : {0, 64, 1984}) {
    Pool pool(candidate, {.unit_size = 2048, .min_chunk_size = 64});
    pool.conditions() = {.misalignment = misalignment, .device = true};
    Require(pool.info().min_chunk_size <= 64 && pool.AllocateChunk(64),
            "it does not serve the config's min_chunk_size");
    pool.Churn(50);
    pool.RequireDrains();
  }
}

void AttachesAllOrNothing(const Candidate& candidate) {
  Pool pool(candidate, {.unit_size = 2 * kPage});
  uint64_t status = NEAP_ATTACH_LOCKED;
  neap_plugin_attachment attachment{.status = &status, .page_count = 3};
  pool.conditions().limit = 2 * kPage;
  Require(!pool.table().attach(pool.self(), &attachment) && attachment.pages == nullptr,
          "it attached fewer pages than were asked for");
  pool.RequireDrains();
  pool.conditions().limit = 4 * kPage;
  Require(pool.table().attach(pool.self(), &attachment), "it did not grow for an attachment");
  pool.table().detach(pool.self(), &attachment);
  Require(attachment.pages == nullptr, "detach() left the pages set");
  Require(status == NEAP_ATTACH_LOCKED, "it changed a status word that the host had locked");
  pool.RequireDrains();
}

void ReclaimsOnlyUnderTheLock(const Candidate& candidate) {
  Pool pool(candidate);
  uint64_t status = NEAP_ATTACH_LOCKED;
  neap_plugin_attachment attachment{.status = &status, .page_count = 1};
  Require(pool.table().attach(pool.self(), &attachment), "it did not grow for an attachment");
  const Piece page{reinterpret_cast<uintptr_t>(attachment.pages[0]), kPage};
  pool.Track(page);
  pool.conditions().limit = pool.held();

  // Another reclaimer has the lock; then the poster has the pages, and the lock is forged as free.
  for (const bool posting : {false, true}) {
    const uint64_t word = NEAP_ATTACH_ATTACHED | (posting ? 0 : NEAP_ATTACH_LOCKED);
    status = word;
    attachment.idle_since = posting ? NEAP_PLUGIN_NEVER : pool.conditions().now;
    for (const bool urgent : {false, false, true}) {
      pool.conditions().now += kYear;
      pool.Shrink(urgent);
    }
    pool.Allocate(1024);
    Require(attachment.pages != nullptr, "it detached pages that another was using");
    Require(status == word, "it changed the status word of pages that another was using");
  }
  pool.Forget(page);
  attachment.idle_since = pool.conditions().now;
  pool.RequireDrains();
  Require(attachment.pages == nullptr && status == 0, "it reclaimed pages without saying so");
}

void SurvivesRefusedPages(const Candidate& candidate) {
  Pool pool(candidate);
  for (int round = 0; round < 5; ++round) {
    pool.conditions().limit = SIZE_MAX;
    pool.Allocate(300);  // It may be at a maximum of its own.
    pool.Free(pool.count() * 9 / 10);
    pool.Settle();
    pool.conditions().limit = pool.resident() + round * 8 * kPage;
    pool.Churn(20);
  }
  pool.RequireDrains();
}

void WorksWithTheFirstHost(const Candidate& candidate) {
  Pool pool(candidate, {}, Subject::Release::kFirst);
  pool.MustAllocate(1);
  pool.Churn(100);
  pool.RequireDrains();
}

void TakesHugePagesWhole(const Candidate& candidate) {
  for (const size_t misalignment : {size_t{0}, 3 * kPage}) {
    Pool pool(candidate, {.huge_page_size = 512 * kPage});
    pool.conditions().misalignment = misalignment;
    pool.MustAllocate(1);
    pool.Churn(50);
    pool.RequireDrains();
  }
}

void ReclaimsASharedRegion(const Candidate& candidate) {
  Pool pool(candidate, {.unit_size = kPage});
  uint64_t status = NEAP_ATTACH_LOCKED;
  const neap_plugin_region* region = pool.Share(&status);
  neap_plugin_attachment attachment{.status = &status, .page_count = region->length / kPage};
  const auto attach = [&] { return pool.table().attach_region(pool.self(), &attachment, region); };
  pool.conditions().limit = 0;
  Require(!attach() && attachment.handle == nullptr, "it attached a region that has no pages");
  pool.conditions().limit = SIZE_MAX;
  Require(attach() && pool.shared_has_pages(), "it did not populate a region that it attached");
  Require(status == NEAP_ATTACH_LOCKED, "it changed a status word that the host had locked");

  // The other process has the lock; this one is reading; the other has written since.
  for (const int obstacle : {0, 1, 2}) {
    const uint64_t word = NEAP_ATTACH_ATTACHED | (obstacle == 0 ? NEAP_ATTACH_LOCKED : 0);
    status = word;
    attachment.idle_since = obstacle == 1 ? NEAP_PLUGIN_NEVER : pool.conditions().now;
    pool.conditions().shared_is_needed = obstacle == 2;
    for (const bool urgent : {false, false, true}) {
      pool.conditions().now += kYear;
      pool.Shrink(urgent);
    }
    Require(attachment.handle != nullptr && pool.shared_has_pages() && status == word,
            "it reclaimed a region that another was using");
  }
  pool.conditions().shared_is_needed = false;
  pool.Shrink(true);
  Require(attachment.handle == nullptr && !pool.shared_has_pages() && status == 0,
          "an urgent shrink() kept an idle region, or did not say that it went");

  Require(attach(), "it did not attach a region again");
  pool.table().detach(pool.self(), &attachment);
  Require(attachment.handle == nullptr && pool.shared_has_pages(),
          "detach() did not just forget it");
}

}  // namespace

std::vector<Check> PoolChecks(const LoadedPlugin& plugin) {
  std::vector<Check> checks = {
      {"hands out distinct, aligned memory under a changing load", SurvivesChurn},
      {"reuses what is freed", ReusesMemory},
      {"comes up short when the host refuses, and recovers", SurvivesRefusal},
      {"says truly when it can next shrink", SchedulesShrinking},
      {"keeps a region that cannot be unmapped", SurvivesFailedUnmap},
      {"detects foreign and second frees", DetectsBadFrees},
      {"hands out no page that it has discarded, if it cannot have it back", SurvivesRefusedPages},
      {"asks no more of the first release's host than that has", WorksWithTheFirstHost},
  };
  if (plugin.role() != Role::kRecords) {
    checks.push_back({"grows by the unit that the host asks for", TakesTheHostsUnit});
  }
  if (plugin.role() == Role::kChunks) {
    checks.push_back({"keeps chunks hot until their fences pass", HonoursFences});
    checks.push_back({"aligns chunks in misaligned regions", AlignsMisalignedRegions});
    checks.push_back({"serves device memory without touching it", ServesDeviceMemory});
    checks.push_back({"asks only for whole huge pages", TakesHugePagesWhole});
  }
  if (plugin.role() == Role::kPages && plugin.table().attach != nullptr) {
    checks.push_back({"attaches all pages or none", AttachesAllOrNothing});
    checks.push_back({"reclaims only idle pages, under their lock", ReclaimsOnlyUnderTheLock});
  }
  if (plugin.role() == Role::kPages && plugin.table().attach_region != nullptr) {
    checks.push_back({"reclaims a shared region only when nobody needs it", ReclaimsASharedRegion});
  }
  return checks;
}

}  // namespace neap::plugins::conformance
