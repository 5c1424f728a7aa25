#include "plugins/instance.h"

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"

namespace neap::plugins {
namespace {

static_assert(core::kPageSize == NEAP_PLUGIN_PAGE_SIZE);
static_assert(core::kRecordSize == NEAP_PLUGIN_RECORD_SIZE);
static_assert(core::NanosOf(core::kNever) == NEAP_PLUGIN_NEVER);

// Growth this soon after a shrink shows that the shrink was a mistake.
constexpr core::Duration kRegrowthWindow = core::kSecond;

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
  };
  return Instance::Create(choice, host, config);
}

const neap_plugin_region* PoolInstance::Map(size_t length, size_t alignment) {
  if (length == 0 || !std::has_single_bit(alignment)) return nullptr;
  core::Region region;
  try {
    if (arena_.Map(length, alignment, region) != NEAP_OK) return nullptr;
    if (region.data != nullptr || table().role == NEAP_PLUGIN_CHUNKS) {
      const Mapping mapping{{region.data, region.address, region.size}, region};
      const auto [position, added] = mappings_.emplace(region.address, mapping);
      NEAP_ASSERT(added);
      mapped_ += region.size;
      if (region.address % alignment != 0) stats_.alignment_fallbacks.Add();
      return &position->second;
    }
  } catch (const std::bad_alloc&) {
    if (region.size == 0) return nullptr;
  }
  arena_.Unmap(region);
  return nullptr;
}

bool PoolInstance::Unmap(const neap_plugin_region* region) {
  const auto found = region == nullptr ? mappings_.end() : mappings_.find(region->address);
  if (found == mappings_.end()) return false;
  if (first_unmap_at_ == core::kNever) first_unmap_at_ = clock_.Now();
  if (arena_.Unmap(found->second.region) != NEAP_OK) return false;
  mapped_ -= found->second.region.size;
  counted_ = std::min(counted_, mapped_);
  mappings_.erase(found);
  return true;
}

void PoolInstance::CountGrownBytes() {
  const size_t grown = mapped_ - std::exchange(counted_, mapped_);
  stats_.grown_bytes.Add(grown);
  if (recently_released_ == 0) return;
  if (clock_.Now() - last_shrink_at_ > kRegrowthWindow) recently_released_ = 0;
  const size_t regrown = std::min(grown, recently_released_);
  stats_.regrown_bytes.Add(regrown);
  recently_released_ -= regrown;
}

core::Time PoolInstance::Shrink(core::Time now, core::Urgency urgency) {
  const size_t before = mapped_;
  first_unmap_at_ = core::kNever;
  const core::Time next =
      core::TimeAt(table().shrink(self(), core::NanosOf(now), urgency == core::Urgency::kNow));
  if (mapped_ < before) {
    const core::Time end = clock_.Now();
    stats_.shrink_runs.Add();
    stats_.shrink_released_bytes.Add(before - mapped_);
    stats_.shrink_nanos.Add((end - first_unmap_at_).count());
    if (end - last_shrink_at_ > kRegrowthWindow) recently_released_ = 0;
    recently_released_ += before - mapped_;
    last_shrink_at_ = end;
  }
  // Whatever a plugin answers, the node must not spin on it.
  return std::max(next, core::After(now, core::kMillisecond));
}

core::Footprint PoolInstance::Footprint(size_t also_in_use) const {
  neap_plugin_usage usage{.size = sizeof(usage)};
  table().usage(self(), &usage);
  // The states add up to what is really mapped, even if the plugin miscounts.
  core::Footprint footprint;
  footprint.in_use = std::min(usage.in_use + also_in_use, mapped_);
  footprint.hot = std::min(usage.hot, mapped_ - footprint.in_use);
  footprint.cached = mapped_ - footprint.in_use - footprint.hot;
  footprint.stranded = std::min(usage.stranded, footprint.cached);
  footprint.padding = std::min(usage.padding, footprint.in_use);
  return footprint;
}

}  // namespace neap::plugins
