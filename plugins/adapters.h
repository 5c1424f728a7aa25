// The core's pools and rings, over the plugin ABI.
//
// A plugin reports a free of what it never handed out. For pages and chunks only a bug in Neap or
// in the plugin can cause that, and memory may then have two owners, so these assert.
#ifndef NEAP_PLUGINS_ADAPTERS_H_
#define NEAP_PLUGINS_ADAPTERS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "core/memory/pools.h"
#include "plugins/instance.h"

namespace neap::plugins {

// What the three kinds of pool have in common. Usable once instance().Create() has succeeded.
template <typename Interface>
class PoolAdapter : public Interface {
 public:
  PoolAdapter(core::Arena& arena, const core::Clock& clock, core::PoolCounters& stats)
      : instance_(arena, clock, stats) {}

  PoolInstance& instance() { return instance_; }
  const PoolInstance& instance() const { return instance_; }

  core::Time Shrink(core::Time now, core::Urgency urgency) override {
    return instance_.Shrink(now, urgency);
  }
  core::Footprint footprint() const override { return instance_.Footprint(0); }
  size_t unit_size() const override { return instance_.info().unit_size; }
  void Retune(const core::PoolFactory& factory) override { factory.Retune(*this); }

 protected:
  const neap_plugin& table() const { return instance_.table(); }
  void* self() const { return instance_.self(); }

 private:
  PoolInstance instance_;
};

class PageAdapter final : public PoolAdapter<core::PagePool> {
 public:
  using PoolAdapter::PoolAdapter;

  using PagePool::Allocate;
  size_t Allocate(std::span<std::byte*> pages, core::Lifetime lifetime) override;
  void Free(std::span<std::byte* const> pages) override;
  // With a null `status`, each Acquire() takes fresh pages.
  std::unique_ptr<core::Attachment> NewAttachment(size_t page_count, uint64_t* status) override;
  std::unique_ptr<core::SharedAttachment> AttachShared(const core::Region& region,
                                                       uint64_t* status) override;
  core::Footprint footprint() const override {
    return instance().Footprint(posting_pages_ * core::kPageSize);
  }

 private:
  class Attachment;
  class SharedAttachment;

  size_t posting_pages_ = 0;  // Attached, and acquired.
};

class ChunkAdapter final : public PoolAdapter<core::ChunkPool> {
 public:
  using PoolAdapter::PoolAdapter;

  using ChunkPool::Allocate;
  bool Allocate(size_t size, core::Lifetime lifetime, core::Chunk& chunk) override;
  void Free(uint64_t address, size_t size, uint64_t fence) override;
  size_t min_size() const override { return instance().info().min_chunk_size; }
  size_t max_size() const override { return unit_size(); }
};

class RecordAdapter final : public PoolAdapter<core::RecordPool> {
 public:
  RecordAdapter(core::Arena& arena, const core::Clock& clock, core::PoolCounters& stats,
                core::RecordCallbacks callbacks)
      : PoolAdapter(arena, clock, stats), callbacks_(callbacks) {}
  ~RecordAdapter() override;

  void* Allocate(uint64_t resource) override;
  bool Free(void* record, uint64_t resource) override;

 private:
  void* Adopt(void* record, uint64_t resource);

  const core::RecordCallbacks callbacks_;
  std::map<void*, uint64_t> custom_;  // The application's records, and what each was asked for.
};

class RingAdapter final : public core::Ring {
 public:
  RingAdapter(core::PagePool& pages, core::ChunkPool& chunks) : pages_(pages), chunks_(chunks) {}

  absl::Status Create(const Choice& choice, size_t header_size, uint32_t max_segments);

  size_t Acquire(std::span<core::Receive> receives) override;
  // Afterwards the segments cover exactly `bytes`.
  void Trim(core::Receive& receive, size_t bytes) override;
  void SwapPage(core::Receive& receive, uint32_t segment, std::byte* page) override;
  void Release(std::span<const core::Receive> receives) override;
  size_t RefillCount(size_t posted, size_t depth) const override;
  void DropCache() override { instance_.table().drop_cache(instance_.self()); }
  const core::RingGeometry& geometry() const override { return geometry_; }

 private:
  core::PagePool& pages_;
  core::ChunkPool& chunks_;
  core::RingGeometry geometry_;
  Instance instance_;  // Last: it gives its memory back through the members above.
};

}  // namespace neap::plugins

#endif  // NEAP_PLUGINS_ADAPTERS_H_
