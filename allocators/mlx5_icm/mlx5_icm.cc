// mlx5-icm: aligned power-of-two chunks, after the mlx5 provider's pool of interconnect context
// memory. Each region is a buddy arena, and a freed chunk stays hot until its fence has passed.
// It never touches a region, so it serves device memory as well as the host's.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "allocators/mlx5_icm/buddy.h"
#include "neap_plugin.h"
#include "plugins/support/region_set.h"
#include "plugins/support/table.h"

namespace neap::support {
namespace {

class IcmPool {
 public:
  enum Option : uint8_t { kRegionSize, kShrink, kHysteresis, kShrinkStep, kHugePages };
  static constexpr auto kOptions = std::to_array<neap_plugin_option>({
      {"region_size", NEAP_OPTION_BYTES, kMiB, kPageSize, kGiB,
       "The step by which the pool grows and shrinks, and the largest chunk: a power of two."},
      kShrinkOption,
      kHysteresisOption,
      kShrinkStepOption,
      {"huge_pages", NEAP_OPTION_FLAG, 1, 0, 1,
       "Put regions on huge pages, where the system has them and the budget is large enough."},
  });

  static const char* Check(const uint64_t* options, uint32_t* blamed) {
    *blamed = kRegionSize;
    return std::has_single_bit(options[kRegionSize]) ? nullptr : "must be a power of two";
  }

  static const char* Refusal(const neap_plugin_config& config) {
    const size_t region = RegionSizeOf(config);
    const size_t min = MinSizeOf(config);
    if (!std::has_single_bit(region) || region > kGiB) {
      return "a region must be a power of two, at most 1GiB";
    }
    if (!std::has_single_bit(min) || min > std::min(region, kPageSize)) {
      return "the smallest chunk must be a power of two, at most a page and at most a region";
    }
    return nullptr;
  }

  IcmPool(const neap_plugin_host& host, const neap_plugin_config& config)
      : host_(host),
        region_size_(RegionSizeOf(config)),
        min_shift_(std::countr_zero(MinSizeOf(config))),
        huge_size_(HugeSizeOf(config)),
        regions_(host, PolicyOf(config), MinSizeOf(config)) {}
  IcmPool(const IcmPool&) = delete;
  IcmPool& operator=(const IcmPool&) = delete;
  ~IcmPool() { DropRejected(); }

  void Retune(const neap_plugin_config* config) { regions_.set_policy(PolicyOf(*config)); }

  void Describe(neap_plugin_info& info) const {
    info.unit_size = region_size_;
    info.min_chunk_size = min_size();
  }

  template <Lifetime For>
  const neap_plugin_region* Allocate(size_t length, uint64_t* offset) {
    if (!IsChunkSize(length)) return nullptr;
    // Room for every chunk to turn hot, so that a free cannot fail.
    if (hot_.capacity() <= chunk_count_) hot_.reserve(2 * chunk_count_ + 1);

    const unsigned order = OrderOf(length);
    Cool();
    Regions::Entry* entry = regions_.Choose(order + 1, For, [this] { return Grow(); });
    if (entry == nullptr) return nullptr;

    Arena& arena = entry->state;
    const bool was_empty = arena.buddy.all_free();
    const size_t leaf = arena.buddy.Take(order);
    *offset = arena.start + (leaf << min_shift_);
    if (!regions_.Use(*entry, *offset, length)) {
      arena.buddy.Give(leaf, order);
      return nullptr;
    }
    if (was_empty) active_ += SizeOf(*entry);
    Rank(*entry);
    used_ += length;
    ++chunk_count_;
    return entry->region;
  }

  bool Free(uint64_t address, size_t length, uint64_t fence) {
    Regions::Entry* entry = regions_.Find(address);
    if (entry == nullptr || !IsChunkSize(length) || (address & (length - 1)) != 0) return false;
    const uint64_t offset = address - entry->region->address - entry->state.start;
    const Hot chunk{fence, entry, offset >> min_shift_, OrderOf(length)};
    if (!entry->state.buddy.Retire(chunk.leaf, chunk.order)) return false;
    used_ -= length;
    if (fence == 0 || host_.fence_passed(host_.context, fence)) {
      Give(chunk);
    } else {
      hot_.push_back(chunk);
      std::push_heap(hot_.begin(), hot_.end(), PassesLater);
      hot_bytes_ += length;
    }
    return true;
  }

