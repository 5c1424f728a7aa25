// Charges a node's rings to its budget, and shares out the room for the larger ones. Those get
// their pages through one instance of the pages plugin, which also takes them back once they are
// idle. Both processes of a link charge for a ring, because the kernel counts it in both.
// Owner thread only.
#ifndef NEAP_TRANSPORTS_SHM_RING_POOL_H_
#define NEAP_TRANSPORTS_SHM_RING_POOL_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/list.h"
#include "core/link/link_memory.h"
#include "core/memory/pools.h"

namespace neap::transports::shm {

// The pages of a medium or large ring, as the plugin gets at them.
class RingPages {
 public:
  virtual bool Populate() = 0;
  // Under the ring's lock. False if it holds records.
  virtual bool Discard(core::Urgency urgency) = 0;

 protected:
  ~RingPages() = default;
};

// A holder of such rings.
class RingHolder {
 public:
  // Tells the plugin for how long each has been idle. Returns when to call again, beside the times
  // that the plugin asks for.
  virtual core::Time Review(core::Time now, core::Urgency urgency) = 0;
  virtual bool has_rings() const = 0;

 protected:
  ~RingHolder() = default;

 private:
  friend class RingPool;

  core::Hook<RingHolder> pool_hook_{this};
  core::Hook<RingHolder> line_hook_{this};
  uint32_t awaited_ = 0;  // The size of the ring that it is in line for.
  bool has_turn_ = false;
};

class RingPool final : public core::Pool, private core::Arena {
 public:
  // `memory` must outlive the pool, and the pool all that it has charged for.
  explicit RingPool(core::LinkMemory memory);
  ~RingPool() override { memory_.Withdraw(*this); }
  absl::Status Open();  // Once, before anything else.

  core::PoolCounters& stats() { return stats_; }

  // For what a link cannot do without.
  [[nodiscard]] bool ChargeBase(size_t bytes);
  void RefundBase(size_t bytes);

  // For medium and large rings, which get only memory that nothing else is short of.
  bool Affords(size_t bytes) const;
  // The same, but after a refusal idle rings are wanted back for a while.
  [[nodiscard]] bool Want(size_t bytes);
  bool wanted() const { return memory_.clock().Now() < wanted_until_; }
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

  // Has the plugin populate a ring and watch it, and reviews the holder from now on. Null if that
  // fails. `pages` must outlive the result.
  std::unique_ptr<core::SharedAttachment> Attach(RingHolder& holder, RingPages& pages,
                                                 std::span<std::byte> bytes, uint64_t* status);

  core::Time Shrink(core::Time now, core::Urgency urgency) override;
  core::Footprint footprint() const override { return {.in_use = base_ + elastic_}; }
  size_t unit_size() const override { return core::kPageSize; }
  void Retune(const core::PoolFactory& factory) override { plugin_->Retune(factory); }

 private:
  static constexpr size_t kMostPerPass = core::kMiB;

  // The layout fixes the place of each ring, so the plugin has nothing to map.
  neap_status Map(size_t /*size*/, size_t /*alignment*/, core::Region& /*region*/) override {
    return NEAP_NO_MEMORY;
  }
  neap_status Unmap(const core::Region& /*region*/) override { return NEAP_INVALID_ARGUMENT; }
  bool FencePassed(uint64_t /*fence*/) override { return true; }
  bool Populate(const core::Region& region, size_t /*offset*/, size_t /*size*/) override {
    return static_cast<RingPages*>(region.handle)->Populate();
  }
  bool Discard(const core::Region& region, size_t /*offset*/, size_t /*size*/) override {
    return static_cast<RingPages*>(region.handle)->Discard(urgency_);
  }

  bool Charge(size_t bytes);
  core::Time ReclaimIdle(core::Time now, core::Urgency urgency);
  void GiveTurns();

  core::LinkMemory memory_;
  core::PoolCounters& stats_;
  std::unique_ptr<core::PagePool> plugin_;
  core::Urgency urgency_ = core::Urgency::kRoutine;  // Of the latest Shrink().
  core::List<RingHolder> holders_;
  core::List<RingHolder> line_;
  size_t base_ = 0;
  size_t elastic_ = 0;
  size_t promised_ = 0;
  size_t largest_ = 0;
  size_t attached_in_pass_ = 0;
  core::Time frugal_until_;  // After the budget was short.
  core::Time wanted_until_;
  core::Time crowded_until_;
  core::Time shrunk_at_;
  size_t recently_released_ = 0;
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_RING_POOL_H_
