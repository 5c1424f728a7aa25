// The regions of one pool: which to allocate from next, and when to give their memory back.
//
// A region in use serves one lifetime, and has a rank, which grows with its room. Allocation takes
// the lowest rank that fits, so that the emptier regions drain. Empty regions are reused newest
// first and released oldest first, so a load keeps just as many as its swings reach. A region that
// stays partly used gives back the pages that stay free.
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
#include "plugins/support/page_ages.h"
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

enum Lifetime : uint8_t { kPassing, kKept };

template <typename State>
class RegionSet {
 public:
  static constexpr unsigned kFull = 0;
  static constexpr unsigned kEmpty = 63;

  struct Entry {
    const neap_plugin_region* region;
    State state;
    PageAges pages;
    unsigned rank = kEmpty;
    Lifetime lifetime = kPassing;
    bool aging = false;
    // When it is to be released if it is empty, or looked at if it is aging.
    int64_t due = kUndated;
    std::list<Entry>::iterator position{};
    std::list<Entry*>::iterator age_position{};
  };

  // Pages go back singly only if the pool's smallest piece is whole pages.
  RegionSet(const neap_plugin_host& host, ShrinkPolicy policy, size_t smallest_piece)
      : host_(host), policy_(policy), by_page_(smallest_piece >= kPageSize && IsExtended(host)) {}
  RegionSet(const RegionSet&) = delete;
  RegionSet& operator=(const RegionSet&) = delete;
  ~RegionSet() {
    for (const auto& [address, entry] : by_address_) host_.unmap(host_.context, entry->region);
  }

  size_t mapped() const { return mapped_; }
  void set_policy(ShrinkPolicy policy) {
    policy_ = policy;
    for (Entry& entry : empty_) entry.due = kUndated;
    for (Entry* entry : aging_) entry->due = kUndated;
  }

  // Takes over a mapped region, as an empty one whose State is made from `args`. The pool then
  // calls OnFreed() for what it can hand out. If the heap is exhausted, unmaps it and returns null.
  template <typename... Args>
  Entry* Add(const neap_plugin_region* region, Args... args) {
    try {
      std::list<Entry> node;
      Entry& entry =
          node.emplace_back(Entry{region, State(args...), PageAges(by_page_ ? region->length : 0)});
      std::list<Entry*> age_node = {&entry};
      entry.position = node.begin();
      entry.age_position = age_node.begin();
      by_address_.emplace(region->address, &entry);
      empty_.splice(empty_.begin(), node);
      settled_.splice(settled_.begin(), age_node);
      mapped_ += region->length;
      return &entry;
    } catch (const std::bad_alloc&) {
      host_.unmap(host_.context, region);
      return nullptr;
    }
  }

