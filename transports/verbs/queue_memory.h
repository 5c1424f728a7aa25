#ifndef NEAP_TRANSPORTS_VERBS_QUEUE_MEMORY_H_
#define NEAP_TRANSPORTS_VERBS_QUEUE_MEMORY_H_

#include <cstddef>
#include <cstdint>

#include "core/memory/pools.h"
#include "transports/verbs/common.h"
#include "transports/verbs/domain.h"

namespace neap::transports::verbs {

// Counts in the budget what the provider maps for one device's queue pairs. That grows with the
// links, and with those that have just ended, so nothing else would bound it.
//
// Ownership: every charge must be refunded before this goes. Threading: owner thread only.
class QueueMemory final : private core::Pool {
 public:
  QueueMemory(core::LinkMemory memory, const Domain& domain);
  QueueMemory(const QueueMemory&) = delete;
  QueueMemory& operator=(const QueueMemory&) = delete;
  ~QueueMemory() override;

  // The entries to ask for: one fewer, if the last would double the size of the queue.
  uint32_t SendDepth(uint32_t wanted) const;
  // For one queue pair, before it is made. Returns the bytes, or 0 if the budget has no room.
  [[nodiscard]] size_t Charge(const ibv_qp_cap& capacity);
  void Refund(size_t bytes);

 private:
  Time Shrink(Time /*now*/, core::Urgency /*urgency*/) override { return kNever; }
  core::Footprint footprint() const override { return {.in_use = bytes_}; }
  size_t unit_size() const override { return kPageSize; }
  void Retune(const core::PoolFactory& /*factory*/) override {}

  // Soft-RoCE adds one to each queue, to tell a full one from an empty one.
  uint32_t spare_entries() const { return domain_.is_soft_roce() ? 1 : 0; }

  const core::LinkMemory memory_;
  const Domain& domain_;
  size_t bytes_ = 0;
  size_t count_ = 0;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_QUEUE_MEMORY_H_
