#include "plugins/adapters.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>
#include <vector>

#include "core/base/try_heap.h"

namespace neap::plugins {

// Arrays cross the ABI as they are.
static_assert(sizeof(core::Segment) == sizeof(neap_plugin_segment) &&
              offsetof(core::Segment, size) == offsetof(neap_plugin_segment, length));
static_assert(sizeof(core::Receive) == sizeof(neap_plugin_receive) &&
              offsetof(core::Receive, segment_count) ==
                  offsetof(neap_plugin_receive, segment_count) &&
              offsetof(core::Receive, handle) == offsetof(neap_plugin_receive, handle));

// The poster's side of the status bits. It holds the lock from Acquire() to Release(). If it cannot
// have the lock, it borrows other pages for that long, and leaves the word and the attached pages
// to whoever has.
class PageAdapter::Attachment final : public core::Attachment {
 public:
  Attachment(PageAdapter& pool, size_t page_count, uint64_t* status)
      : pool_(pool), shared_{.page_count = page_count} {
    if (pool.table().attach != nullptr) shared_.status = status;
  }
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;

  ~Attachment() override {
    Release({});
    if (shared_.pages == nullptr) return;
    const bool locked = neap_attach_lock(shared_.status, lock_tries()) != NEAP_ATTACH_LOCKED;
    pool_.table().detach(pool_.self(), &shared_);
    if (locked) neap_attach_unlock(shared_.status, false);
  }

  std::span<std::byte* const> Acquire() override {
    if (holds_lock()) return attached_pages();
    if (!borrowed_.empty()) return borrowed_;
    if (shared_.status == nullptr) return Borrow(stats().slow_attaches);

    const int seen = neap_attach_lock(shared_.status, lock_tries());
    if (seen == NEAP_ATTACH_LOCKED) return Borrow(stats().forced_attaches);
    // The word alone is not believed: another process may be able to write it.
    if (seen == NEAP_ATTACH_ATTACHED && shared_.pages != nullptr) [[likely]] {
      stats().fast_attaches.Add();
    } else if (!Attach()) {
      return {};
    }
    shared_.idle_since = NEAP_PLUGIN_NEVER;
    pool_.posting_pages_ += shared_.page_count;
    return attached_pages();
  }

  void Release(core::Time now) override {
    if (holds_lock()) [[likely]] {
      shared_.idle_since = std::min<int64_t>(core::NanosOf(now), NEAP_PLUGIN_NEVER - 1);
      pool_.posting_pages_ -= shared_.page_count;
      neap_attach_unlock(shared_.status, true);
    } else if (!borrowed_.empty()) {
      pool_.Free(std::exchange(borrowed_, {}));
    }
  }

 private:
  bool holds_lock() const { return shared_.idle_since == NEAP_PLUGIN_NEVER; }
  uint32_t lock_tries() const { return std::max(pool_.instance().info().lock_tries, 1U); }
  core::PoolCounters& stats() { return pool_.instance().stats(); }
  std::span<std::byte* const> attached_pages() const {
    return {reinterpret_cast<std::byte* const*>(shared_.pages), shared_.page_count};
  }

  // Called with the lock, which it gives up on failure.
  [[gnu::noinline]] bool Attach() {
    // A reclaimer elsewhere has cleared the bit, but only this thread can return the pages.
    if (shared_.pages != nullptr) pool_.table().detach(pool_.self(), &shared_);
    const bool attached = pool_.table().attach(pool_.self(), &shared_);
    pool_.instance().CountGrowth(attached);
    if (attached) {
      stats().slow_attaches.Add();
    } else {
      neap_attach_unlock(shared_.status, false);
    }
    return attached;
  }

  [[gnu::noinline]] std::span<std::byte* const> Borrow(core::Counter& attaches) {
    std::vector<std::byte*> pages;
    if (!core::TryHeap([&] { pages.resize(shared_.page_count); })) return {};
    const size_t taken = pool_.Allocate(pages);
    if (taken < pages.size()) {
      pool_.Free(std::span(pages).first(taken));
      return {};
    }
    attaches.Add();
    return borrowed_ = std::move(pages);
  }

