// Charges a node's rings to its budget, and takes back those that are idle. Both processes of a
// link charge for a ring, because the kernel counts it in both. Owner thread only.
#ifndef NEAP_TRANSPORTS_SHM_RING_POOL_H_
#define NEAP_TRANSPORTS_SHM_RING_POOL_H_

#include <cstddef>
#include <cstdint>

#include "core/base/list.h"
#include "core/link/link_memory.h"
#include "core/memory/pools.h"

namespace neap::transports::shm {

// A holder of medium or large rings.
class RingHolder {
 public:
  // Gives back the rings that have been idle, or with kNow all that are empty. Returns when to call
  // again, or kNever if it has none left.
  virtual core::Time Reclaim(core::Time now, core::Urgency urgency) = 0;

 protected:
  ~RingHolder() = default;

 private:
  friend class RingPool;

  core::Hook<RingHolder> pool_hook_{this};
  core::Hook<RingHolder> line_hook_{this};
  uint32_t awaited_ = 0;  // The size of the ring that it is in line for.
  bool has_turn_ = false;
};

class RingPool final : public core::Pool {
 public:
  // `memory` must outlive the pool, and the pool all that it has charged for.
  explicit RingPool(core::LinkMemory memory);
  ~RingPool() override { memory_.Withdraw(*this); }

  core::PoolCounters& stats() { return stats_; }

  // For what a link cannot do without.
  [[nodiscard]] bool ChargeBase(size_t bytes);
  void RefundBase(size_t bytes);

  // For medium and large rings, which get only memory that nothing else is short of.
  bool Affords(size_t bytes) const;
  [[nodiscard]] bool ChargeElastic(size_t bytes);
  void RefundElastic(size_t bytes);
  // Keeps room among the larger rings for a link that has only its small one. If there is none, the
  // pool is crowded for a while, and links get room in the order in which they first asked.
  [[nodiscard]] bool Promise(RingHolder& holder, size_t bytes);
  void EndPromise(size_t bytes) { promised_ -= bytes; }
  bool crowded() const { return memory_.clock().Now() < crowded_until_; }
  // Rings are populated as they are attached, so a crowd gets them over several passes.
  bool may_attach() const { return attached_in_pass_ < kMostPerPass; }
  void OnAttached(size_t bytes) { attached_in_pass_ += bytes; }
  void BeginPass() { attached_in_pass_ = 0; }

  // Calls the holder's Reclaim() from now on, until that has no more to do.
  void Watch(RingHolder& holder) { holders_.PushBack(holder.pool_hook_); }

  core::Time Shrink(core::Time now, core::Urgency urgency) override;
  core::Footprint footprint() const override { return {.in_use = base_ + elastic_}; }
  size_t unit_size() const override { return core::kPageSize; }

 private:
  static constexpr size_t kMostPerPass = core::kMiB;

  bool Charge(size_t bytes);
  core::Time ReclaimIdle(core::Time now, core::Urgency urgency);
  void GiveTurns();

  core::LinkMemory memory_;
  core::PoolCounters& stats_;
  core::List<RingHolder> holders_;
  core::List<RingHolder> line_;
  size_t base_ = 0;
  size_t elastic_ = 0;
  size_t promised_ = 0;
  size_t largest_ = 0;
  size_t attached_in_pass_ = 0;
  core::Time frugal_until_{};  // After the budget was short.
  core::Time crowded_until_{};
  core::Time shrunk_at_{};
  size_t recently_released_ = 0;
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_RING_POOL_H_