  int64_t Shrink(int64_t now, bool urgent) {
    Cool();
    if (urgent || now >= retry_at_) {
      retry_at_ = DropRejected() ? 0 : now + kSecond;
    }
    int64_t next =
        regions_.Shrink(now, urgent, [this](const Arena& arena) { padding_ -= arena.padding; });
    if (regions_.mapped() == 0) hot_ = std::vector<Hot>();
    if (!hot_.empty()) next = std::min(next, now + kFenceInterval);
    return rejected_ == nullptr ? next : std::min(next, retry_at_);
  }

  void Usage(neap_plugin_usage* usage) {
    usage->padding = padding_ + (rejected_ == nullptr ? 0 : rejected_->length);
    usage->in_use = used_ + usage->padding;
    usage->hot = hot_bytes_;
    usage->stranded = active_ - used_ - hot_bytes_;
  }

 private:
  struct Arena {
    Arena(unsigned top_order, size_t first_byte, size_t unusable)
        : buddy(top_order), start(first_byte), padding(unusable) {}

    Buddy buddy;
    size_t start;  // The distance from the region's address to the first aligned one.
    size_t padding;
  };
  using Regions = RegionSet<Arena>;

  struct Hot {
    uint64_t fence;
    Regions::Entry* entry;
    size_t leaf;
    unsigned order;
  };

  // Nothing announces that a fence has passed, so it is asked about this often.
  static constexpr int64_t kFenceInterval = 50 * kMillisecond;

  static ShrinkPolicy PolicyOf(const neap_plugin_config& config) {
    return {.enabled = config.options[kShrink] != 0,
            .hysteresis = static_cast<int64_t>(config.options[kHysteresis]),
            .step = config.options[kShrinkStep]};
  }

  static size_t RegionSizeOf(const neap_plugin_config& config) {
    return config.unit_size != 0 ? config.unit_size : config.options[kRegionSize];
  }
  static size_t MinSizeOf(const neap_plugin_config& config) {
    return config.min_chunk_size != 0 ? config.min_chunk_size
                                      : std::min(kPageSize, RegionSizeOf(config));
  }
  // A region of half a huge page grows to a whole one. Whoever asks for less wants finer steps.
  static size_t HugeSizeOf(const neap_plugin_config& config) {
    const bool stated =
        config.size >= offsetof(neap_plugin_config, huge_page_size) + sizeof(size_t);
    const size_t page = stated && config.options[kHugePages] != 0 ? config.huge_page_size : 0;
    const size_t region = RegionSizeOf(config);
    return page != 0 && region >= page / 2 ? std::max(region, page) : 0;
  }
  static size_t SizeOf(const Regions::Entry& entry) {
    return entry.region->length - entry.state.padding;
  }
  static bool PassesLater(const Hot& a, const Hot& b) { return a.fence > b.fence; }

  size_t min_size() const { return size_t{1} << min_shift_; }
  unsigned OrderOf(size_t length) const { return std::countr_zero(length) - min_shift_; }
  bool IsChunkSize(size_t length) const {
    return std::has_single_bit(length) && length >= min_size() && length <= region_size_;
  }

  void Rank(Regions::Entry& entry) {
    const Buddy& buddy = entry.state.buddy;
    regions_.Rank(entry, buddy.all_free() ? Regions::kEmpty : buddy.room());
  }

  void Give(const Hot& chunk) {
    Buddy& buddy = chunk.entry->state.buddy;
    buddy.Give(chunk.leaf, chunk.order);
    regions_.OnFreed(*chunk.entry, chunk.entry->state.start + (chunk.leaf << min_shift_),
                     min_size() << chunk.order);
    if (buddy.all_free()) active_ -= SizeOf(*chunk.entry);
    Rank(*chunk.entry);
    --chunk_count_;
  }

  // Frees the hot chunks whose fences have passed.
  void Cool() {
    while (!hot_.empty() && host_.fence_passed(host_.context, hot_.front().fence)) {
      std::pop_heap(hot_.begin(), hot_.end(), PassesLater);
      hot_bytes_ -= min_size() << hot_.back().order;
      Give(hot_.back());
      hot_.pop_back();
    }
  }