  PageAdapter& pool_;
  neap_plugin_attachment shared_;
  std::vector<std::byte*> borrowed_;
};

// For a plugin without attach_region(), this stands in with a fixed idle time.
class PageAdapter::SharedAttachment final : public core::SharedAttachment {
 public:
  SharedAttachment(PageAdapter& pool, const core::Region& region, uint64_t* status)
      : pool_(pool),
        mapping_(region),
        shared_{.page_count = region.size / core::kPageSize, .idle_since = NEAP_PLUGIN_NEVER} {
    shared_.status = status;
  }
  SharedAttachment(const SharedAttachment&) = delete;
  SharedAttachment& operator=(const SharedAttachment&) = delete;
  ~SharedAttachment() override { Detach(); }

  bool Attach() {
    if (pool_.table().attach_region != nullptr)
      return pool_.table().attach_region(pool_.self(), &shared_, &mapping_);
    return standing_in_ = arena().Populate(mapping_.region, 0, mapping_.length);
  }

  core::Time Review(core::Time now, core::Time idle_since, core::Urgency urgency) override {
    constexpr core::Duration kIdleTime = 500 * core::kMillisecond;
    shared_.idle_since = core::NanosOf(idle_since);
    if (!standing_in_) return core::kNever;
    const core::Time due = std::max(std::min(idle_since, now), tried_at_) + kIdleTime;
    if (now < due && urgency == core::Urgency::kRoutine) return due;
    tried_at_ = now;
    Reclaim();
    return standing_in_ ? now + kIdleTime : core::kNever;
  }

  void Reclaim() override {
    if (shared_.idle_since == NEAP_PLUGIN_NEVER) return;
    const int seen = neap_attach_lock(shared_.status, 1);
    if (seen == NEAP_ATTACH_LOCKED) return;
    const bool idle = arena().Discard(mapping_.region, 0, mapping_.length);
    if (idle) Detach();
    neap_attach_unlock(shared_.status, !idle && seen == NEAP_ATTACH_ATTACHED);
  }

 private:
  core::Arena& arena() { return pool_.instance().arena(); }
  void Detach() {
    standing_in_ = false;
    if (shared_.handle != nullptr) pool_.table().detach(pool_.self(), &shared_);
  }

