#include "core/memory/host_arena.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "core/base/try_heap.h"

namespace neap::core {

bool HostArena::TryCharge(size_t bytes) {
  if (account_ != nullptr && bytes > budget_.Room(*account_)) return false;
  if (!budget_.TryMap(bytes)) return false;
  if (account_ != nullptr) budget_.Charge(*account_, bytes);
  return true;
}

void HostArena::Refund(size_t bytes) {
  budget_.Unmap(bytes);
  if (account_ != nullptr) budget_.Refund(*account_, bytes);
}

// `make(size)` maps the memory, or returns null.
template <typename Make>
neap_status HostArena::Add(size_t size, Region& region, Make make) {
  if (size == 0 || size > budget_.limit()) return NEAP_BUDGET_FULL;
  size = RoundUp(size, kPageSize);
  // What a region really takes is more only where pages are large.
  const size_t charge = RoundUp(size, page_size_);
  if (!TryCharge(charge)) return NEAP_BUDGET_FULL;

  std::byte* data = make(size);
  Region mapped{.data = data, .address = reinterpret_cast<uintptr_t>(data), .size = size};
  neap_status status = NEAP_NO_MEMORY;
  TryHeap([&] {
    if (data == nullptr) return;
    // The entry comes first, since a registration cannot always be taken back.
    regions_[mapped.address].unwanted.resize(charge / page_size_);
    status = registrar_ != nullptr ? registrar_->Register(mapped) : neap_status{NEAP_OK};
  });
  if (status != NEAP_OK) {
    regions_.erase(mapped.address);
    if (data != nullptr) mapper_.Unmap(data, size);
    Refund(charge);
    return status;
  }
  region = regions_[mapped.address].region = mapped;
  budget_.NotePeak();
  return NEAP_OK;
}

neap_status HostArena::Map(size_t size, size_t alignment, Region& region) {
  if (!std::has_single_bit(alignment) || alignment > budget_.limit()) alignment = kPageSize;
  return Add(size, region, [&](size_t rounded) { return mapper_.Map(rounded, alignment); });
}

uint64_t HostArena::Reserve(size_t size) {
  Unreserve();
  if (size == 0 || size / 2 > budget_.limit()) return 0;
  size = RoundUp(size, page_size_);
  std::byte* data = mapper_.Reserve(size);
  if (data != nullptr) reserved_ = {data, size};
  return reinterpret_cast<uintptr_t>(data);
}

void HostArena::Unreserve() {
  Mapper::Unreserve(reserved_.data(), reserved_.size());
  reserved_ = {};
}

neap_status HostArena::MapAt(uint64_t address, size_t size, bool huge, Region& region) {
  const size_t offset = address - reinterpret_cast<uintptr_t>(reserved_.data());
  huge = huge && huge_page_size_ != 0 && (address | size) % huge_page_size_ == 0;
  neap_status status = NEAP_INVALID_ARGUMENT;
  if (offset % page_size_ == 0 && offset < reserved_.size() && size <= reserved_.size() - offset) {
    status = Add(size, region, [&](size_t rounded) -> std::byte* {
      std::byte* data = reserved_.data() + offset;
      if (!mapper_.MapAt(data, rounded, huge)) return nullptr;
      Mapper::Unreserve(reserved_.data(), offset);
      reserved_ = reserved_.subspan(offset + RoundUp(rounded, page_size_));
      return data;
    });
  }
  Unreserve();
  if (status == NEAP_OK) regions_[address].huge = huge;
  return status;
}

neap_status HostArena::Unmap(const Region& region) {
  Mapping* mapping = MappingOf(region, 0, 0);
  if (mapping == nullptr) return NEAP_INVALID_ARGUMENT;
  const Region known = mapping->region;
  if (registrar_ != nullptr) {
    if (const neap_status status = registrar_->Deregister(known)) return status;
  }
  mapper_.Unmap(known.data, known.size);
  Refund(RoundUp(known.size, page_size_) - mapping->absent);
  SetAbsent(*mapping, 0);
  regions_.erase(known.address);
  return NEAP_OK;
}

bool HostArena::FencePassed(uint64_t fence) {
  return fence == kNoFence || registrar_ == nullptr || registrar_->FencePassed(fence);
}

// Null unless those bytes lie in a region of this arena.
HostArena::Mapping* HostArena::MappingOf(const Region& region, size_t offset, size_t size) {
  const auto found = regions_.find(region.address);
  if (found == regions_.end()) return nullptr;
  const size_t whole = found->second.region.size;
  return offset <= whole && size <= whole - offset ? &found->second : nullptr;
}

template <typename Visit>
void HostArena::ForEachRun(Mapping& mapping, Run within, bool unwanted, Visit visit) {
  for (size_t first = within.first; first < within.end; ++first) {
    size_t end = first;
    while (end < within.end && mapping.unwanted[end] == unwanted) ++end;
    if (end != first) visit(Run{first, end});
    first = end;
  }
}

bool HostArena::Discard(const Region& region, size_t offset, size_t size) {
  Mapping* mapping = MappingOf(region, offset, size);
  if (mapping == nullptr) return true;
  if (registrar_ != nullptr && registrar_->Pins(mapping->region))
    whole_.PushBack(mapping->whole_hook);
  ForEachRun(*mapping, {RoundUp(offset, page_size_) / page_size_, (offset + size) / page_size_},
             /*unwanted=*/false, [&](Run run) {
               std::fill_n(mapping->unwanted.begin() + static_cast<ptrdiff_t>(run.first),
                           run.end - run.first, true);
               if (!mapping->whole_hook.linked()) Empty(*mapping, run);
             });
  return true;
}

void HostArena::Empty(Mapping& mapping, Run run) {
  const Region& region = mapping.region;
  if (std::exchange(mapping.huge, false)) Mapper::Split(region.data, region.size, huge_page_size_);
  const size_t size = (run.end - run.first) * page_size_;
  if (mapper_.Discard(region.data + run.first * page_size_, size)) {
    Refund(size);
    SetAbsent(mapping, mapping.absent + size);
  } else {
    for (size_t page = run.first; page < run.end; ++page) mapping.unwanted[page] = false;
  }
}

bool HostArena::Populate(const Region& region, size_t offset, size_t size) {
  Mapping* mapping = MappingOf(region, offset, size);
  const Run pages{offset / page_size_, RoundUp(offset + size, page_size_) / page_size_};
  if (mapping == nullptr || !Fill(*mapping, pages)) return false;
  for (size_t page = pages.first; page < pages.end; ++page) mapping->unwanted[page] = false;
  return true;
}

// Gives memory to all the absent pages among those, or to none.
bool HostArena::Fill(Mapping& mapping, Run within) {
  if (mapping.absent == 0) return true;
  const auto each = [&](auto visit) {
    ForEachRun(mapping, within, /*unwanted=*/true, [&](Run run) {
      visit(mapping.region.data + run.first * page_size_, (run.end - run.first) * page_size_);
    });
  };
  size_t missing = 0;
  each([&](std::byte* /*data*/, size_t size) { missing += size; });
  if (!TryCharge(missing)) return false;
  bool filled = true;
  each([&](std::byte* data, size_t size) { filled = filled && mapper_.Populate(data, size); });
  if (!filled) {
    each([&](std::byte* data, size_t size) { mapper_.Discard(data, size); });
    Refund(missing);
    return false;
  }
  SetAbsent(mapping, mapping.absent - missing);
  budget_.NotePeak();
  return true;
}

void HostArena::SetAbsent(Mapping& mapping, size_t bytes) {
  CountAbsent(mapping.absent, bytes);
  mapping.absent = bytes;
}

bool HostArena::MakeWhole(const Region& region) {
  Mapping* mapping = MappingOf(region, 0, 0);
  if (mapping == nullptr || mapping->absent == 0) return true;
  if (!Fill(*mapping, {0, mapping->unwanted.size()})) return false;
  whole_.PushBack(mapping->whole_hook);
  return true;
}

void HostArena::Loosen(Urgency urgency) {
  for (Mapping& mapping : whole_) {
    if (registrar_ != nullptr && registrar_->Pins(mapping.region) &&
        (urgency == Urgency::kRoutine || registrar_->Deregister(mapping.region) != NEAP_OK)) {
      continue;
    }
    mapping.whole_hook.Unlink();
    ForEachRun(mapping, {0, mapping.unwanted.size()}, /*unwanted=*/true,
               [&](Run run) { Empty(mapping, run); });
  }
}

const Region* HostArena::Find(const void* data) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto after = regions_.upper_bound(address);
  if (after == regions_.begin()) return nullptr;
  const Region& region = std::prev(after)->second.region;
  return address - region.address < region.size ? &region : nullptr;
}

}  // namespace neap::core
