// hns-dca: an elastic pool of pages, after the Dynamic Context Attachment of HiSilicon's adapters.
// It grows by units, attaches pages to a connection while that posts, detaches them once it is
// idle, and gives back what stays free. This is the algorithm in software; it needs no adapter.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "neap_plugin.h"
#include "plugins/support/slot_pool.h"
#include "plugins/support/table.h"

namespace neap::support {
namespace {

class DcaPool {
 public:
  enum Option : uint8_t {
    kUnitSize,
    kMinSize,
    kMaxSize,
    kIdleTime,
    kLockTries,
    kShrink,
    kHysteresis,
    kShrinkStep,
  };
  static constexpr auto kOptions = std::to_array<neap_plugin_option>({
      {"unit_size", NEAP_OPTION_BYTES, 256 * kKiB, kPageSize, kGiB,
       "The step by which the pool grows and shrinks, in whole pages."},
      {"min_size", NEAP_OPTION_BYTES, 0, 0, 1024 * kGiB,
       "The pool does not shrink below this, unless the budget is short.", true},
      {"max_size", NEAP_OPTION_BYTES, 0, 0, 1024 * kGiB,
       "The pool does not grow beyond this. With 0, only the budget limits it."},
      {"idle_time", NEAP_OPTION_NANOSECONDS, 500 * kMillisecond, 0, kHour,
       "How long a connection keeps its send page, or a shared-memory ring, after its last post.",
       true},
      {"lock_tries", NEAP_OPTION_COUNT, 10, 1, 10'000,
       "How often a poster tries a reclaimer's lock before it takes fresh pages."},
      kShrinkOption,
      kHysteresisOption,
      kShrinkStepOption,
  });

  static const char* Check(const uint64_t* options, uint32_t* blamed) {
    for (const Option size : {kUnitSize, kMaxSize}) {
      *blamed = size;
      if (options[size] % kPageSize != 0) return "must be a multiple of the page size, 4KiB";
    }
    if (options[kMaxSize] == 0) return nullptr;
    *blamed = kMaxSize;
    if (options[kMaxSize] < options[kUnitSize]) return "must be 0, or at least unit_size";
    *blamed = kMinSize;
    return options[kMinSize] > options[kMaxSize] ? "must not be more than max_size" : nullptr;
  }

  static const char* Refusal(const neap_plugin_config& config) {
    return config.unit_size % kPageSize != 0 ? "a unit must be whole pages" : nullptr;
  }

  DcaPool(const neap_plugin_host& host, const neap_plugin_config& config)
      : host_(host),
        idle_time_(static_cast<int64_t>(config.options[kIdleTime])),
        shrinks_(config.options[kShrink] != 0),
        lock_tries_(config.options[kLockTries]),
        pages_(host, SizesOf(config), PolicyOf(config)) {}

  void Retune(const neap_plugin_config* config) {
    idle_time_ = static_cast<int64_t>(config->options[kIdleTime]);
    shrinks_ = config->options[kShrink] != 0;
    // The next Shrink() dates the leases anew.
    while (!leases_.empty() && std::prev(leases_.end())->first != 0) {
      auto node = leases_.extract(std::prev(leases_.end()));
      node.key() = 0;
      Lease& lease = node.mapped();
      lease.position = leases_.insert(std::move(node));
    }
    pages_.set_policy(PolicyOf(*config));
  }

  void Describe(neap_plugin_info& info) const {
    info.unit_size = pages_.sizes().unit;
    info.lock_tries = lock_tries_;
  }

  // If the pool cannot grow, idle connections give up their pages early. Each retry has one
  // attachment fewer to take from, which bounds them.
  template <Lifetime For>
  size_t Allocate(void** pages, size_t count) {
    size_t taken = pages_.Allocate(pages, count, For);
    for (auto next = leases_.begin(); taken < count && next != leases_.end();) {
      if (TryReclaim((next++)->second)) taken += pages_.Allocate(pages + taken, count - taken, For);
    }
    return taken;
  }

  bool Free(void* const* pages, size_t count) { return pages_.Free(pages, count); }

  bool Attach(neap_plugin_attachment* attachment) {
    const size_t count = attachment->page_count;
    // All that can throw comes before any page is taken. The next Shrink() dates the lease.
    Leases fresh;
    Lease& lease = fresh.emplace(0, Lease{attachment, std::vector<void*>(count)})->second;
    const size_t taken = Allocate<kPassing>(lease.pages.data(), count);
    if (taken < count) {
      pages_.Free(lease.pages.data(), taken);
      return false;
    }
    lease.position = leases_.insert(fresh.extract(fresh.begin()));
    attached_pages_ += count;
    attachment->pages = lease.pages.data();
    attachment->handle = &lease;
    return true;
  }

  bool AttachRegion(neap_plugin_attachment* attachment, const neap_plugin_region* region) {
    Leases fresh;
    Lease& lease = fresh.emplace(0, Lease{attachment, {}, region})->second;
    if (!host_.populate(host_.context, region, 0, region->length)) return false;
    lease.position = leases_.insert(fresh.extract(fresh.begin()));
    attachment->handle = &lease;
    return true;
  }