  PageAdapter& pool_;
  const PoolInstance::Mapping mapping_;
  neap_plugin_attachment shared_;
  bool standing_in_ = false;
  core::Time tried_at_;
};

size_t PageAdapter::Allocate(std::span<std::byte*> pages, core::Lifetime lifetime) {
  const bool apart = lifetime == core::Lifetime::kKept && table().allocate_kept_pages != nullptr;
  const size_t taken = (apart ? table().allocate_kept_pages : table().allocate_pages)(
      self(), reinterpret_cast<void**>(pages.data()), pages.size());
  instance().CountGrowth(taken >= pages.size());
  return std::min(taken, pages.size());
}

void PageAdapter::Free(std::span<std::byte* const> pages) {
  const bool pages_were_in_use =
      table().free_pages(self(), reinterpret_cast<void* const*>(pages.data()), pages.size());
  NEAP_ASSERT(pages_were_in_use);
}

std::unique_ptr<core::Attachment> PageAdapter::NewAttachment(size_t page_count, uint64_t* status) {
  static_assert(sizeof(Attachment) <= 80, "every idle peer pays for one");
  NEAP_ASSERT(page_count > 0);
  return std::make_unique<Attachment>(*this, page_count, status);
}

std::unique_ptr<core::SharedAttachment> PageAdapter::AttachShared(const core::Region& region,
                                                                  uint64_t* status) {
  std::unique_ptr<SharedAttachment> attachment;
  core::TryHeap([&] { attachment = std::make_unique<SharedAttachment>(*this, region, status); });
  return attachment && attachment->Attach() ? std::move(attachment) : nullptr;
}

bool ChunkAdapter::Allocate(size_t size, core::Lifetime lifetime, core::Chunk& chunk) {
  const bool apart = lifetime == core::Lifetime::kKept && table().allocate_kept_chunk != nullptr;
  uint64_t offset = 0;
  const neap_plugin_region* found =
      (apart ? table().allocate_kept_chunk : table().allocate_chunk)(self(), size, &offset);
  instance().CountGrowth(found != nullptr);
  if (found == nullptr) return false;
  const core::Region& region = PoolInstance::RegionOf(found);
  chunk = {.data = region.data == nullptr ? nullptr : region.data + offset,
           .region_handle = region.handle,
           .offset = offset,
           .address = region.address + offset};
  return true;
}

void ChunkAdapter::Free(uint64_t address, size_t size, uint64_t fence) {
  const bool chunk_was_in_use = table().free_chunk(self(), address, size, fence);
  NEAP_ASSERT(chunk_was_in_use);
}

RecordAdapter::~RecordAdapter() {
  for (const auto& [record, resource] : custom_) {
    callbacks_.free(callbacks_.context, record, resource);
  }
}

void* RecordAdapter::Allocate(uint64_t resource) {
  if (callbacks_.allocate != nullptr && callbacks_.free != nullptr) {
    void* record =
        callbacks_.allocate(callbacks_.context, core::kRecordSize, core::kRecordSize, resource);
    if (record != NEAP_RECORD_USE_DEFAULT) {
      record = record == nullptr ? nullptr : Adopt(record, resource);
      instance().CountGrowth(record != nullptr);
      return record;
    }
  }
  void* record = table().allocate_record(self(), resource);
  instance().CountGrowth(record != nullptr);
  return record;
}

void* RecordAdapter::Adopt(void* record, uint64_t resource) {
  try {
    if (reinterpret_cast<uintptr_t>(record) % core::kRecordSize == 0) {
      // One that is in use already must be neither zeroed nor given back.
      if (!custom_.emplace(record, resource).second) return nullptr;
      return std::memset(record, 0, core::kRecordSize);
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // The caller may be an RDMA provider, written in C. The record goes back like a misaligned one.
  }
  callbacks_.free(callbacks_.context, record, resource);
  return nullptr;
}

bool RecordAdapter::Free(void* record, uint64_t resource) {
  const auto custom = custom_.extract(record);
  if (custom.empty()) return table().free_record(self(), record, resource);
  callbacks_.free(callbacks_.context, record, custom.mapped());
  return true;
}

absl::Status RingAdapter::Create(const Choice& choice, size_t header_size, uint32_t max_segments) {
  const neap_plugin_host host{
      .context = this,
      .take_pages =
          [](void* self, void** pages, size_t count) {
            return static_cast<RingAdapter*>(self)->pages_.Allocate(
                {reinterpret_cast<std::byte**>(pages), count});
          },
      .give_pages =
          [](void* self, void* const* pages, size_t count) {
            static_cast<RingAdapter*>(self)->pages_.Free(
                {reinterpret_cast<std::byte* const*>(pages), count});
          },
      .take_block = [](void* self, size_t length) -> void* {
        core::Chunk chunk;
        return static_cast<RingAdapter*>(self)->chunks_.Allocate(length, chunk) ? chunk.data
                                                                                : nullptr;
      },
      // A receive is released only once it has completed, so there is nothing to fence.
      .give_block =
          [](void* self, void* block, size_t length) {
            static_cast<RingAdapter*>(self)->chunks_.Free(reinterpret_cast<uintptr_t>(block),
                                                          length, core::kNoFence);
          },
  };
  absl::Status status = instance_.Create(choice, host,
                                         {.header_size = header_size,
                                          .max_block_size = chunks_.max_size(),
                                          .max_segments = max_segments});
  geometry_ = {.header_size = header_size,
               .fragment_size = instance_.info().fragment_size,
               .max_segments = instance_.info().segment_count};
  const size_t pieces = geometry_.max_segments - (header_size != 0 ? 1 : 0);
  geometry_.swaps_pages =
      instance_.table().swap_page != nullptr && pieces * core::kPageSize == geometry_.fragment_size;
  return status;
}

size_t RingAdapter::Acquire(std::span<core::Receive> receives) {
  auto* first = reinterpret_cast<neap_plugin_receive*>(receives.data());
  return std::min(instance_.table().acquire(instance_.self(), first, receives.size()),
                  receives.size());
}

void RingAdapter::Trim(core::Receive& receive, size_t bytes) {
  instance_.table().trim(instance_.self(), reinterpret_cast<neap_plugin_receive*>(&receive), bytes);
}

void RingAdapter::SwapPage(core::Receive& receive, uint32_t segment, std::byte* page) {
  instance_.table().swap_page(instance_.self(), reinterpret_cast<neap_plugin_receive*>(&receive),
                              segment, page);
}

void RingAdapter::Release(std::span<const core::Receive> receives) {
  const auto* first = reinterpret_cast<const neap_plugin_receive*>(receives.data());
  instance_.table().release(instance_.self(), first, receives.size());
}

size_t RingAdapter::RefillCount(size_t posted, size_t depth) const {
  if (posted >= depth) return 0;
  return std::min(instance_.table().refill_count(instance_.self(), posted, depth), depth - posted);
}

}  // namespace neap::plugins
