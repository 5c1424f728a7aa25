// An arena and a clock that a test steers, for pools from TestPools().
#ifndef NEAP_PLUGINS_TEST_ARENA_H_
#define NEAP_PLUGINS_TEST_ARENA_H_

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "core/memory/pools.h"

namespace neap::plugins {

// Its memory is shared with forked children, and resident only once touched.
struct TestArena final : core::Arena {
  using Request = std::pair<size_t, size_t>;  // Size and alignment.

  TestArena() = default;
  TestArena(const TestArena&) = delete;
  TestArena& operator=(const TestArena&) = delete;
  ~TestArena() override {
    if (space != nullptr) munmap(space, kSpace);
  }

  neap_status Map(size_t size, size_t alignment, core::Region& region) override {
    requests.emplace_back(size, alignment);
    if (size > limit - mapped) return NEAP_BUDGET_FULL;
    if (space == nullptr) {
      space = mmap(nullptr, kSpace, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      NEAP_ASSERT(space != MAP_FAILED);
      next = reinterpret_cast<uintptr_t>(space);
    }
    size_t skew = 0;
    if (!skews.empty()) {
      skew = skews.front();
      skews.erase(skews.begin());
      alignment = core::kMiB;
    }
    const uint64_t address = core::RoundUp(next, alignment) + skew;
    next = address + size;
    NEAP_ASSERT(next <= reinterpret_cast<uintptr_t>(space) + kSpace);
    region = {device ? nullptr : reinterpret_cast<std::byte*>(address), address, size};
    region.handle = &regions[address];
    regions[address] = region;
    mapped += size;
    peak = std::max(peak, mapped);
    return NEAP_OK;
  }

  neap_status Unmap(const core::Region& region) override {
    ++unmaps;
    if (unmap_fails) return NEAP_SYSTEM_ERROR;
    NEAP_ASSERT(regions.erase(region.address) == 1);
    mapped -= region.size;
    return NEAP_OK;
  }

  bool FencePassed(uint64_t fence) override { return fence <= passed_fence; }

  static constexpr size_t kSpace = 512 * core::kMiB;

  size_t limit = SIZE_MAX;
  std::vector<size_t> skews;  // The next regions start this far past a MiB boundary.
  bool device = false;
  bool unmap_fails = false;
  uint64_t passed_fence = 0;

  std::vector<Request> requests;
  size_t unmaps = 0;
  size_t mapped = 0;
  size_t peak = 0;
  std::map<uint64_t, core::Region> regions;  // A region's handle points at its entry.
  void* space = nullptr;
  uint64_t next = 0;
};

struct TestClock final : core::Clock {
  core::Time Now() const override { return now += tick; }

  // An idle node: it calls Shrink() once, and then only when that asks.
  void Idle(core::Pool& pool, core::Duration duration) {
    const core::Time end = now + duration;
    while (now <= end) now = pool.Shrink(now, core::Urgency::kRoutine);
    now = end;
  }

  mutable core::Time now{100 * core::kSecond};
  core::Duration tick{};  // What a reading costs.
};

}  // namespace neap::plugins

#endif  // NEAP_PLUGINS_TEST_ARENA_H_