  Regions::Entry* Grow() {
    if (!DropRejected()) return nullptr;
    for (const size_t size : {huge_size_, region_size_}) {
      const uint64_t address = size != 0 ? FindAligned(size) : 0;
      if (address == 0) continue;
      const bool huge = size == huge_size_;
      const neap_plugin_region* region = host_.map_at(host_.context, address, size, huge);
      if (region != nullptr) return Adopt(region, size);
      if (size == region_size_) return nullptr;
    }
    return MapAligned();
  }

  // Asks for the exact size, and for more only if that comes back misaligned. This is address space
  // alone, so the padding costs nothing. Returns 0 if the host has none to offer.
  uint64_t FindAligned(size_t size) const {
    if (!IsExtended(host_) || size < kPageSize) return 0;
    const uint64_t exact = host_.reserve(host_.context, size);
    if (exact % size == 0) return exact;
    const uint64_t padded = host_.reserve(host_.context, 2 * size - kPageSize);
    return padded + Skip(padded, size);
  }

  // The same with real memory, such as a device's, where the padding stays.
  Regions::Entry* MapAligned() {
    const neap_plugin_region* exact = host_.map(host_.context, region_size_, region_size_);
    if (exact == nullptr) return nullptr;
    if (Fits(*exact)) return Adopt(exact, region_size_);

    // Expect no better alignment than the host has just shown, and than it always gives.
    const size_t granule = std::min(size_t{1} << std::countr_zero(exact->address),
                                    exact->data != nullptr ? kPageSize : min_size());
    rejected_ = exact;
    if (!DropRejected()) return nullptr;
    const neap_plugin_region* padded =
        host_.map(host_.context, 2 * region_size_ - granule, granule);
    if (padded == nullptr) return nullptr;
    if (Fits(*padded)) return Adopt(padded, region_size_);
    rejected_ = padded;
    DropRejected();
    return nullptr;
  }

  static size_t Skip(uint64_t address, size_t alignment) { return -address & (alignment - 1); }
  bool Fits(const neap_plugin_region& region) const {
    return Skip(region.address, region_size_) + region_size_ <= region.length;
  }

  Regions::Entry* Adopt(const neap_plugin_region* region, size_t size) {
    const size_t start = Skip(region->address, size);
    const size_t padding = region->length - size;
    Regions::Entry* entry = regions_.Add(region, OrderOf(size), start, padding);
    if (entry == nullptr) return nullptr;
    regions_.OnFreed(*entry, start, size);
    padding_ += padding;
    return entry;
  }

  // False if the host cannot unmap it yet. The pool does not grow until it can.
  bool DropRejected() {
    if (rejected_ != nullptr && host_.unmap(host_.context, rejected_)) rejected_ = nullptr;
    return rejected_ == nullptr;
  }

  const neap_plugin_host& host_;
  const size_t region_size_;
  const int min_shift_;
  const size_t huge_size_;  // Of a region on huge pages, or 0.
  Regions regions_;
  std::vector<Hot> hot_;                          // A heap, with the lowest fence on top.
  const neap_plugin_region* rejected_ = nullptr;  // Misaligned, and still mapped.
  int64_t retry_at_ = 0;

  size_t chunk_count_ = 0;  // In use or hot.
  size_t used_ = 0;
  size_t hot_bytes_ = 0;
  size_t padding_ = 0;
  size_t active_ = 0;  // The usable bytes of regions that are not empty.
};

constexpr neap_plugin kTable = [] {
  neap_plugin table = PoolTableOf<IcmPool>(NEAP_PLUGIN_CHUNKS);
  table.allocate_chunk = Thunk<IcmPool, &IcmPool::Allocate<kPassing>>::Call;
  table.allocate_kept_chunk = Thunk<IcmPool, &IcmPool::Allocate<kKept>>::Call;
  table.free_chunk = Thunk<IcmPool, &IcmPool::Free>::Call;
  return table;
}();

}  // namespace
}  // namespace neap::support

const neap_plugin* neap_plugin_entry() { return &neap::support::kTable; }
