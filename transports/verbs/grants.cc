#include "transports/verbs/grants.h"

#include <unistd.h>

#include "core/base/try_heap.h"
#include "transports/verbs/registry.h"

namespace neap::transports::verbs {
namespace {

// An entry in the table, and the provider's record of the region.
constexpr size_t kGrantCost = 256;
constexpr size_t kHugePageSize = 2 * core::kMiB;

unsigned AccessFor(uint32_t flags) {
  // Verbs allow no remote writing without local writing.
  constexpr unsigned kWrite = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
  constexpr unsigned kRead = IBV_ACCESS_REMOTE_READ;
  return ((flags & NEAP_EXPOSE_WRITE) != 0 ? kWrite : 0) |
         ((flags & NEAP_EXPOSE_READ) != 0 ? kRead : 0);
}

}  // namespace

std::optional<core::RemoteKey> Grants::Add(uint64_t exposure, core::Segment range, uint32_t flags) {
  auto found = grants_.find(exposure);
  if (found == grants_.end()) {
    uint64_t random = 0;
    if (getentropy(&random, sizeof random) != 0) return std::nullopt;
    core::Region region = RegionOf(range);
    // The place within the page must stay, and the end must not wrap. The driver uses a huge page
    // as one only if the place within that stays too.
    const size_t page = range.size >= kHugePageSize ? kHugePageSize : core::SystemPageSize();
    region.address = (random >> 1) / page * page + region.address % page;

    const core::LinkMemory memory = environment_.memory;
    if (!memory.TryHold(kGrantCost)) return std::nullopt;
    ibv_mr* mr = environment_.registry.Expose(pd_, region, AccessFor(flags));
    const auto record = [&] { found = grants_.emplace(exposure, Grant{mr, region.address}).first; };
    if (mr == nullptr || !core::TryHeap(record)) {
      if (mr != nullptr) environment_.registry.Discard(mr);
      memory.LetGo(kGrantCost);
      return std::nullopt;
    }
  }
  return core::RemoteKey{found->second.address, found->second.mr->rkey};
}

bool Grants::Withdraw(uint64_t exposure) {
  const auto node = grants_.extract(exposure);
  if (node.empty()) return true;
  environment_.memory.LetGo(kGrantCost);
  if (environment_.registry.Discard(node.mapped().mr)) return true;
  core::TryHeap([&] {
    environment_.logger.Warn("the RDMA driver refuses to deregister a range that was exposed");
  });
  return false;
}

bool Grants::WithdrawAll() {
  bool all = true;
  while (!grants_.empty()) all &= Withdraw(grants_.begin()->first);
  return all;
}

}  // namespace neap::transports::verbs