  void Detach(neap_plugin_attachment* attachment) {
    const Lease& lease = *static_cast<Lease*>(attachment->handle);
    pages_.Free(lease.pages.data(), lease.pages.size());
    attached_pages_ -= lease.pages.size();
    attachment->pages = nullptr;
    attachment->handle = nullptr;
    leases_.erase(lease.position);
  }

  int64_t Shrink(int64_t now, bool urgent) {
    if (urgent) {
      for (auto next = leases_.begin(); next != leases_.end();) TryReclaim((next++)->second);
    } else {
      Age(now);
    }
    const int64_t next = pages_.Shrink(now, urgent);
    if (leases_.empty()) return next;
    return std::min(next, std::max(leases_.begin()->first, now + kStepInterval));
  }

  void Usage(neap_plugin_usage* usage) {
    usage->in_use = pages_.used_bytes() - attached_pages_ * kPageSize;
    usage->stranded = pages_.stranded_bytes();
  }

 private:
  struct Lease;
  // By when to look at each again. A post does not reorder them, so that it need not call here;
  // and each has its own time, so that busy connections never postpone an idle one.
  using Leases = std::multimap<int64_t, Lease>;
  struct Lease {
    neap_plugin_attachment* attachment;
    std::vector<void*> pages;  // From the pool, unless the host has given their place.
    const neap_plugin_region* region = nullptr;
    Leases::iterator position;
  };

  static constexpr size_t kPagesPerStep = 2048;  // A millisecond at most.
  static constexpr int64_t kMinBusyInterval = 50 * kMillisecond;

  static ShrinkPolicy PolicyOf(const neap_plugin_config& config) {
    return {.enabled = config.options[kShrink] != 0,
            .hysteresis = static_cast<int64_t>(config.options[kHysteresis]),
            .step = config.options[kShrinkStep],
            .floor = config.unit_size != 0 ? 0 : config.options[kMinSize]};
  }

  static SlotPool::Sizes SizesOf(const neap_plugin_config& config) {
    if (config.unit_size != 0) return {.slot = kPageSize, .unit = config.unit_size};
    const size_t max = config.options[kMaxSize];
    return {.slot = kPageSize, .unit = config.options[kUnitSize], .max = max != 0 ? max : SIZE_MAX};
  }

  // False if its poster or another reclaimer has it, or another process still needs its pages.
  bool TryReclaim(Lease& lease) {
    neap_plugin_attachment* attachment = lease.attachment;
    if (attachment->idle_since == NEAP_PLUGIN_NEVER) return false;
    const int seen = neap_attach_lock(attachment->status, 1);
    if (seen == NEAP_ATTACH_LOCKED) return false;
    const bool idle = lease.region == nullptr ||
                      host_.discard(host_.context, lease.region, 0, lease.region->length);
    if (idle) Detach(attachment);
    neap_attach_unlock(attachment->status, !idle && seen == NEAP_ATTACH_ATTACHED);
    return idle;
  }

  void Age(int64_t now) {
    for (size_t work = 0; work < kPagesPerStep && !leases_.empty();) {
      if (leases_.begin()->first > now) return;
      Lease& lease = leases_.begin()->second;
      const int64_t since = lease.attachment->idle_since;
      // A region's pages go straight back to the system.
      const bool stays = lease.region != nullptr && !shrinks_;
      const bool expired = !stays && since <= now - idle_time_;
      work += expired ? lease.attachment->page_count : 1;
      if (expired && TryReclaim(lease)) continue;
      const bool busy = expired || since == NEAP_PLUGIN_NEVER;
      auto node = leases_.extract(lease.position);
      node.key() = busy ? now + std::max(idle_time_, kMinBusyInterval) : since + idle_time_;
      if (stays) node.key() = NEAP_PLUGIN_NEVER;
      lease.position = leases_.insert(std::move(node));
    }
  }

  const neap_plugin_host& host_;
  int64_t idle_time_;
  bool shrinks_;
  const uint32_t lock_tries_;
  SlotPool pages_;
  Leases leases_;
  size_t attached_pages_ = 0;
};

constexpr neap_plugin kTable = [] {
  neap_plugin table = PoolTableOf<DcaPool>(NEAP_PLUGIN_PAGES);
  table.allocate_pages = Thunk<DcaPool, &DcaPool::Allocate<kPassing>>::Call;
  table.allocate_kept_pages = Thunk<DcaPool, &DcaPool::Allocate<kKept>>::Call;
  table.free_pages = Thunk<DcaPool, &DcaPool::Free>::Call;
  table.attach = Thunk<DcaPool, &DcaPool::Attach>::Call;
  table.attach_region = Thunk<DcaPool, &DcaPool::AttachRegion>::Call;
  table.detach = Thunk<DcaPool, &DcaPool::Detach>::Call;
  return table;
}();

}  // namespace
}  // namespace neap::support

const neap_plugin* neap_plugin_entry() { return &neap::support::kTable; }
