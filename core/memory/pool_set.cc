#include "core/memory/pool_set.h"

#include <algorithm>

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
      state_arena_(budget, &state_account, mapper) {}

absl::Status PoolSet::Open(const PoolFactory& factory, RecordCallbacks callbacks) {
  auto& stats = stats_.pools;
  absl::Status status =
      MoveInto(factory.NewPagePool(page_arena_, clock_, stats[PoolKind::kPages], 0), pages_);
  status.Update(
      MoveInto(factory.NewChunkPool(chunk_arena_, clock_, stats[PoolKind::kChunks], {}), chunks_));
  status.Update(
      MoveInto(factory.NewPagePool(state_arena_, clock_, stats[PoolKind::kState], kStateUnit),
               state_pages_));
  status.Update(MoveInto(
      factory.NewRecordPool(state_arena_, clock_, stats[PoolKind::kRecords], callbacks), records_));
  if (!status.ok()) return status;
  Enroll(PoolKind::kPages, *pages_);
  Enroll(PoolKind::kChunks, *chunks_);
  Enroll(PoolKind::kState, *state_pages_);
  Enroll(PoolKind::kRecords, *records_);
  return absl::OkStatus();
}

void PoolSet::Retune(const PoolFactory& factory) {
  for (const auto& [kind, pool] : pools_) factory.Retune(*pool);
}

std::byte* PoolSet::TakePage() {
  if (cached_pages_ == 0) {
    const std::span half = std::span(page_cache_).first(page_cache_.size() / 2);
    cached_pages_ = pages_->Allocate(half);
    if (cached_pages_ == 0 && ReleaseCached()) cached_pages_ = pages_->Allocate(half);
    // They are taken from the back, and neighbours in ascending order copy faster.
    std::reverse(page_cache_.begin(), page_cache_.begin() + cached_pages_);
  }
  if (cached_pages_ != 0) return page_cache_[--cached_pages_];

  // The budget's free memory may be stranded in the other pool.
  Chunk chunk;
  if (!chunks_->Allocate(kPageSize, chunk)) return nullptr;
  ++chunk_pages_;
  return chunk.data;
}

void PoolSet::GivePage(std::byte* page) {
  const Segment segment{page, kPageSize};
  Free({&segment, 1}, kNoFence);
}

void PoolSet::Free(Segments segments, uint64_t fence) {
  for (const Segment& segment : segments) {
    auto* data = static_cast<std::byte*>(const_cast<void*>(segment.data));
    const size_t size = RoundUp(segment.size, kPageSize);
    if (size > kPageSize || (chunk_pages_ != 0 && chunk_arena_.Find(data) != nullptr)) {
      if (size == kPageSize) --chunk_pages_;
      chunks_->Free(reinterpret_cast<uintptr_t>(data), size, fence);
      continue;
    }
    if (cached_pages_ == page_cache_.size()) {
      cached_pages_ /= 2;
      pages_->Free(std::span(page_cache_).subspan(cached_pages_));
    }
    page_cache_[cached_pages_++] = data;
  }
}

void PoolSet::FlushPageCache() {
  if (cached_pages_ == 0) return;
  pages_->Free(std::span(page_cache_).first(std::exchange(cached_pages_, 0)));
}

std::byte* PoolSet::StatePages::TakePage() {
  std::byte* page = nullptr;
  PagePool& pool = *pools_.state_pages_;
  if (pool.Allocate({&page, 1}) == 1) return page;
  return pools_.ReleaseCached() && pool.Allocate({&page, 1}) == 1 ? page : nullptr;
}

void PoolSet::StatePages::GivePage(std::byte* page) { pools_.state_pages_->Free({&page, 1}); }

std::byte* PoolSet::TakeChunk(size_t size) {
  Chunk chunk;
  if (chunks_->Allocate(size, chunk)) return chunk.data;
  return ReleaseCached() && chunks_->Allocate(size, chunk) ? chunk.data : nullptr;
}

std::byte* PoolSet::MapAlone(PoolKind pool, size_t size) {
  Region region;
  const auto map = [&] { return ArenaOf(pool).Map(size, kPageSize, region) == NEAP_OK; };
  if (!map() && !(ReleaseCached() && map())) return nullptr;
  mapped_alone_[pool] += size;
  return region.data;
}

void PoolSet::UnmapAlone(PoolKind pool, const void* data, size_t size) {
  const Region region{.address = reinterpret_cast<uintptr_t>(data)};
  if (ArenaOf(pool).Unmap(region) == NEAP_OK) mapped_alone_[pool] -= size;
}

void PoolSet::Withdraw(Pool& pool) {
  std::erase_if(pools_, [&](const auto& entry) { return entry.second == &pool; });
}

bool PoolSet::ReleaseCached() {
  const size_t before = budget_.mapped();
  FlushPageCache();
  const Time now = clock_.Now();
  for (const auto& [kind, pool] : pools_) pool->Shrink(now, Urgency::kNow);
  return budget_.mapped() < before;
}

Time PoolSet::Maintain(Time now) {
  FlushPageCache();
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
