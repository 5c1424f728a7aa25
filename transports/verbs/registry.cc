#include "transports/verbs/registry.h"

#include <algorithm>
#include <cerrno>

#include "core/base/try_heap.h"

namespace neap::transports::verbs {
namespace {

// So that a few links do not take all of the locked memory.
constexpr size_t kMaxLoan = core::kMiB;

size_t PagesUnder(const void* data, size_t size) {
  const size_t page = core::SystemPageSize();
  return core::RoundUp(reinterpret_cast<uintptr_t>(data) % page + size, page);
}

}  // namespace

size_t Registry::Entry::Covered(const void* data) const {
  const size_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(mr->addr);
  return offset < mr->length ? mr->length - offset : 0;
}

ibv_sge Registry::Entry::Describe(const void* data, size_t size) const {
  return {.addr = reinterpret_cast<uintptr_t>(data),
          .length = static_cast<uint32_t>(size),
          .lkey = mr->lkey};
}

Registry::Registry(core::LinkMemory memory, Duration command_time)
    : memory_(memory), command_time_(command_time) {
  memory_.AttachDevice(this, this);
}

Registry::~Registry() {
  NEAP_ASSERT(entries_.empty() && fences_.empty() && pinned_ == 0);
  memory_.AttachDevice(nullptr, nullptr);
}

// What is registered as a whole for the sake of this byte. It is empty if there is no such thing.
core::Region Registry::HomeOf(const void* data) const {
  const core::Region* region = memory_.FindChunkRegion(data);
  return region != nullptr ? *region : RegionOf(memory_.FindBuffer(data));
}

Registry::Entry* Registry::Find(ibv_pd* pd, core::Segment bytes) {
  const core::Region home = HomeOf(bytes.data);
  if (reinterpret_cast<uintptr_t>(bytes.data) + bytes.size > home.address + home.size) {
    return nullptr;
  }
  auto found = entries_.find({home.address, pd});
  if (found == entries_.end()) {
    std::unique_ptr<Entry> entry = NewEntry(pd, home, IBV_ACCESS_LOCAL_WRITE);
    if (!entry) return nullptr;
    ibv_mr* mr = entry->mr;
    const Key key(home.address, pd);
    if (!core::TryHeap([&] { found = entries_.emplace(key, std::move(entry)).first; })) {
      Discard(mr);
      return nullptr;
    }
    review_at_ = std::min(review_at_, memory_.clock().Now() + kIdleTime);
  }
  found->second->used = true;
  return found->second.get();
}

Registry::Entry* Registry::Borrow(ibv_pd* pd, core::Segment bytes, unsigned access) {
  std::unique_ptr<Entry> entry =
      NewEntry(pd, RegionOf({bytes.data, std::min(bytes.size, kMaxLoan)}), access);
  if (!entry) return nullptr;
  entry->users = 1;
  entry->lent = true;
  return entry.release();
}

void Registry::Release(Entry& entry) {
  if (--entry.users != 0 || !entry.lent) return;
  if (entry.mr != nullptr) Discard(entry.mr);
  delete &entry;
}

std::unique_ptr<Registry::Entry> Registry::NewEntry(ibv_pd* pd, const core::Region& region,
                                                    unsigned access) {
  // Pinning a region costs more than copying it, so none is evicted in favour of another.
  if (PagesUnder(region.data, region.size) > allowance_ - pinned_) return nullptr;
  const Time now = memory_.clock().Now();
  if (now < paused_until_ || out_of_time()) return nullptr;
  if (now < refused_until_ && region.address - refused_.address < refused_.size) return nullptr;
  std::unique_ptr<Entry> entry = memory_.New<Entry>();
  // This comes last, since taking any other memory could make the holes again.
  if (entry && !memory_.MakeWhole(region)) return nullptr;
  if (entry) entry->mr = CountedPin(pd, region, access);
  if (entry && entry->mr != nullptr) return entry;
  if (!entry || errno == ENOMEM) {
    paused_until_ = now + kRetryDelay;
  } else {
    refused_ = region;
    refused_until_ = now + kRetryDelay;
  }
  return nullptr;
}

ibv_mr* Registry::Expose(ibv_pd* pd, const core::Region& range, unsigned access) {
  const size_t size = PagesUnder(range.data, range.size);
  const size_t room = allowance_ - pinned_;
  if (size > room && !Shed(size - room)) return nullptr;
  ibv_mr* mr = CountedPin(pd, range, access);
  // The rest of the process may have taken more than its half of the limit.
  return mr == nullptr && errno == ENOMEM && Shed(size) ? CountedPin(pd, range, access) : mr;
}

// Unpins this much of what has no users, buffers last; or nothing, if there is not as much.
bool Registry::Shed(size_t bytes) {
  size_t idle = 0;
  for (const auto& [key, entry] : entries_) {
    if (entry->users == 0) idle += PagesUnder(entry->mr->addr, entry->mr->length);
  }
  if (idle < bytes) return false;
  const size_t target = pinned_ - bytes;
  for (const bool buffers : {false, true}) {
    std::erase_if(entries_, [&](const auto& item) {
      return pinned_ > target && homes_.contains(item.first.first) == buffers && Drop(*item.second);
    });
  }
  return pinned_ <= target;
}

ibv_mr* Registry::CountedPin(ibv_pd* pd, const core::Region& region, unsigned access) {
  const Time start = memory_.clock().Now();
  ibv_mr* mr = Pin(pd, region, access, memory_);
  spent_ += memory_.clock().Now() - start;
  if (mr != nullptr) pinned_ += PagesUnder(region.data, region.size);
  return mr;
}

bool Registry::CountedUnpin(ibv_mr* mr) {
  const size_t size = PagesUnder(mr->addr, mr->length);
  const Time start = memory_.clock().Now();
  const bool unpinned = Unpin(mr, memory_);
  spent_ += memory_.clock().Now() - start;
  if (!unpinned) return false;
  pinned_ -= size;
  return true;
}

bool Registry::Discard(ibv_mr* mr) {
  if (CountedUnpin(mr)) return true;
  // Without a record, it goes only when the device is closed.
  if (!core::TryHeap([&] { stuck_.push_back(mr); })) pinned_ -= PagesUnder(mr->addr, mr->length);
  review_at_ = std::min(review_at_, memory_.clock().Now() + kIdleTime);
  return false;
}

neap_status Registry::Deregister(const core::Region& region) {
  auto entry = entries_.lower_bound({region.address, nullptr});
  while (entry != entries_.end() && entry->first.first == region.address) {
    if (!Drop(*entry->second)) return NEAP_SYSTEM_ERROR;
    entry = entries_.erase(entry);
  }
  return NEAP_OK;
}

void Registry::OnBufferAdded(core::Segment buffer) {
  ++homes_[HomeOf(buffer.data).address];
  for (ibv_pd* pd : domains_) {
    BeginPass();  // The application has asked for this, and no message waits for it.
    Find(pd, buffer);
  }
  BeginPass();
}

void Registry::OnBufferRemoved(core::Segment buffer) {
  const core::Region* region = memory_.FindChunkRegion(buffer.data);
  const uint64_t home = region != nullptr ? region->address : RegionOf(buffer).address;
  if (--homes_.at(home) == 0) homes_.erase(home);
  if (region != nullptr) {
    review_at_ = std::min(review_at_, memory_.clock().Now() + kIdleTime);
    return;
  }
  // Whatever is mapped there next must not be taken for these pages.
  for (ibv_pd* pd : domains_) {
    auto node = entries_.extract({home, pd});
    if (node.empty()) continue;
    Discard(std::exchange(node.mapped()->mr, nullptr));
    // The application has not waited for an outcome. That link will break.
    if (node.mapped()->users != 0) node.mapped().release()->lent = true;
  }
}

void Registry::Evict() {
  std::erase_if(entries_, [&](const auto& item) { return Drop(*item.second); });
  paused_until_ = memory_.clock().Now() + kRetryDelay;
}

void Registry::Forget(ibv_pd* pd) {
  std::erase(domains_, pd);
  const auto forget = [&](ibv_mr* mr) {
    if (mr->pd != pd) return false;
    // If this fails, closing the device, which comes next, does it.
    if (!CountedUnpin(mr)) pinned_ -= PagesUnder(mr->addr, mr->length);
    return true;
  };
  std::erase_if(entries_, [&](const auto& item) { return forget(item.second->mr); });
  std::erase_if(stuck_, forget);
}

Time Registry::Maintain(Time now) {
  if (now < review_at_) return review_at_;
  std::erase_if(stuck_, [&](ibv_mr* mr) { return CountedUnpin(mr); });
  bool watching = !stuck_.empty();
  std::erase_if(entries_, [&](const auto& item) {
    if (homes_.contains(item.first.first)) return false;
    if (!std::exchange(item.second->used, false) && Drop(*item.second)) return true;
    watching = true;
    return false;
  });
  return review_at_ = watching ? now + kIdleTime : kNever;
}

}  // namespace neap::transports::verbs
