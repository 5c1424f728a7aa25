#include "transports/verbs/queue_memory.h"

#include <algorithm>
#include <bit>

namespace neap::transports::verbs {
namespace {

// Queue pairs leave this much, so that the peers that are in can still begin flows and be answered.
constexpr size_t kLeftForAllLinks = 64 * core::kKiB;
constexpr size_t kLeftForEachLink = 1536;

// No call tells the size, so this is soft-RoCE's layout, whose entries are large ones: a page for
// the indexes, and powers of two for both the number and the size of the entries.
size_t WorkQueueSize(size_t entries, size_t spare, size_t entry_size) {
  if (entries == 0) return 0;
  const size_t page = core::SystemPageSize();
  return page + core::RoundUp(std::bit_ceil(entries + spare) * std::bit_ceil(entry_size), page);
}

size_t QueuePairSize(const ibv_qp_cap& capacity, size_t spare) {
  constexpr size_t kSendHeader = 240;
  constexpr size_t kReceiveHeader = 48;
  const size_t gathered = capacity.max_send_sge * sizeof(ibv_sge);
  const size_t scattered = capacity.max_recv_sge * sizeof(ibv_sge);
  return WorkQueueSize(capacity.max_send_wr, spare,
                       kSendHeader + std::max<size_t>(gathered, capacity.max_inline_data)) +
         WorkQueueSize(capacity.max_recv_wr, spare, kReceiveHeader + scattered);
}

}  // namespace

QueueMemory::QueueMemory(core::LinkMemory memory, const Domain& domain)
    : memory_(memory), domain_(domain) {
  memory_.Enroll(kVerbsPool, *this);
}

QueueMemory::~QueueMemory() {
  NEAP_ASSERT(bytes_ == 0);
  memory_.Withdraw(*this);
}

uint32_t QueueMemory::SendDepth(uint32_t wanted) const {
  // In a shorter queue an entry matters more, and the memory less.
  constexpr uint32_t kLeastToTrim = 32;
  const uint32_t depth = std::min<uint32_t>(wanted, domain_.limits().max_qp_wr);
  return depth >= kLeastToTrim && std::has_single_bit(depth) ? depth - spare_entries() : depth;
}

size_t QueueMemory::Charge(const ibv_qp_cap& capacity) {
  const size_t bytes = QueuePairSize(capacity, spare_entries());
  const size_t left = kLeftForAllLinks + count_ * kLeftForEachLink;
  core::PoolCounters& counters = memory_.counters(kVerbsPool);
  while (bytes + left > memory_.room() || !memory_.TryHoldMapping(bytes)) {
    if (memory_.ReleaseCached()) continue;
    counters.grow_failures.Add();
    return 0;
  }
  counters.grown_bytes.Add(bytes);
  bytes_ += bytes;
  ++count_;
  return bytes;
}

void QueueMemory::Refund(size_t bytes) {
  memory_.LetGoOfMapping(bytes);
  bytes_ -= bytes;
  --count_;
}

}  // namespace neap::transports::verbs
