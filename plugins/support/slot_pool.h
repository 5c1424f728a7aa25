// Equal slots of host memory, from units that each have a bitmap. It never touches a slot.
#ifndef NEAP_PLUGINS_SUPPORT_SLOT_POOL_H_
#define NEAP_PLUGINS_SUPPORT_SLOT_POOL_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "neap_plugin.h"
#include "plugins/support/bitmap.h"
#include "plugins/support/region_set.h"

namespace neap::support {

class SlotPool {
 public:
  struct Sizes {
    size_t slot = 0;        // A power of two, at most a page.
    size_t unit = 0;        // Whole pages.
    size_t max = SIZE_MAX;  // The last unit is cut short to reach this exactly.
  };

  SlotPool(const neap_plugin_host& host, Sizes sizes, ShrinkPolicy policy)
      : host_(host),
        sizes_(sizes),
        slot_shift_(std::countr_zero(sizes.slot)),
        rank_shift_(
            std::max(std::countr_zero(std::bit_ceil(sizes.unit / sizes.slot)) - kRankBits, 0)),
        units_(host, policy, sizes.slot) {}

  const Sizes& sizes() const { return sizes_; }
  void set_policy(ShrinkPolicy policy) { units_.set_policy(policy); }
  size_t used_bytes() const { return used_ << slot_shift_; }
  size_t stranded_bytes() const { return (active_ - used_) << slot_shift_; }

  // Fills a prefix from the fullest units, growing until the host or the maximum refuses.
  size_t Allocate(void** slots, size_t count, Lifetime lifetime = kPassing) {
    size_t taken = 0;
    for (bool refused = false; taken < count && !refused;) {
      Units::Entry* unit = units_.Choose(Units::kFull + 1, lifetime, [this] { return Grow(); });
      if (unit == nullptr) break;
      if (unit->state.all_free()) active_ += unit->state.size();
      const std::span found(slots + taken, unit->state.Take(unit->region->data, sizes_.slot,
                                                            slots + taken, count - taken));
      const size_t usable = Use(*unit, found);
      for (void* slot : found.subspan(usable))
        unit->state.Give(OffsetOf(*unit, slot) >> slot_shift_);
      if (unit->state.all_free()) active_ -= unit->state.size();
      Rank(*unit);
      taken += usable;
      refused = usable < found.size();
    }
    used_ += taken;
    return taken;
  }

  // Frees those that are in use, and says whether all were.
  bool Free(void* const* slots, size_t count) {
    size_t freed = 0;
    for (size_t i = 0; i < count;) {
      Units::Entry* unit = units_.Find(reinterpret_cast<uintptr_t>(slots[i]));
      if (unit == nullptr || unit->state.all_free()) {
        ++i;
        continue;
      }
      // Neighbours mostly share a unit, which is then looked up and ranked only once.
      const neap_plugin_region region = *unit->region;
      for (; i < count; ++i) {
        const uint64_t offset = reinterpret_cast<uintptr_t>(slots[i]) - region.address;
        if (offset >= region.length) break;
        if ((offset & (sizes_.slot - 1)) != 0 || !unit->state.Give(offset >> slot_shift_)) continue;
        units_.OnFreed(*unit, offset, kPageSize);
        ++freed;
      }
      if (unit->state.all_free()) active_ -= unit->state.size();
      Rank(*unit);
    }
    used_ -= freed;
    return freed == count;
  }

  int64_t Shrink(int64_t now, bool urgent) {
    return units_.Shrink(now, urgent, [](const Bitmap&) {});
  }

 private:
  using Units = RegionSet<Bitmap>;

  static constexpr int kRankBits = 5;  // Units are told apart by 32nds of their room.

  Units::Entry* Grow() {
    const size_t room = sizes_.max - std::min(sizes_.max, units_.mapped());
    const size_t length = std::min(sizes_.unit, room);
    if (length < kPageSize) return nullptr;
    const neap_plugin_region* region = host_.map(host_.context, length, kPageSize);
    Units::Entry* unit = region == nullptr ? nullptr : units_.Add(region, length >> slot_shift_);
    if (unit != nullptr) units_.OnFreed(*unit, 0, length);
    return unit;
  }

  static size_t OffsetOf(const Units::Entry& unit, void* slot) {
    return reinterpret_cast<uintptr_t>(slot) - unit.region->address;
  }

  // Returns how many of the slots have memory, which it gets for each run of neighbours at once.
  size_t Use(Units::Entry& unit, std::span<void* const> slots) {
    size_t start = 0;
    for (size_t end = 1; end <= slots.size(); ++end) {
      const size_t offset = OffsetOf(unit, slots[start]);
      const size_t length = (end - start) << slot_shift_;
      if (end < slots.size() && OffsetOf(unit, slots[end]) == offset + length) continue;
      if (!units_.Use(unit, offset, length)) break;
      start = end;
    }
    return start;
  }

  void Rank(Units::Entry& unit) {
    const size_t room = unit.state.free_count();
    if (room == 0) return units_.Rank(unit, Units::kFull);
    units_.Rank(unit, unit.state.all_free() ? Units::kEmpty : 1 + ((room - 1) >> rank_shift_));
  }

  const neap_plugin_host& host_;
  const Sizes sizes_;
  const int slot_shift_;
  const int rank_shift_;
  Units units_;
  size_t used_ = 0;
  size_t active_ = 0;  // All the slots of units that are not empty.
};

}  // namespace neap::support

#endif  // NEAP_PLUGINS_SUPPORT_SLOT_POOL_H_
