#include "core/memory/taken_pages.h"

#include <array>

namespace neap::core {
namespace {

using PageList = std::array<std::byte*, PoolSet::kMostTakenOver>;

// Empty if there are too many.
std::span<std::byte* const> PagesUnder(Segments payload, PageList& list) {
  size_t count = 0;
  for (const Segment& segment : payload) {
    auto* data = static_cast<std::byte*>(const_cast<void*>(segment.data));
    for (std::byte* page = data - reinterpret_cast<uintptr_t>(data) % kPageSize;
         page < data + segment.size; page += kPageSize) {
      if (count == list.size()) return {};
      list[count++] = page;
    }
  }
  return std::span(list).first(count);
}

}  // namespace

size_t TakenPages::Take(Segments payload, const void* owner, Neighbours& neighbours) {
  PageList list;
  std::span pages = PagesUnder(payload, list);
  if (pages.empty()) return 0;
  const bool shares = latest_ != nullptr && latest_owner_ == owner && latest_page_ == pages.front();
  if (shares) pages = pages.subspan(1);
  const size_t size = pages.size() * kPageSize;
  if (size > RoundUp(SizeOf(payload), kPageSize) || !pools_.TakeOver(pages)) return 0;

  if (shares) (neighbours.before = latest_)->after = &neighbours;
  latest_ = &neighbours;
  latest_owner_ = owner;
  latest_page_ = pages.back();
  return size;
}

size_t TakenPages::Give(Segments payload, Neighbours& neighbours) {
  PageList list;
  std::span pages = PagesUnder(payload, list);
  if (neighbours.before != nullptr) {
    neighbours.before->after = nullptr;
    pages = pages.subspan(1);
  }
  if (neighbours.after != nullptr) {
    neighbours.after->before = nullptr;
    pages = pages.first(pages.size() - 1);
  }
  if (latest_ == &neighbours) latest_ = nullptr;
  for (std::byte* page : pages) pools_.GivePage(page, Lifetime::kKept);
  return pages.size() * kPageSize;
}

}  // namespace neap::core
