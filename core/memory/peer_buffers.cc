#include "core/memory/peer_buffers.h"

#include <utility>

namespace neap::core {
namespace {

class OwnBlock final : public Block {
 public:
  // Null if the pools refuse.
  static BlockPtr Take(PoolSet& pools, size_t held) {
    auto block = std::make_unique<OwnBlock>(pools);
    std::byte* data = pools.TakeBuffer(held);
    if (data == nullptr) return nullptr;
    block->bytes = {data, held};
    block->heeds_fence = pools.IsChunk(held);
    return BlockPtr(block.release());
  }

  explicit OwnBlock(PoolSet& pools) : pools_(pools) {}

 private:
  void Release() override {
    pools_.GiveBuffer(bytes.data(), bytes.size(), fence);
    delete this;
  }

  PoolSet& pools_;
};

}  // namespace

neap_status PeerBuffers::Allocate(neap_peer peer, size_t size, BlockPtr shared, void*& data) {
  BlockPtr block = std::move(shared);
  if (const size_t held = pools_.BufferSize(size); !block && held <= room())
    block = OwnBlock::Take(pools_, held);
  if (!block) return NEAP_NO_MEMORY;
  const std::span<std::byte> bytes = block->bytes;
  const size_t cost = bytes.size() + kOverhead;
  buffers_.emplace(bytes.data(), Buffer{peer, size, cost, std::move(block)});
  budget_.Charge(account_, cost);
  data = bytes.data();
  return NEAP_OK;
}

PeerBuffers::Buffer* PeerBuffers::Find(const void* data) {
  const auto found = buffers_.find(data);
  return found != buffers_.end() ? &found->second : nullptr;
}

void PeerBuffers::Release(const void* data) {
  budget_.Refund(account_, buffers_.extract(data).mapped().cost);
}

void PeerBuffers::ReleaseAll() {
  while (!buffers_.empty()) Release(buffers_.begin()->first);
}

}  // namespace neap::core
