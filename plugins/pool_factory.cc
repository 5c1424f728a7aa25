#include <memory>
#include <utility>

#include "plugins/adapters.h"
#include "plugins/plugin_set.h"

namespace neap::plugins {
namespace {

class Factory final : public core::PoolFactory {
 public:
  explicit Factory(core::ByEnum<Role, Choice> choices) : choices_(std::move(choices)) {}

  absl::StatusOr<std::unique_ptr<core::PagePool>> NewPagePool(core::Arena& arena,
                                                              const core::Clock& clock,
                                                              core::PoolCounters& stats,
                                                              size_t unit_size) const override {
    return Start(std::make_unique<PageAdapter>(arena, clock, stats), Role::kPages,
                 {.unit_size = unit_size});
  }

  absl::StatusOr<std::unique_ptr<core::ChunkPool>> NewChunkPool(
      core::Arena& arena, const core::Clock& clock, core::PoolCounters& stats,
      core::ChunkLimits limits) const override {
    return Start(std::make_unique<ChunkAdapter>(arena, clock, stats), Role::kChunks,
                 {.unit_size = limits.region_size,
                  .min_chunk_size = limits.min_size,
                  .huge_page_size = limits.huge_page_size});
  }

  absl::StatusOr<std::unique_ptr<core::RecordPool>> NewRecordPool(
      core::Arena& arena, const core::Clock& clock, core::PoolCounters& stats,
      core::RecordCallbacks callbacks) const override {
    return Start(std::make_unique<RecordAdapter>(arena, clock, stats, callbacks), Role::kRecords,
                 {});
  }

  absl::StatusOr<std::unique_ptr<core::Ring>> NewRing(core::PagePool& pages,
                                                      core::ChunkPool& chunks, size_t header_size,
                                                      uint32_t max_segments) const override {
    auto ring = std::make_unique<RingAdapter>(pages, chunks);
    absl::Status status = ring->Create(choices_[Role::kRing], header_size, max_segments);
    if (!status.ok()) return status;
    return ring;
  }

  void Retune(core::Pool& pool) const override {
    if (auto* pages = dynamic_cast<PageAdapter*>(&pool)) {
      pages->instance().Retune(choices_[Role::kPages]);
    } else if (auto* chunks = dynamic_cast<ChunkAdapter*>(&pool)) {
      chunks->instance().Retune(choices_[Role::kChunks]);
    } else if (auto* records = dynamic_cast<RecordAdapter*>(&pool)) {
      records->instance().Retune(choices_[Role::kRecords]);
    }
  }

 private:
  template <typename Adapter>
  absl::StatusOr<std::unique_ptr<Adapter>> Start(std::unique_ptr<Adapter> pool, Role role,
                                                 const neap_plugin_config& config) const {
    absl::Status status = pool->instance().Create(choices_[role], config);
    if (!status.ok()) return status;
    return pool;
  }

  const core::ByEnum<Role, Choice> choices_;
};

}  // namespace

std::shared_ptr<const core::PoolFactory> NewPoolFactory(const core::ByEnum<Role, Choice>& choices) {
  return std::make_shared<Factory>(choices);
}

}  // namespace neap::plugins
