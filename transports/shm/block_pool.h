// A node's shared blocks. Each is a memfd of its own, which holds one handed-over payload at a
// time, and stays mapped in both processes between two. The pool gives back those that have been
// idle.
//
// Both processes count a block as mapped memory while it may be resident in them. While it holds a
// payload, its holder's account is charged too. An idle one is a cache, and goes when memory is
// short.
//
// Ownership: an idle block is its home's. One in use is its BlockPtr's, and may outlive both the
//   home and the pool.
// Threading: as for core::Block.
#ifndef NEAP_TRANSPORTS_SHM_BLOCK_POOL_H_
#define NEAP_TRANSPORTS_SHM_BLOCK_POOL_H_

#include <cstddef>
#include <span>

#include "core/base/list.h"
#include "core/link/link_memory.h"
#include "core/memory/block.h"

namespace neap::transports::shm {

class BlockPool;
class SharedBlock;

class BlockHome {
 public:
  // Either may destroy the block.
  virtual void OnReleased(SharedBlock& block) = 0;
  virtual void OnIdleTooLong(SharedBlock& block) = 0;  // It must cease to be resident.

 protected:
  ~BlockHome() = default;
};

class SharedBlock final : public core::Block, public core::SlabObject {
 public:
  // It takes over the mapping.
  SharedBlock(BlockPool& pool, BlockHome& home, std::span<std::byte> mapping, uint32_t id);
  ~SharedBlock();

  uint32_t id() const { return id_; }
  bool in_use() const { return in_use_; }

  // Counts it as mapped memory, unless it is already. False if the budget has no room.
  [[nodiscard]] bool MakeResident();
  // Takes its pages out of this process, and leaves them in the file.
  void Evict();
  // It must be resident. `held` is what the links' account holds for it meanwhile.
  core::BlockPtr Use(size_t held = 0);
  // Its home is going, or has given its place to another. It is destroyed once it is not in use.
  // With `punch` its pages go then, even if a peer that is stopped still maps them.
  void Orphan(bool punch = false);

 private:
  friend class BlockPool;

  void Release() override;
  void Uncount();

  const core::LinkMemory memory_;
  BlockPool* pool_;
  BlockHome* home_;
  const uint32_t id_;
  bool resident_ = false;
  bool in_use_ = false;
  bool punch_ = false;
  size_t held_ = 0;
  core::Time idle_since_;
  core::Hook<SharedBlock> hook_{this};
};

class BlockPool final : public core::Pool {
 public:
  explicit BlockPool(core::LinkMemory memory);
  // No block may have a home any more.
  ~BlockPool() override;

  core::LinkMemory memory() const { return memory_; }
  // Each block is a mapping, of which the kernel allows a process some 65,000.
  bool full() const { return count_ >= kMostBlocks; }

  core::Time Shrink(core::Time now, core::Urgency urgency) override;
  core::Footprint footprint() const override {
    return {.in_use = in_use_, .cached = resident_ - in_use_};
  }
  size_t unit_size() const override { return core::kPageSize; }
  void Retune(const core::PoolFactory& /*factory*/) override {}

 private:
  friend class SharedBlock;

  static constexpr size_t kMostBlocks = 8192;

  core::LinkMemory memory_;
  core::List<SharedBlock> used_;
  core::List<SharedBlock> idle_;  // Those that are resident, oldest first.
  size_t count_ = 0;
  size_t resident_ = 0;
  size_t in_use_ = 0;
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_BLOCK_POOL_H_
