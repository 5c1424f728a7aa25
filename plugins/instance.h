// The host's side of one instance of a plugin. Threading: that of the pool or ring made from it.
#ifndef NEAP_PLUGINS_INSTANCE_H_
#define NEAP_PLUGINS_INSTANCE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "core/memory/pools.h"
#include "neap_plugin.h"
#include "plugins/loader.h"

namespace neap::plugins {

// Keeps the plugin loaded for as long as the instance lives.
class Instance {
 public:
  Instance() = default;
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { Destroy(); }

  // Also checks what the instance says of itself. The host's context must outlive this.
  absl::Status Create(const Choice& choice, const neap_plugin_host& host,
                      neap_plugin_config config);
  void Destroy();
  void Retune(const Choice& choice);

  const neap_plugin& table() const { return plugin_->table(); }
  void* self() const { return self_; }
  const neap_plugin_info& info() const { return info_; }

 private:
  std::shared_ptr<const LoadedPlugin> plugin_;
  void* self_ = nullptr;
  neap_plugin_host host_{};
  neap_plugin_config config_{};    // Without its options.
  std::vector<uint64_t> options_;  // Kept, so that a retune cannot fail.
  neap_plugin_info info_{.size = sizeof(neap_plugin_info)};
};

// An instance that maps from an arena. It counts what the plugin does, so the plugin need not be
// trusted to, and it unmaps whatever the plugin leaves behind.
class PoolInstance : public Instance {
 public:
  // Every region that a plugin is shown is one of these.
  struct Mapping : neap_plugin_region {
    explicit Mapping(const core::Region& of)
        : neap_plugin_region{of.data, of.address, of.size}, region(of) {}

    core::Region region;
  };

  // All three must outlive it.
  PoolInstance(core::Arena& arena, const core::Clock& clock, core::PoolCounters& stats)
      : arena_(arena), clock_(clock), stats_(stats) {}
  PoolInstance(const PoolInstance&) = delete;
  PoolInstance& operator=(const PoolInstance&) = delete;
  ~PoolInstance();

  absl::Status Create(const Choice& choice, const neap_plugin_config& config);

  // Follows each call that allocates.
  void CountGrowth(bool satisfied) {
    if (resident() > counted_) CountGrownBytes();
    if (!satisfied) stats_.grow_failures.Add();
  }
  core::Time Shrink(core::Time now, core::Urgency urgency);
  // `also_in_use` is what the plugin takes for cached.
  core::Footprint Footprint(size_t also_in_use) const;

  core::Arena& arena() { return arena_; }
  core::PoolCounters& stats() { return stats_; }
  static const core::Region& RegionOf(const neap_plugin_region* region) {
    return static_cast<const Mapping*>(region)->region;
  }

 private:
  size_t resident() const { return core::Less(mapped_, arena_.absent()); }

  const neap_plugin_region* Map(size_t length, size_t alignment);
  uint64_t Reserve(size_t length);
  const neap_plugin_region* MapAt(uint64_t address, size_t length, bool huge);
  const neap_plugin_region* Adopt(const core::Region& region);
  bool Unmap(const neap_plugin_region* region);
  void CountGrownBytes();

  core::Arena& arena_;
  const core::Clock& clock_;
  core::PoolCounters& stats_;
  std::map<uint64_t, Mapping> mappings_;  // By address.
  size_t mapped_ = 0;
  size_t counted_ = 0;  // How much of what is resident grown_bytes has seen.
  bool reserved_ = false;

  core::Time first_unmap_at_ = core::kNever;  // In the current Shrink().
  core::Time last_shrink_at_;
  size_t recently_released_ = 0;
};

}  // namespace neap::plugins

#endif  // NEAP_PLUGINS_INSTANCE_H_
