#ifndef NEAP_TRANSPORTS_VERBS_DEVICE_MEMORY_H_
#define NEAP_TRANSPORTS_VERBS_DEVICE_MEMORY_H_

#include <cstdint>
#include <memory>

#include "core/link/link.h"
#include "core/memory/pools.h"
#include "transports/verbs/common.h"
#include "transports/verbs/domain.h"

namespace neap::transports::verbs {

// A little of the adapter's own memory, where it has some. A short frame that is written there
// is sent without the adapter having to fetch it across the bus.
//
// It is not the host's memory, so neither the budget nor the gauges count it.
class DeviceMemory final : private core::Arena {
 public:
  struct Block {
    uint64_t address = 0;
    uint32_t size = 0;  // 0 if there is no block.
  };

  DeviceMemory(const Environment& environment, const Domain& domain);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory() override { pool_.reset(); }

  // Copies the frame to a new block, which `entry` then names. Gives no block if the frame has to
  // go through host memory.
  Block Stage(const core::OutFrame& frame, ibv_sge& entry);
  // Once its SEND has completed.
  void Free(Block block) { pool_->Free(block.address, block.size, core::kNoFence); }
  // Getting the memory takes several firmware commands, which no message should wait for. So it is
  // got here, and kept for as long as it is `wanted`. Returns when to call again.
  Time Maintain(Time now, bool wanted);

 private:
  // An adapter has 128 or 256 KiB for all the processes on its machine.
  static constexpr size_t kRegionSize = 8 * core::kKiB;
  static constexpr size_t kMinBlockSize = 256;
  // Beyond this, writing across the bus takes longer than the fetch that it saves.
  static constexpr size_t kMaxBlockSize = core::kKiB;

  neap_status Map(size_t size, size_t alignment, core::Region& region) override;
  neap_status Unmap(const core::Region& region) override;
  bool FencePassed(uint64_t /*fence*/) override { return true; }

  const Environment& environment_;
  const Domain& domain_;
  ibv_dm* memory_ = nullptr;  // There is one region at most.
  ibv_mr* mr_ = nullptr;
  Time paused_until_;
  core::PoolStats stats_;
  std::unique_ptr<core::ChunkPool> pool_;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_DEVICE_MEMORY_H_
