#include "transports/verbs/send_pool.h"

#include <functional>
#include <utility>

namespace neap::transports::verbs {

SendPool::SendPool(const Environment& environment, const Domain& domain, PinnedMemory& pinned,
                   uint32_t max_entries)
    : environment_(environment),
      domain_(domain),
      pinned_(pinned),
      max_entries_(max_entries),
      max_inline_(domain.adapter().MaxInline(max_entries)),
      device_memory_(environment, domain),
      sends_(kSendSlots),
      pages_(size_t{kSendSlots} * max_entries) {
  const size_t depth = environment.options.sends_in_flight;
  scratch_.requests.resize(depth);
  scratch_.entries.resize(depth * max_entries);
  scratch_.inline_bytes.resize(depth * kMaxInline);
  for (Send& send : sends_) send.next = std::exchange(free_, &send);
}

absl::Status SendPool::Open() {
  std::vector<std::byte*> pages(kSpareFrames * max_entries_);
  if (!Allocate(pages)) return pinned_.Refusal();
  std::sort(pages.begin(), pages.end(), std::less<>());
  spare_pages_ = free_spare_pages_ = pages;
  return absl::OkStatus();
}

Send* SendPool::TakeSlot(SendQueue& queue) {
  Send* send = free_;
  if (send == nullptr) return nullptr;
  free_ = send->next;
  --free_count_;
  *send = {.queue = &queue};
  return send;
}

bool SendPool::Allocate(std::span<std::byte*> pages) {
  size_t count = 0;
  const bool whole = pinned_.Insist([&] {
    count += pinned_.pages().Allocate(pages.subspan(count));
    return count == pages.size();
  });
  if (!whole) pinned_.pages().Free(pages.first(count));
  return whole;
}

bool SendPool::TakePages(Send& send, size_t count, bool may_use_spare) {
  NEAP_ASSERT(count <= max_entries_);
  send.page_count = count;
  if (!Allocate(PagesOf(send))) {
    if (!may_use_spare || free_spare_pages_.size() < count) {
      send.page_count = 0;
      return false;
    }
    for (std::byte*& page : PagesOf(send)) {
      page = free_spare_pages_.back();
      free_spare_pages_.pop_back();
    }
  }
  pages_out_ += count;
  return true;
}

void SendPool::Free(Send& send) {
  if (const std::span pages = PagesOf(send); !pages.empty()) {
    pages_out_ -= pages.size();
    if (std::binary_search(spare_pages_.begin(), spare_pages_.end(), pages[0], std::less<>())) {
      free_spare_pages_.insert(free_spare_pages_.end(), pages.begin(), pages.end());
    } else {
      pinned_.pages().Free(pages);
    }
  }
  if (send.block.size != 0) device_memory_.Free(send.block);
  if (send.registration != nullptr) environment_.registry.Release(*send.registration);
  send = {.next = free_};
  free_ = &send;
  ++free_count_;
}

}  // namespace neap::transports::verbs
