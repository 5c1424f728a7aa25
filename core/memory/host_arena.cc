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
    regions_[mapped.address].pages.resize(size / kPageSize);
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
  // At least half is going to be mapped, so a full budget is refused without a call to the system.
  if (size == 0 || size / 2 >= budget_.unmapped()) return 0;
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
  // A device pins whole regions, so under a low limit on locked memory it needs small ones.
  constexpr size_t kLeastPinned = 16;
  if (huge && registrar_ != nullptr && registrar_->most_pinned() / kLeastPinned < size) {
    status = NEAP_LOCKED_MEMORY;
  } else if (offset % page_size_ == 0 && offset < reserved_.size() &&
             size <= reserved_.size() - offset) {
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

std::span<HostArena::Page> HostArena::PagesOf(Mapping& mapping, size_t first, size_t end) {
  return std::span(mapping.pages).subspan(first, Less(end, first));
}

// Calls `visit(pages, data, size)` for each run of that kind.
template <typename Visit>
void HostArena::ForEachRun(Mapping& mapping, std::span<Page> within, Page kind, Visit visit) {
  for (auto end = within.begin(); end != within.end();) {
    const auto first = std::find(end, within.end(), kind);
    end = std::find_if(first, within.end(), [kind](Page page) { return page != kind; });
    const std::span run(first, end);
    if (run.empty()) return;
    visit(run, mapping.region.data + (run.data() - mapping.pages.data()) * kPageSize,
          run.size() * kPageSize);
  }
}

bool HostArena::Discard(const Region& region, size_t offset, size_t size) {
  Mapping* mapping = page_size_ == kPageSize ? MappingOf(region, offset, size) : nullptr;
  if (mapping == nullptr) return true;
  std::ranges::replace(
      PagesOf(*mapping, RoundUp(offset, kPageSize) / kPageSize, (offset + size) / kPageSize),
      Page::kWanted, Page::kUnwanted);
  put_off_.PushBack(mapping->hook);
  return true;
}

bool HostArena::Flush(Urgency urgency) {
  constexpr size_t kStep = 8 * kMiB;
  size_t work = 0;
  for (const bool unpin : {false, true}) {
    if (unpin && (urgency == Urgency::kRoutine || work != 0)) break;
    for (Mapping& mapping : put_off_) {
      if (work >= kStep) return true;
      const bool pinned = registrar_ != nullptr && registrar_->Pins(mapping.region);
      if (!pinned || (unpin && registrar_->Deregister(mapping.region) == NEAP_OK))
        work += Empty(mapping);
    }
  }
  return false;
}

// Frees its unwanted pages, and returns the work that this was, in bytes.
size_t HostArena::Empty(Mapping& mapping) {
  constexpr size_t kCallCost = 16 * kKiB;
  size_t work = 0;
  mapping.hook.Unlink();
  ForEachRun(mapping, mapping.pages, Page::kUnwanted,
             [&](std::span<Page> run, std::byte* data, size_t size) {
               if (std::exchange(mapping.huge, false))
                 Mapper::Split(mapping.region.data, mapping.region.size, huge_page_size_);
               if (!mapper_.Discard(data, size)) return;
               std::ranges::fill(run, Page::kAbsent);
               Refund(size);
               SetAbsent(mapping, mapping.absent + size);
               work += kCallCost + size;
             });
  return work;
}

bool HostArena::Populate(const Region& region, size_t offset, size_t size) {
  Mapping* mapping = MappingOf(region, offset, size);
  if (mapping == nullptr) return false;
  const std::span pages =
      PagesOf(*mapping, offset / kPageSize, RoundUp(offset + size, kPageSize) / kPageSize);
  if (!Fill(*mapping, pages)) return false;
  std::ranges::fill(pages, Page::kWanted);
  return true;
}

// Gives memory to all the absent pages among those, or to none. The caller marks them.
bool HostArena::Fill(Mapping& mapping, std::span<Page> within) {
  const size_t missing = std::ranges::count(within, Page::kAbsent) * kPageSize;
  if (missing == 0) return true;
  if (!TryCharge(missing)) return false;
  bool filled = true;
  ForEachRun(mapping, within, Page::kAbsent, [&](auto /*run*/, std::byte* data, size_t size) {
    filled = filled && mapper_.Populate(data, size);
  });
  if (!filled) {
    ForEachRun(mapping, within, Page::kAbsent,
               [&](auto /*run*/, std::byte* data, size_t size) { mapper_.Discard(data, size); });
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
  if (mapping == nullptr || mapping->region.size != region.size || mapping->absent == 0)
    return true;
  if (!Fill(*mapping, mapping->pages)) return false;
  std::ranges::replace(mapping->pages, Page::kAbsent, Page::kUnwanted);
  put_off_.PushBack(mapping->hook);
  return true;
}

const Region* HostArena::Find(const void* data) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto after = regions_.upper_bound(address);
  if (after == regions_.begin()) return nullptr;
  const Region& region = std::prev(after)->second.region;
  return address - region.address < region.size ? &region : nullptr;
}

}  // namespace neap::core
