#include "transports/shm/block_pool.h"

#include <sys/mman.h>

#include <utility>

#include "transports/kinds.h"
#include "transports/shm/shared_file.h"

namespace neap::transports::shm {
namespace {

constexpr core::Duration kBlockIdleTime = 500 * core::kMillisecond;
// About a millisecond of work, after which traffic has its turn.
constexpr size_t kBlockShrinkStep = 4 * core::kMiB;

}  // namespace

SharedBlock::SharedBlock(BlockPool& pool, BlockHome& home, std::span<std::byte> mapping,
                         uint32_t id)
    : memory_(pool.memory_), pool_(&pool), home_(&home), id_(id) {
  bytes = mapping;
  ++pool.count_;
}

SharedBlock::~SharedBlock() {
  if (punch_) Punch(bytes);
  munmap(bytes.data(), bytes.size());
  Uncount();
  if (pool_ != nullptr) --pool_->count_;
}

bool SharedBlock::MakeResident() {
  if (resident_) return true;
  resident_ = memory_.TryMapCache(bytes.size());
  if (resident_) pool_->resident_ += bytes.size();
  return resident_;
}

void SharedBlock::Evict() {
  // The application may have locked all its memory, and locked pages stay.
  munlock(bytes.data(), bytes.size());
  madvise(bytes.data(), bytes.size(), MADV_DONTNEED);
  Uncount();
}

void SharedBlock::Uncount() {
  hook_.Unlink();
  if (!std::exchange(resident_, false)) return;
  memory_.UnmapCache(bytes.size());
  if (pool_ != nullptr) pool_->resident_ -= bytes.size();
}

core::BlockPtr SharedBlock::Use(size_t held) {
  in_use_ = true;
  held_ = held;
  hook_.Unlink();
  pool_->used_.PushBack(hook_);
  pool_->in_use_ += bytes.size();
  return core::BlockPtr(this);
}

void SharedBlock::Orphan(bool punch) {
  punch_ = punch;
  home_ = nullptr;
  name = 0;
  if (!in_use_) delete this;
}

void SharedBlock::Release() {
  in_use_ = false;
  memory_.LetGo(held_);
  hook_.Unlink();
  if (pool_ != nullptr) pool_->in_use_ -= bytes.size();
  if (home_ == nullptr) {
    delete this;
    return;
  }
  idle_since_ = memory_.clock().Now();
  pool_->idle_.PushBack(hook_);
  home_->OnReleased(*this);
}

BlockPool::BlockPool(core::LinkMemory memory) : memory_(memory) { memory.Enroll(kShmPool, *this); }

BlockPool::~BlockPool() {
  while (SharedBlock* block = used_.PopFront()) block->pool_ = nullptr;
  memory_.Withdraw(*this);
}

core::Time BlockPool::Shrink(core::Time now, core::Urgency urgency) {
  const size_t before = resident_;
  while (SharedBlock* block = idle_.front()) {
    if (urgency != core::Urgency::kNow) {
      if (now < block->idle_since_ + kBlockIdleTime) return block->idle_since_ + kBlockIdleTime;
      if (before - resident_ >= kBlockShrinkStep) return now + core::kMillisecond;
    }
    block->home_->OnIdleTooLong(*block);
  }
  return core::kNever;
}

}  // namespace neap::transports::shm
