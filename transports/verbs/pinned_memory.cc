#include "transports/verbs/pinned_memory.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/base/try_heap.h"
#include "transports/kinds.h"
#include "transports/verbs/registry.h"

namespace neap::transports::verbs {

PinnedMemory::PinnedMemory(const Environment& environment, const Domain& domain)
    : environment_(environment), domain_(domain), arena_(environment.memory.NewArena()) {
  arena_.set_registrar(this);
}

PinnedMemory::~PinnedMemory() {
  if (!pages_) return;
  environment_.memory.Withdraw(*pages_);
  environment_.memory.Withdraw(*chunks_);
  pages_.reset();
  chunks_.reset();
}

absl::Status PinnedMemory::Open() {
  const core::LinkMemory memory = environment_.memory;
  core::PoolCounters& stats = memory.counters(kVerbsPool);
  auto pages = memory.factory().NewPagePool(*this, memory.clock(), stats, kUnitSize);
  if (!pages.ok()) return pages.status();
  // A ring's blocks are no larger than a region.
  auto chunks = memory.factory().NewChunkPool(*this, memory.clock(), stats,
                                              {.region_size = kMaxFramePages * kPageSize});
  if (!chunks.ok()) return chunks.status();
  pages_ = *std::move(pages);
  chunks_ = *std::move(chunks);
  memory.Enroll(kVerbsPool, *pages_);
  memory.Enroll(kVerbsPool, *chunks_);
  return absl::OkStatus();
}

ibv_sge PinnedMemory::Describe(const void* data, size_t size) const {
  const core::Region* region = arena_.Find(data);
  NEAP_ASSERT(region != nullptr);
  return {.addr = reinterpret_cast<uintptr_t>(data),
          .length = static_cast<uint32_t>(size),
          .lkey = static_cast<ibv_mr*>(region->handle)->lkey};
}

neap_status PinnedMemory::Map(size_t size, size_t alignment, core::Region& region) {
  if (environment_.Now() < paused_until_) return refusal_ == NEAP_OK ? NEAP_NO_MEMORY : refusal_;
  const core::LinkMemory memory = environment_.memory;
  const size_t extras = core::Less(mapped_ + size, extras_from_);
  const bool fits = size + std::max(margin_, extras) <= memory.room();
  refusal_ = fits ? arena_.Map(size, alignment, region) : neap_status{NEAP_BUDGET_FULL};
  if (refusal_ == NEAP_OK) mapped_ += region.size;
  return refusal_;
}

neap_status PinnedMemory::Unmap(const core::Region& region) {
  const size_t size = region.size;
  const neap_status status = arena_.Unmap(region);
  if (status == NEAP_OK) mapped_ = core::Less(mapped_, size);
  return status;
}

neap_status PinnedMemory::Register(core::Region& region) {
  const Time start = environment_.Now();
  region.handle = Pin(domain_.for_memory(), region, IBV_ACCESS_LOCAL_WRITE, environment_.memory);
  environment_.registry.Spend(environment_.Now() - start);
  if (region.handle != nullptr) return NEAP_OK;
  pin_error_ = errno;
  return NEAP_LOCKED_MEMORY;
}

neap_status PinnedMemory::Deregister(const core::Region& region) {
  const bool done = Unpin(static_cast<ibv_mr*>(region.handle), environment_.memory);
  return done ? NEAP_OK : NEAP_SYSTEM_ERROR;
}

bool PinnedMemory::Relieve() {
  if (environment_.Now() < paused_until_) return false;
  if (refusal_ == NEAP_LOCKED_MEMORY) environment_.registry.Evict();
  environment_.memory.ReleaseCached();
  return true;
}

void PinnedMemory::Pause() {
  paused_until_ = environment_.Now() + kRetryDelay;
  // A full budget is ordinary backpressure, and a reserve that cannot be had is an error.
  if (refusal_ == NEAP_LOCKED_MEMORY && margin_ != 0 && !std::exchange(warned_, true)) {
    core::TryHeap([&] {
      environment_.logger.Warn("RDMA traffic is slowed: " + std::string(Refusal().message()));
    });
  }
}

absl::Status PinnedMemory::Refusal() const {
  const std::string what = "pin buffers for " + domain_.name();
  if (refusal_ == NEAP_LOCKED_MEMORY) return PinFailure(what, pin_error_);
  if (refusal_ == NEAP_BUDGET_FULL) {
    return core::Fail(NEAP_NO_MEMORY,
                      "cannot " + what + ": the budget is used up; raise " +
                          "memory.budget, or lower ring.fragment_size or verbs.min_receives");
  }
  return core::Fail(NEAP_NO_MEMORY, "cannot " + what + ": the system or a plugin refuses memory");
}

}  // namespace neap::transports::verbs
