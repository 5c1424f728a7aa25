#include "core/memory/pool_set.h"

#include <algorithm>
#include <bit>

namespace neap::core {
namespace {

template <typename T>
absl::Status MoveInto(absl::StatusOr<T> from, T& to) {
  if (!from.ok()) return from.status();
  to = *std::move(from);
  return absl::OkStatus();
}

}  // namespace

PoolSet::PoolSet(Budget& budget, Account& state_account, Mapper& mapper, const Clock& clock,
                 Stats& stats)
    : budget_(budget),
      clock_(clock),
      stats_(stats),
      page_arena_(budget, nullptr, mapper),
      chunk_arena_(budget, nullptr, mapper),
      state_arena_(budget, &state_account, mapper),
      record_arena_(budget, &state_account, mapper) {}

absl::Status PoolSet::Open(const PoolFactory& factory, RecordCallbacks callbacks,
                           size_t huge_page_size) {
  chunk_arena_.set_huge_page_size(huge_page_size);
  auto& stats = stats_.pools;
  absl::Status status =
      MoveInto(factory.NewPagePool(page_arena_, clock_, stats[PoolKind::kPages], 0), pages_);
  status.Update(MoveInto(factory.NewChunkPool(chunk_arena_, clock_, stats[PoolKind::kChunks],
                                              {.huge_page_size = huge_page_size}),
                         chunks_));
  status.Update(
      MoveInto(factory.NewPagePool(state_arena_, clock_, stats[PoolKind::kState], kStateUnit),
               state_pages_));
  status.Update(
      MoveInto(factory.NewRecordPool(record_arena_, clock_, stats[PoolKind::kRecords], callbacks),
               records_));
  if (!status.ok()) return status;
  Enroll(PoolKind::kPages, *pages_);
  Enroll(PoolKind::kChunks, *chunks_);
  Enroll(PoolKind::kState, *state_pages_);
  Enroll(PoolKind::kRecords, *records_);
  return absl::OkStatus();
}

void PoolSet::Retune(const PoolFactory& factory) {
  for (const auto& [kind, pool] : pools_) pool->Retune(factory);
}

template <typename Attempt>
bool PoolSet::Insist(Attempt attempt) {
  for (size_t before = budget_.mapped(); !attempt(); before = budget_.mapped()) {
    ReleaseSome();
    // Even if nothing has gone back to the system, a pool at its maximum gains from the caches.
    if (budget_.mapped() >= before) return attempt();
  }
  return true;
}

std::byte* PoolSet::TakeFromPagePool(Lifetime lifetime) {
  auto& [pages, count] = CacheOf(lifetime);
  if (count == 0) {
    const std::span half = std::span(pages).first(pages.size() / 2);
    size_t taken = 0;
    Insist([&] { return (taken = pages_->Allocate(half, lifetime)) != 0; });
    count = taken;
    // They are taken from the back, and neighbours in ascending order copy faster.
    std::reverse(pages.begin(), pages.begin() + count);
  }
  return count != 0 ? pages[--count] : nullptr;
}

std::byte* PoolSet::TakePage(Lifetime lifetime) {
  if (std::byte* page = TakeFromPagePool(lifetime)) return page;
  // The budget's free memory may be stranded in the other pool, where a device has pinned it.
  Chunk chunk;
  if (!chunks_->Allocate(kPageSize, lifetime, chunk)) return nullptr;
  ++chunk_pages_;
  return chunk.data;
}

void PoolSet::GivePage(std::byte* page, Lifetime lifetime) {
  const Segment segment{page, kPageSize};
  Free({&segment, 1}, kNoFence, lifetime);
}

void PoolSet::Free(Segments segments, uint64_t fence, Lifetime lifetime) {
  auto& [pages, count] = CacheOf(lifetime);
  for (const Segment& segment : segments) {
    auto* data = static_cast<std::byte*>(const_cast<void*>(segment.data));
    const size_t size = RoundUp(segment.size, kPageSize);
    if (size > kPageSize || (chunk_pages_ != 0 && chunk_arena_.Find(data) != nullptr)) {
      if (size == kPageSize) --chunk_pages_;
      chunks_->Free(reinterpret_cast<uintptr_t>(data), size, fence);
      continue;
    }
    if (count == pages.size()) {
      count /= 2;
      pages_->Free(std::span(pages).subspan(count));
    }
    pages[count++] = data;
  }
}

bool PoolSet::TakeOver(std::span<std::byte* const> pages) {
  const auto owner = std::ranges::find_if(
      receives_, [&](const PostedReceives* receives) { return receives->CanSpare(pages); });
  if (owner == receives_.end()) return false;
  std::array<std::byte*, kMostTakenOver> replacements{};
  for (size_t index = 0; index < pages.size(); ++index) {
    replacements.at(index) = TakeFromPagePool(Lifetime::kKept);
    if (replacements[index] != nullptr) continue;
    pages_->Free(std::span(replacements).first(index));
    return false;
  }
  for (size_t index = 0; index < pages.size(); ++index)
    (*owner)->Swap(pages[index], replacements[index]);
  return true;
}

void PoolSet::FlushPageCaches() {
  for (auto& [pages, count] : page_caches_) {
    if (count != 0) pages_->Free(std::span(pages).first(std::exchange(count, 0)));
  }
}

std::byte* PoolSet::StatePages::TakePage() {
  std::byte* page = nullptr;
  PagePool& pool = *pools_.state_pages_;
  return pools_.Insist([&] { return pool.Allocate({&page, 1}) == 1; }) ? page : nullptr;
}

void PoolSet::StatePages::GivePage(std::byte* page) { pools_.state_pages_->Free({&page, 1}); }

std::byte* PoolSet::TakeChunk(size_t size, Lifetime lifetime) {
  Chunk chunk;
  return Insist([&] { return chunks_->Allocate(size, lifetime, chunk); }) ? chunk.data : nullptr;
}

std::byte* PoolSet::MapAlone(PoolKind pool, size_t size) {
  Region region;
  if (!Insist([&] { return ArenaOf(pool).Map(size, kPageSize, region) == NEAP_OK; }))
    return nullptr;
  mapped_alone_[pool] += size;
  return region.data;
}

void PoolSet::UnmapAlone(PoolKind pool, const void* data, size_t size) {
  const Region region{.address = reinterpret_cast<uintptr_t>(data)};
  if (ArenaOf(pool).Unmap(region) == NEAP_OK) mapped_alone_[pool] -= size;
}

size_t PoolSet::BufferSize(size_t size) {
  const size_t chunk = std::bit_ceil(std::max(size, kPageSize));
  return IsChunk(chunk) ? chunk : RoundUp(size, kPageSize);
}

// A device registers a buffer's whole region, so it must not lie among messages that are kept.
std::byte* PoolSet::TakeBuffer(size_t held) {
  return IsChunk(held) ? TakeChunk(held, Lifetime::kPassing) : MapAlone(PoolKind::kChunks, held);
}

void PoolSet::GiveBuffer(const void* data, size_t held, uint64_t fence) {
  if (IsChunk(held)) {
    chunks().Free(reinterpret_cast<uintptr_t>(data), held, fence);
  } else {
    UnmapAlone(PoolKind::kChunks, data, held);
  }
}

void PoolSet::Withdraw(Pool& pool) {
  std::erase_if(pools_, [&](const auto& entry) { return entry.second == &pool; });
}

bool PoolSet::ReleaseCached() {
  bool any = false;
  while (ReleaseSome()) any = true;
  return any;
}

bool PoolSet::ReleaseSome() {
  const size_t before = budget_.mapped();
  FlushPageCaches();
  const Time now = clock_.Now();
  for (const auto& [kind, pool] : pools_) pool->Shrink(now, Urgency::kNow);
  return budget_.mapped() < before;
}

Time PoolSet::Maintain(Time now) {
  FlushPageCaches();
  if (budget_.over_limit()) ReleaseCached();
  budget_.Descend();
  Time next = kNever;
  for (const auto& [kind, pool] : pools_) {
    next = std::min(next, pool->Shrink(now, Urgency::kRoutine));
  }
  PublishGauges();
  return next;
}

void PoolSet::PublishGauges() {
  ByEnum<PoolKind, Footprint> sums{};
  for (const auto& [kind, pool] : pools_) {
    const Footprint part = pool->footprint();
    Footprint& sum = sums[kind];
    sum.in_use += part.in_use;
    sum.cached += part.cached;
    sum.hot += part.hot;
    sum.stranded += part.stranded;
    sum.padding += part.padding;
  }
  for (size_t index = 0; index < sums.size(); ++index) {
    const auto kind = static_cast<PoolKind>(index);
    const Footprint& sum = sums[kind];
    PoolStats& gauges = stats_.pools[kind];
    const size_t in_use = sum.in_use + mapped_alone_[kind];
    size_t posted = 0;
    for (const PostedReceives* receives : receives_) posted += receives->posted_bytes(kind);
    posted = std::min(posted, in_use);
    gauges.in_use_bytes.Set(in_use - posted);
    gauges.posted_bytes.Set(posted);
    gauges.cached_bytes.Set(sum.cached);
    gauges.hot_bytes.Set(sum.hot);
    gauges.stranded_bytes.Set(sum.stranded);
    gauges.padding_bytes.Set(sum.padding);
  }
}

}  // namespace neap::core
