#include "transports/verbs/device_memory.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace neap::transports::verbs {

DeviceMemory::DeviceMemory(const Environment& environment, const Domain& domain)
    : environment_(environment), domain_(domain) {
  if (domain.device_memory_size() < kRegionSize) return;
  auto pool = environment.memory.factory().NewChunkPool(
      *this, environment.memory.clock(), stats_,
      {.region_size = kRegionSize, .min_size = kMinBlockSize});
  if (pool.ok() && (*pool)->max_size() >= kMaxBlockSize) pool_ = *std::move(pool);
}

DeviceMemory::Block DeviceMemory::Stage(const core::OutFrame& frame, ibv_sge& entry) {
  if (mr_ == nullptr || frame.size > kMaxBlockSize) return {};
  const size_t size = std::max(std::bit_ceil(frame.size), pool_->min_size());
  core::Chunk chunk;
  if (!pool_->Allocate(size, chunk)) return {};
  const Block block{chunk.address, static_cast<uint32_t>(size)};

  // The adapter takes whole 32-bit words only.
  alignas(uint64_t) std::array<std::byte, kMaxBlockSize> words;
  const core::Segment gathered{words.data(), core::RoundUp(frame.size, sizeof(uint32_t))};
  core::CopySegments({&gathered, 1}, 0, frame.segments, 0, frame.size);
  std::fill(words.data() + frame.size, words.data() + gathered.size, std::byte{0});
  if (ibv_memcpy_to_dm(memory_, chunk.offset, gathered.data, gathered.size) != 0) {
    Free(block);
    return {};
  }
  // The registration is zero-based: its addresses are offsets.
  entry = {.addr = chunk.offset, .length = static_cast<uint32_t>(frame.size), .lkey = mr_->lkey};
  return block;
}

Time DeviceMemory::Maintain(Time now, bool wanted) {
  if (!pool_) return kNever;
  if (!wanted) return pool_->Shrink(now, core::Urgency::kRoutine);
  if (core::Chunk chunk;
      mr_ == nullptr && now >= paused_until_ && pool_->Allocate(pool_->min_size(), chunk)) {
    pool_->Free(chunk.address, pool_->min_size(), core::kNoFence);
  }
  return kNever;
}

neap_status DeviceMemory::Map(size_t size, size_t /*alignment*/, core::Region& region) {
  if (mr_ != nullptr) return NEAP_NO_MEMORY;
  ibv_alloc_dm_attr attributes{.length = size, .log_align_req = std::countr_zero(size_t{64})};
  memory_ = ibv_alloc_dm(domain_.context(), &attributes);
  if (memory_ != nullptr) {
    mr_ = ibv_reg_dm_mr(domain_.for_memory(), memory_, 0, size, IBV_ACCESS_ZERO_BASED);
    if (mr_ == nullptr) ibv_free_dm(std::exchange(memory_, nullptr));
  }
  if (mr_ == nullptr) {
    paused_until_ = environment_.Now() + core::kSecond;  // Other processes have it all.
    return NEAP_NO_MEMORY;
  }
  // Verbs do not reveal the real address, and only offsets are used: any aligned name will do.
  region = {.address = uint64_t{1} << 32, .size = size, .handle = memory_};
  return NEAP_OK;
}

neap_status DeviceMemory::Unmap(const core::Region& /*region*/) {
  if (const int error = ibv_dereg_mr(mr_); error != 0 && error != EIO) return NEAP_SYSTEM_ERROR;
  mr_ = nullptr;
  // With the registration gone the region is of no use. If this fails, closing the device frees it.
  ibv_free_dm(std::exchange(memory_, nullptr));
  return NEAP_OK;
}

}  // namespace neap::transports::verbs
