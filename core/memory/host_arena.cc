#include "core/memory/host_arena.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <bit>
#include <cerrno>
#include <iterator>

#include "core/base/try_heap.h"

namespace neap::core {
namespace {

// What a region really takes, and so is charged. It is more only where pages are large.
size_t Occupied(size_t size) { return RoundUp(size, SystemPageSize()); }

}  // namespace

std::byte* Mapper::Map(size_t size, size_t alignment) {
  size = Occupied(size);
  // Address space is free: take enough to cut an aligned part from, and touch only that part.
  const size_t spare = Occupied(Less(alignment, kPageSize));
  void* mapping =
      mmap(nullptr, size + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
  const auto start = reinterpret_cast<uintptr_t>(mapping);
  const size_t head = spare == 0 ? 0 : RoundUp(start, alignment) - start;
  std::byte* data = static_cast<std::byte*>(mapping) + head;
  if (head != 0) munmap(mapping, head);
  if (head != spare) munmap(data + size, spare - head);

  // Otherwise the kernel could merge neighbours into huge pages, and hold more than was charged.
  madvise(data, size, MADV_NOHUGEPAGE);
  // One call is cheaper than a fault per page. Kernels before 5.14 lack it, and fault instead.
  if (madvise(data, size, MADV_POPULATE_WRITE) != 0 && errno == ENOMEM) {
    munmap(data, size);
    return nullptr;
  }
  return data;
}

void Mapper::Unmap(std::byte* data, size_t size) {
  ASAN_UNPOISON_MEMORY_REGION(data, size);
  munmap(data, Occupied(size));
}

neap_status HostArena::Map(size_t size, size_t alignment, Region& region) {
  if (size == 0 || size > budget_.limit()) return NEAP_BUDGET_FULL;
  size = RoundUp(size, kPageSize);
  if (!std::has_single_bit(alignment) || alignment > budget_.limit()) alignment = kPageSize;
  const size_t charge = Occupied(size);
  if (account_ != nullptr && charge > budget_.Room(*account_)) return NEAP_BUDGET_FULL;
  if (!budget_.TryMap(charge)) return NEAP_BUDGET_FULL;
  if (account_ != nullptr) budget_.Charge(*account_, charge);

  std::byte* data = mapper_.Map(size, alignment);
  Region mapped{.data = data, .address = reinterpret_cast<uintptr_t>(data), .size = size};
  neap_status status = NEAP_NO_MEMORY;
  TryHeap([&] {
    if (data == nullptr) return;
    // The entry comes first, since a registration cannot always be taken back.
    regions_[mapped.address] = mapped;
    status = registrar_ != nullptr ? registrar_->Register(mapped) : neap_status{NEAP_OK};
  });
  if (status != NEAP_OK) {
    regions_.erase(mapped.address);
    if (data != nullptr) mapper_.Unmap(data, size);
    Forget(size);
    return status;
  }
  region = regions_[mapped.address] = mapped;
  budget_.NotePeak();
  return NEAP_OK;
}

neap_status HostArena::Unmap(const Region& region) {
  const auto found = regions_.find(region.address);
  if (found == regions_.end()) return NEAP_INVALID_ARGUMENT;
  const Region known = found->second;
  if (registrar_ != nullptr) {
    if (const neap_status status = registrar_->Deregister(known)) return status;
  }
  regions_.erase(found);
  mapper_.Unmap(known.data, known.size);
  Forget(known.size);
  return NEAP_OK;
}

void HostArena::Forget(size_t size) {
  budget_.Unmap(Occupied(size));
  if (account_ != nullptr) budget_.Refund(*account_, Occupied(size));
}

bool HostArena::FencePassed(uint64_t fence) {
  return fence == kNoFence || registrar_ == nullptr || registrar_->FencePassed(fence);
}

const Region* HostArena::Find(const void* data) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto after = regions_.upper_bound(address);
  if (after == regions_.begin()) return nullptr;
  const Region& region = std::prev(after)->second;
  return address - region.address < region.size ? &region : nullptr;
}

}  // namespace neap::core
