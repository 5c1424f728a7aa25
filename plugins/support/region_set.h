// The regions of one pool: which to allocate from next, and when to give an empty one back.
//
// A region in use has a rank, which grows with its room. Allocation takes the lowest rank that
// fits, so that the emptier regions drain. Empty regions are reused newest first and released
// oldest first, so a load keeps just as many as its swings reach.
//
// Ownership: it unmaps its regions when it is destroyed. Threading: that of its pool.
#ifndef NEAP_PLUGINS_SUPPORT_REGION_SET_H_
#define NEAP_PLUGINS_SUPPORT_REGION_SET_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <new>
#include <utility>

#include "neap_plugin.h"
#include "plugins/support/table.h"

namespace neap::support {

struct ShrinkPolicy {
  bool enabled = true;
  int64_t hysteresis = 0;
  size_t step = 0;
  size_t floor = 0;
};

inline constexpr neap_plugin_option kShrinkOption = {
    "shrink", NEAP_OPTION_FLAG,
    1,        0,
    1,        "Give idle memory back. If off, it goes back only when the budget is short.",
    true};
// Ten periods of a load that swings every 100 ms, and a third of the 3 s in which a burst must go.
inline constexpr neap_plugin_option kHysteresisOption = {
    "hysteresis", NEAP_OPTION_NANOSECONDS,
    kSecond,      0,
    kHour,        "How long memory must lie unused before it is given back.",
    true};
// Even at one step in 50 ms, this returns 250 MiB in 1.6 s.
inline constexpr neap_plugin_option kShrinkStepOption = {
    "shrink_step", NEAP_OPTION_BYTES,
    8 * kMiB,      kPageSize,
    kGiB,          "How much is given back before traffic gets its turn again.",
    true};

// Traffic has at least this long between two steps.
inline constexpr int64_t kStepInterval = 5 * kMillisecond;

template <typename State>
class RegionSet {
 public:
  static constexpr unsigned kFull = 0;
  static constexpr unsigned kEmpty = 63;

  struct Entry {
    const neap_plugin_region* region;
    State state;
    unsigned rank = kEmpty;
    int64_t release_at = kUndated;
    typename std::list<Entry>::iterator position{};
  };

  RegionSet(const neap_plugin_host& host, ShrinkPolicy policy) : host_(host), policy_(policy) {}
  RegionSet(const RegionSet&) = delete;
  RegionSet& operator=(const RegionSet&) = delete;
  ~RegionSet() {
    for (const auto& [address, entry] : by_address_) host_.unmap(host_.context, entry->region);
  }

  size_t mapped() const { return mapped_; }
  void set_policy(ShrinkPolicy policy) {
    policy_ = policy;
    for (Entry& entry : ranks_[kEmpty]) entry.release_at = kUndated;
  }

  // Takes over a mapped region, as an empty one whose State is made from `args`. If the heap is
  // exhausted, unmaps it and returns null.
  template <typename... Args>
  Entry* Add(const neap_plugin_region* region, Args... args) {
    try {
      std::list<Entry> node;
      Entry& entry = node.emplace_back(Entry{region, State(args...)});
      entry.position = node.begin();
      by_address_.emplace(region->address, &entry);
      ranks_[kEmpty].splice(ranks_[kEmpty].begin(), node);
      occupied_ |= Bit(kEmpty);
      mapped_ += region->length;
      return &entry;
    } catch (const std::bad_alloc&) {
      host_.unmap(host_.context, region);
      return nullptr;
    }
  }

  // The fullest region of at least that rank, or null.
  Entry* Best(unsigned rank) {
    const uint64_t fitting = occupied_ >> rank;
    return fitting == 0 ? nullptr : &ranks_[rank + std::countr_zero(fitting)].front();
  }

  // The region that holds `address`, or null.
  Entry* Find(uint64_t address) {
    if (recent_ != nullptr && Holds(*recent_, address)) return recent_;
    const auto found = by_address_.lower_bound(address);
    if (found == by_address_.end() || !Holds(*found->second, address)) return nullptr;
    return recent_ = found->second;
  }

  static bool Holds(const Entry& entry, uint64_t address) {
    return address - entry.region->address < entry.region->length;
  }

  void Rank(Entry& entry, unsigned rank) {
    if (rank == entry.rank) return;
    ranks_[rank].splice(ranks_[rank].begin(), ranks_[entry.rank], entry.position);
    if (ranks_[entry.rank].empty()) occupied_ &= ~Bit(entry.rank);
    occupied_ |= Bit(rank);
    entry.rank = rank;
    entry.release_at = kUndated;
  }

  // As the ABI's shrink(). Passes the State of each region that goes to `on_release`.
  template <typename OnRelease>
  int64_t Shrink(int64_t now, bool urgent, OnRelease on_release) {
    if (!urgent && !policy_.enabled) return NEAP_PLUGIN_NEVER;
    std::list<Entry>& empty = ranks_[kEmpty];
    // Regions are dated here, so that a free never reads the clock.
    for (Entry& entry : empty) {
      if (entry.release_at != kUndated) break;
      entry.release_at = now + policy_.hysteresis;
    }

    size_t work = 0;
    for (size_t left = empty.size(); left > 0; --left) {
      Entry& oldest = empty.back();
      const size_t length = oldest.region->length;
      if (!urgent) {
        if (mapped_ - length < policy_.floor) return NEAP_PLUGIN_NEVER;
        if (oldest.release_at > now || work >= policy_.step) break;
      }
      work += length;
      const uint64_t address = oldest.region->address;
      if (host_.unmap(host_.context, oldest.region)) {
        on_release(std::as_const(oldest.state));
        mapped_ -= length;
        by_address_.erase(address);
        recent_ = nullptr;
        empty.pop_back();
      } else {
        oldest.release_at = now + std::max(policy_.hysteresis, kRetryInterval);
        empty.splice(empty.begin(), empty, oldest.position);
      }
    }
    if (empty.empty()) occupied_ &= ~Bit(kEmpty);
    if (empty.empty() || !policy_.enabled) return NEAP_PLUGIN_NEVER;
    return std::max(empty.back().release_at, now + kStepInterval);
  }

 private:
  static constexpr int64_t kUndated = NEAP_PLUGIN_NEVER;
  static constexpr int64_t kRetryInterval = kSecond;  // After the host could not unmap.

  static constexpr uint64_t Bit(unsigned rank) { return uint64_t{1} << rank; }

  const neap_plugin_host& host_;
  ShrinkPolicy policy_;
  std::array<std::list<Entry>, kEmpty + 1> ranks_;  // Splicing between them never allocates.
  uint64_t occupied_ = 0;                           // A bit for each rank that has a region.
  std::map<uint64_t, Entry*, std::greater<>> by_address_;
  Entry* recent_ = nullptr;
  size_t mapped_ = 0;
};

}  // namespace neap::support

#endif  // NEAP_PLUGINS_SUPPORT_REGION_SET_H_
