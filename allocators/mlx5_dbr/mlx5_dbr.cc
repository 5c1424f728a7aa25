// mlx5-dbr: doorbell records as the mlx5 provider lays them out, one to a cache line, from pages
// that each have a bitmap. The bitmaps stay outside the pages, which a peer may be able to write.
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "neap_plugin.h"
#include "plugins/support/slot_pool.h"
#include "plugins/support/table.h"

namespace neap::support {
namespace {

class DoorbellPool {
 public:
  enum Option : uint8_t { kCacheLine, kShrink, kHysteresis };
  static constexpr auto kOptions = std::to_array<neap_plugin_option>({
      {"cache_line", NEAP_OPTION_BYTES, NEAP_PLUGIN_RECORD_SIZE, NEAP_PLUGIN_RECORD_SIZE, kPageSize,
       "The distance between records: the processor's cache line, a power of two."},
      kShrinkOption,
      kHysteresisOption,
  });

  static const char* Check(const uint64_t* options, uint32_t* blamed) {
    *blamed = kCacheLine;
    return std::has_single_bit(options[kCacheLine]) ? nullptr : "must be a power of two";
  }

  static const char* Refusal(const neap_plugin_config& /*config*/) { return nullptr; }

  DoorbellPool(const neap_plugin_host& host, const neap_plugin_config& config)
      : records_(host, {.slot = config.options[kCacheLine], .unit = kPageSize}, PolicyOf(config)) {}

  void Retune(const neap_plugin_config* config) { records_.set_policy(PolicyOf(*config)); }

  void Describe(neap_plugin_info& info) const { info.unit_size = records_.sizes().unit; }

  void* Allocate(uint64_t /*resource*/) {
    void* record = nullptr;
    if (records_.Allocate(&record, 1) == 0) return nullptr;
    return std::memset(record, 0, records_.sizes().slot);
  }

  bool Free(void* record, uint64_t /*resource*/) { return records_.Free(&record, 1); }

  int64_t Shrink(int64_t now, bool urgent) { return records_.Shrink(now, urgent); }

  void Usage(neap_plugin_usage* usage) {
    usage->in_use = records_.used_bytes();
    usage->stranded = records_.stranded_bytes();
  }

 private:
  static constexpr size_t kPagesPerStep = 64;  // Each costs a system call.

  static ShrinkPolicy PolicyOf(const neap_plugin_config& config) {
    return {.enabled = config.options[kShrink] != 0,
            .hysteresis = static_cast<int64_t>(config.options[kHysteresis]),
            .step = kPagesPerStep * kPageSize};
  }

  SlotPool records_;
};

constexpr neap_plugin kTable = [] {
  neap_plugin table = PoolTableOf<DoorbellPool>(NEAP_PLUGIN_RECORDS);
  table.allocate_record = Thunk<DoorbellPool, &DoorbellPool::Allocate>::Call;
  table.free_record = Thunk<DoorbellPool, &DoorbellPool::Free>::Call;
  return table;
}();

}  // namespace
}  // namespace neap::support

const neap_plugin* neap_plugin_entry() { return &neap::support::kTable; }
