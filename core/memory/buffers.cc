#include "core/memory/buffers.h"

#include "core/base/try_heap.h"

namespace neap::core {
namespace {

// A buffer's entries in the tables of the node and of a device.
constexpr size_t kBufferCost = 256;

}  // namespace

neap_status Buffers::Allocate(size_t size, void*& data) {
  NEAP_ASSERT(size != 0);
  if (size > budget_.limit()) return NEAP_TOO_LARGE;
  const Record record{.size = size, .held = pools_.BufferSize(size)};
  if (record.held + kBufferCost > budget_.Room(account_)) return NEAP_NO_MEMORY;
  std::byte* bytes = pools_.TakeBuffer(record.held);
  if (bytes == nullptr) return NEAP_NO_MEMORY;
  if (!Add(bytes, record)) {
    Free(bytes, record);
    return NEAP_NO_MEMORY;
  }
  data = bytes;
  return NEAP_OK;
}

neap_status Buffers::Register(Segment buffer) {
  const auto* data = static_cast<const std::byte*>(buffer.data);
  if (!IsRange(buffer) || Find(data).size != 0 || pools_.chunk_arena().Find(data) != nullptr) {
    return NEAP_INVALID_ARGUMENT;
  }
  const auto next = records_.lower_bound(data);
  if (next != records_.end() && next->first < data + buffer.size) return NEAP_INVALID_ARGUMENT;
  if (kBufferCost > budget_.Room(account_)) return NEAP_NO_MEMORY;
  return Add(data, {.size = buffer.size}) ? NEAP_OK : NEAP_NO_MEMORY;
}

// Returns false, and changes nothing, if the heap is exhausted.
bool Buffers::Add(const std::byte* data, const Record& record) {
  budget_.Charge(account_, record.held + kBufferCost);
  const bool added = TryHeap([&] {
    records_.emplace(data, record);
    if (observer_ != nullptr) observer_->OnBufferAdded({data, record.size});
  });
  if (!added) {
    records_.erase(data);
    budget_.Refund(account_, record.held + kBufferCost);
  }
  return added;
}

void Buffers::Release(const void* data) {
  const Record record = records_.extract(static_cast<const std::byte*>(data)).mapped();
  if (observer_ != nullptr) observer_->OnBufferRemoved({data, record.size});
  budget_.Refund(account_, record.held + kBufferCost);
  Free(data, record);
}

void Buffers::Free(const void* data, const Record& record) {
  if (record.held != 0) pools_.GiveBuffer(data, record.held);
}

void Buffers::ReleaseAll() {
  while (!records_.empty()) Release(records_.begin()->first);
}

Segment Buffers::Find(const void* data) const {
  const auto* byte = static_cast<const std::byte*>(data);
  auto found = records_.upper_bound(byte);
  if (found == records_.begin()) return {};
  const auto& [start, record] = *--found;
  return byte < start + record.size ? Segment{start, record.size} : Segment{};
}

}  // namespace neap::core