  // The fullest region of at least that rank, or else one from `grow()`. Lifetimes are mixed only
  // if that returns null.
  template <typename Grow>
  Entry* Choose(unsigned rank, Lifetime lifetime, Grow grow) {
    if (Entry* entry = Fullest(rank, lifetime)) return entry;
    Entry* fresh = empty_.empty() ? grow() : &empty_.front();
    if (fresh == nullptr) return Fullest(rank, lifetime == kKept ? kPassing : kKept);
    fresh->lifetime = lifetime;
    return fresh;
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

  // Before those bytes are handed out. False if they were discarded, and the host refuses them.
  [[nodiscard]] bool Use(Entry& entry, size_t offset, size_t length) {
    if (!by_page_) return true;
    const size_t missing = entry.pages.Discarded(offset, length);
    if (missing != 0 && !host_.populate(host_.context, entry.region, offset, length)) return false;
    discarded_ -= missing;
    entry.pages.Use(offset, length);
    return true;
  }
  void OnFreed(Entry& entry, size_t offset, size_t length) {
    if (by_page_) entry.pages.Free(offset, length);
  }

  // Follows each change to a region.
  void Rank(Entry& entry, unsigned rank) {
    SetAging(entry, by_page_ && rank != kFull && rank != kEmpty);
    if (rank == entry.rank) return;
    std::list<Entry>& from = ListOf(entry.rank, entry.lifetime);
    std::list<Entry>& to = ListOf(rank, entry.lifetime);
    to.splice(to.begin(), from, entry.position);
    if (from.empty()) occupied_[entry.lifetime] &= ~Bit(entry.rank);
    occupied_[entry.lifetime] |= Bit(rank) & ~Bit(kEmpty);
    entry.rank = rank;
    if (rank == kEmpty) entry.due = kUndated;
  }

  // As the ABI's shrink(). Passes the State of each region that goes to `on_release`.
  template <typename OnRelease>
  int64_t Shrink(int64_t now, bool urgent, OnRelease on_release) {
    if (!urgent && !policy_.enabled) return NEAP_PLUGIN_NEVER;
    size_t work = 0;
    int64_t next = ReleaseEmpty(now, urgent, work, on_release);
    next = std::min(next, DiscardIdle(now, urgent, work));
    return policy_.enabled ? std::max(next, now + kStepInterval) : NEAP_PLUGIN_NEVER;
  }

 private:
  static constexpr int64_t kUndated = NEAP_PLUGIN_NEVER;
  static constexpr int64_t kRetryInterval = kSecond;  // After the host could not unmap.
  // A call to the system takes about as long as giving back this much.
  static constexpr size_t kCallCost = 16 * kKiB;

  static constexpr uint64_t Bit(unsigned rank) { return uint64_t{1} << rank; }

  size_t resident() const { return mapped_ - discarded_; }
  std::list<Entry>& ListOf(unsigned rank, Lifetime lifetime) {
    return rank == kEmpty ? empty_ : ranks_[lifetime][rank];
  }
  Entry* Fullest(unsigned rank, Lifetime lifetime) {
    const uint64_t fitting = occupied_[lifetime] >> rank;
    return fitting == 0 ? nullptr : &ranks_[lifetime][rank + std::countr_zero(fitting)].front();
  }

  void SetAging(Entry& entry, bool aging) {
    if (std::exchange(entry.aging, aging) == aging) return;
    std::list<Entry*>& to = aging ? aging_ : settled_;
    to.splice(to.begin(), aging ? settled_ : aging_, entry.age_position);
    entry.due = kUndated;
  }

  template <typename OnRelease>
  int64_t ReleaseEmpty(int64_t now, bool urgent, size_t& work, OnRelease on_release) {
    // Regions are dated here, so that a free never reads the clock.
    for (Entry& entry : empty_) {
      if (entry.due != kUndated) break;
      entry.due = now + policy_.hysteresis;
    }
    for (size_t left = empty_.size(); left > 0; --left) {
      Entry& oldest = empty_.back();
      const size_t length = oldest.region->length;
      const size_t held = length - oldest.pages.discarded();
      if (!urgent) {
        if (resident() - held < policy_.floor) return NEAP_PLUGIN_NEVER;
        if (oldest.due > now || work >= policy_.step) break;
      }
      work += length;
      const uint64_t address = oldest.region->address;
      if (host_.unmap(host_.context, oldest.region)) {
        on_release(std::as_const(oldest.state));
        mapped_ -= length;
        discarded_ -= length - held;
        by_address_.erase(address);
        settled_.erase(oldest.age_position);
        recent_ = nullptr;
        empty_.pop_back();
      } else {
        oldest.due = now + std::max(policy_.hysteresis, kRetryInterval);
        empty_.splice(empty_.begin(), empty_, oldest.position);
      }
    }
    return empty_.empty() ? NEAP_PLUGIN_NEVER : empty_.back().due;
  }

  // Each aging region is looked at once in the time of the hysteresis, until no page is left to go.
  int64_t DiscardIdle(int64_t now, bool urgent, size_t& work) {
    for (auto next = aging_.begin(); next != aging_.end() && (urgent || (*next)->due == kUndated);)
      Age(**next++, now);
    while (!aging_.empty()) {
      Entry& oldest = *aging_.back();
      if (!urgent && (oldest.due > now || work >= policy_.step)) return oldest.due;
      const size_t old = oldest.pages.Old();
      if (!urgent && resident() - old < policy_.floor) break;
      oldest.pages.DiscardOld([&](size_t offset, size_t length) {
        host_.discard(host_.context, oldest.region, offset, length);
        work += kCallCost;
      });
      discarded_ += old;
      work += old;
      aging_.splice(aging_.begin(), aging_, oldest.age_position);
      Age(oldest, now);
    }
    return NEAP_PLUGIN_NEVER;
  }

  void Age(Entry& entry, int64_t now) {
    entry.due = now + policy_.hysteresis;
    if (!entry.pages.Age()) SetAging(entry, false);
  }

  const neap_plugin_host& host_;
  ShrinkPolicy policy_;
  const bool by_page_;
  // Splicing between these lists never allocates. The newest of each is at its front.
  std::array<std::array<std::list<Entry>, kEmpty>, 2> ranks_;  // By lifetime.
  std::list<Entry> empty_;
  std::list<Entry*> aging_;    // Partly used, and perhaps with free pages that have memory.
  std::list<Entry*> settled_;  // All others.
  std::array<uint64_t, 2> occupied_{};  // A bit for each rank that has a region.
  std::map<uint64_t, Entry*, std::greater<>> by_address_;
  Entry* recent_ = nullptr;
  size_t mapped_ = 0;
  size_t discarded_ = 0;
};

}  // namespace neap::support

#endif  // NEAP_PLUGINS_SUPPORT_REGION_SET_H_
