#include "plugins/instance.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/try_heap.h"

namespace neap::plugins {
namespace {

static_assert(core::kPageSize == NEAP_PLUGIN_PAGE_SIZE);
static_assert(core::kRecordSize == NEAP_PLUGIN_RECORD_SIZE);
static_assert(core::NanosOf(core::kNever) == NEAP_PLUGIN_NEVER);

// Growth this soon after a shrink shows that the shrink was a mistake.
constexpr core::Duration kRegrowthWindow = core::kSecond;
constexpr core::Duration kStepInterval = 5 * core::kMillisecond;  // For traffic.

}  // namespace

absl::Status Instance::Create(const Choice& choice, const neap_plugin_host& host,
                              neap_plugin_config config) {
  plugin_ = std::static_pointer_cast<const LoadedPlugin>(choice.plugin);
  plugin_->Resolve(choice.options, options_);
  host_ = host;
  host_.size = sizeof(host_);
  config.size = sizeof(config);
  config_ = config;
  config.options = options_.data();
  self_ = table().create(&host_, &config, &info_);

  const char* fault = self_ == nullptr ? info_.error : FaultOf(plugin_->role(), config, info_);
  if (self_ != nullptr && fault == nullptr) return absl::OkStatus();
  return core::Fail(fault == nullptr ? NEAP_NO_MEMORY : NEAP_BAD_PLUGIN,
                    absl::StrCat("cannot start plugin ", plugin_->path(), ": ",
                                 fault == nullptr ? "it is out of memory" : fault));
}

void Instance::Retune(const Choice& choice) {
  if (table().retune == nullptr) return;
  plugin_->Resolve(choice.options, options_);
  neap_plugin_config config = config_;
  config.options = options_.data();
  table().retune(self_, &config);
}

void Instance::Destroy() {
  if (self_ != nullptr) table().destroy(std::exchange(self_, nullptr));
}

PoolInstance::~PoolInstance() {
  Destroy();
  // A region that a device still refuses to let go of has to stay mapped, and charged.
  for (const auto& [address, mapping] : mappings_) arena_.Unmap(mapping.region);
}

absl::Status PoolInstance::Create(const Choice& choice, const neap_plugin_config& config) {
  const neap_plugin_host host{
      .context = this,
      .map =
          [](void* self, size_t length, size_t alignment) {
            return static_cast<PoolInstance*>(self)->Map(length, alignment);
          },
      .unmap =
          [](void* self, const neap_plugin_region* region) {
            return static_cast<PoolInstance*>(self)->Unmap(region);
          },
      .fence_passed =
          [](void* self, uint64_t fence) {
            return fence == core::kNoFence ||
                   static_cast<PoolInstance*>(self)->arena_.FencePassed(fence);
          },
      .now =
          [](void* self) { return core::NanosOf(static_cast<PoolInstance*>(self)->clock_.Now()); },
      .discard =
          [](void* self, const neap_plugin_region* region, size_t offset, size_t length) {
            return static_cast<PoolInstance*>(self)->arena_.Discard(RegionOf(region), offset,
                                                                    length);
          },
      .populate =
          [](void* self, const neap_plugin_region* region, size_t offset, size_t length) {
            return static_cast<PoolInstance*>(self)->arena_.Populate(RegionOf(region), offset,
                                                                     length);
          },
      .reserve = [](void* self,
                    size_t length) { return static_cast<PoolInstance*>(self)->Reserve(length); },
      .map_at =
          [](void* self, uint64_t address, size_t length, bool huge) {
            return static_cast<PoolInstance*>(self)->MapAt(address, length, huge);
          },
  };
  return Instance::Create(choice, host, config);
}

const neap_plugin_region* PoolInstance::Map(size_t length, size_t alignment) {
  if (length == 0 || !std::has_single_bit(alignment)) return nullptr;
  core::Region region;
  neap_status status = NEAP_NO_MEMORY;
  core::TryHeap([&] { status = arena_.Map(length, alignment, region); });
  if (status != NEAP_OK) return nullptr;
  if (region.address % alignment != 0) stats_.alignment_fallbacks.Add();
  return Adopt(region);
}

uint64_t PoolInstance::Reserve(size_t length) {
  if (reserved_) stats_.alignment_fallbacks.Add();
  const uint64_t address = arena_.Reserve(length);
  reserved_ = address != 0;
  return address;
}

const neap_plugin_region* PoolInstance::MapAt(uint64_t address, size_t length, bool huge) {
  reserved_ = false;
  core::Region region;
  return arena_.MapAt(address, length, huge, region) == NEAP_OK ? Adopt(region) : nullptr;
}

const neap_plugin_region* PoolInstance::Adopt(const core::Region& region) {
  const Mapping* mapping = nullptr;
  if (region.data != nullptr || table().role == NEAP_PLUGIN_CHUNKS) {
    core::TryHeap([&] {
      const auto [position, added] = mappings_.emplace(region.address, region);
      NEAP_ASSERT(added);
      mapping = &position->second;
      mapped_ += region.size;
    });
  }
  if (mapping == nullptr) arena_.Unmap(region);
  return mapping;
}

bool PoolInstance::Unmap(const neap_plugin_region* region) {
  const auto found = region == nullptr ? mappings_.end() : mappings_.find(region->address);
  if (found == mappings_.end()) return false;
  if (first_unmap_at_ == core::kNever) first_unmap_at_ = clock_.Now();
  if (arena_.Unmap(found->second.region) != NEAP_OK) return false;
  mapped_ -= found->second.region.size;
  counted_ = std::min(counted_, resident());
  mappings_.erase(found);
  return true;
}

void PoolInstance::CountGrownBytes() {
  const size_t grown = resident() - std::exchange(counted_, resident());
  stats_.grown_bytes.Add(grown);
  if (recently_released_ == 0) return;
  if (clock_.Now() - last_shrink_at_ > kRegrowthWindow) recently_released_ = 0;
  const size_t regrown = std::min(grown, recently_released_);
  stats_.regrown_bytes.Add(regrown);
  recently_released_ -= regrown;
}

core::Time PoolInstance::Shrink(core::Time now, core::Urgency urgency) {
  const size_t before = resident();
  first_unmap_at_ = core::kNever;
  core::Time next =
      core::TimeAt(table().shrink(self(), core::NanosOf(now), urgency == core::Urgency::kNow));
  if (arena_.has_put_off()) {
    first_unmap_at_ = std::min(first_unmap_at_, clock_.Now());
    if (arena_.Flush(urgency)) next = std::min(next, now + kStepInterval);
    counted_ = std::min(counted_, resident());
  }
  if (const size_t released = core::Less(before, resident()); released != 0) {
    const core::Time end = clock_.Now();
    stats_.shrink_runs.Add();
    stats_.shrink_released_bytes.Add(released);
    stats_.shrink_nanos.Add((end - first_unmap_at_).count());
    if (end - last_shrink_at_ > kRegrowthWindow) recently_released_ = 0;
    recently_released_ += released;
    last_shrink_at_ = end;
  }
  // Whatever a plugin answers, the node must not spin on it.
  return std::max(next, core::After(now, core::kMillisecond));
}

core::Footprint PoolInstance::Footprint(size_t also_in_use) const {
  neap_plugin_usage usage{.size = sizeof(usage)};
  table().usage(self(), &usage);
  // The states add up to what is really resident, even if the plugin miscounts.
  core::Footprint footprint;
  footprint.in_use = std::min(usage.in_use + also_in_use, resident());
  footprint.hot = std::min(usage.hot, resident() - footprint.in_use);
  footprint.cached = resident() - footprint.in_use - footprint.hot;
  footprint.stranded = std::min(core::Less(usage.stranded, arena_.absent()), footprint.cached);
  footprint.padding = std::min(usage.padding, footprint.in_use);
  return footprint;
}

}  // namespace neap::plugins
