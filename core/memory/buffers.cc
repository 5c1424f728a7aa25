#include "core/memory/buffers.h"

#include <bit>

#include "core/memory/memory.h"

namespace neap::core {
namespace {

// A buffer's entries in the tables of the node and of a device.
constexpr size_t kBufferCost = 256;

}  // namespace

neap_status Buffers::Allocate(size_t size, void*& data) {
  if (size == 0) return NEAP_INVALID_ARGUMENT;
  if (size > memory_.budget().limit()) return NEAP_TOO_LARGE;
  Record record{.size = size, .held = std::bit_ceil(std::max(size, kPageSize))};
  record.source = record.held <= memory_.chunks().max_size() ? Source::kChunk : Source::kRegion;
  if (record.source == Source::kRegion) record.held = RoundUp(size, kPageSize);
  if (record.held + kBufferCost > memory_.budget().Room(account_)) return NEAP_NO_MEMORY;

  std::byte* bytes = Take(record);
  if (bytes == nullptr && memory_.ReleaseCached()) bytes = Take(record);
  if (bytes == nullptr) return NEAP_NO_MEMORY;
  Add(bytes, record);
  data = bytes;
  return NEAP_OK;
}

std::byte* Buffers::Take(const Record& record) {
  if (record.source == Source::kChunk) {
    Chunk chunk;
    return memory_.chunks().Allocate(record.held, chunk) ? chunk.data : nullptr;
  }
  Region region;
  if (memory_.chunk_arena().Map(record.held, kPageSize, region) != NEAP_OK) return nullptr;
  mapped_bytes_ += record.held;
  return region.data;
}

neap_status Buffers::Register(Segment buffer) {
  const auto* data = static_cast<const std::byte*>(buffer.data);
  if (!IsRange(buffer) || Find(data).size != 0 || memory_.chunk_arena().Find(data) != nullptr) {
    return NEAP_INVALID_ARGUMENT;
  }
  const auto next = records_.lower_bound(data);
  if (next != records_.end() && next->first < data + buffer.size) return NEAP_INVALID_ARGUMENT;
  if (kBufferCost > memory_.budget().Room(account_)) return NEAP_NO_MEMORY;
  Add(data, {.size = buffer.size});
  return NEAP_OK;
}

void Buffers::Add(const std::byte* data, const Record& record) {
  records_.emplace(data, record);
  memory_.budget().Charge(account_, record.held + kBufferCost);
  if (observer_ != nullptr) observer_->OnBufferAdded({data, record.size});
}

void Buffers::Release(const void* data) {
  const Record record = records_.extract(static_cast<const std::byte*>(data)).mapped();
  if (observer_ != nullptr) observer_->OnBufferRemoved({data, record.size});
  memory_.budget().Refund(account_, record.held + kBufferCost);
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (record.source == Source::kChunk) {
    memory_.chunks().Free(address, record.held, kNoFence);
  } else if (record.source == Source::kRegion &&
             memory_.chunk_arena().Unmap({.address = address}) == NEAP_OK) {
    mapped_bytes_ -= record.held;
  }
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
