// The pools and their upkeep. Bodies are made in body.cc.
#include "core/memory/memory.h"

#include "absl/strings/str_format.h"

namespace neap::core {
namespace {

// Enough for the rings at their minimum depth, and for the state of the first few hundred peers.
constexpr size_t kLinkReserve = 2 * kMiB;
// Messages leave this share of the budget free, so that new peers get in when it is full.
constexpr size_t kHeadroomDivisor = 32;
// Pools leave this share unmapped, for the indexes and bookkeeping that grow with them.
constexpr size_t kMarginDivisor = 32;
constexpr size_t kStateUnit = 64 * kKiB;

// Marks for `released_`. No body lies at these addresses.
// NOLINTBEGIN(performance-no-int-to-ptr)
Body* Armed() { return reinterpret_cast<Body*>(uintptr_t{1}); }
Body* Orphaned() { return reinterpret_cast<Body*>(uintptr_t{2}); }
// NOLINTEND(performance-no-int-to-ptr)

template <typename T>
absl::Status MoveInto(absl::StatusOr<T> from, T& to) {
  if (!from.ok()) return from.status();
  to = *std::move(from);
  return absl::OkStatus();
}

}  // namespace

Memory::Memory(const Config& config, Parts parts)
    : parts_(std::move(parts)),
      budget_(config.budget, config.budget / kHeadroomDivisor, config.budget / kMarginDivisor),
      page_arena_(budget_, nullptr, *parts_.mapper, stats_),
      chunk_arena_(budget_, nullptr, *parts_.mapper, stats_),
      state_arena_(budget_, &link_account_, *parts_.mapper, stats_) {}

Memory::~Memory() { FlushPageCache(); }

absl::StatusOr<Memory::Owner> Memory::Create(const Config& config, Parts parts) {
  Owner memory(new Memory(config, std::move(parts)));
  if (absl::Status status = memory->fork_mark_.Set(); !status.ok()) return status;
  if (absl::Status status = memory->CreatePools(); !status.ok()) return status;

  const size_t default_port = ReserveFor(config.max_message_size);
  if (absl::Status status =
          memory->SetLimits(config, ReserveFor(NEAP_MAX_PING) + default_port, "one port");
      !status.ok()) {
    return status;
  }
  return memory;
}

absl::Status Memory::SetLimits(const Config& config, size_t port_reserves, const char* ports) {
  const size_t slack = pages_->unit_size() + kStateUnit;
  const size_t send_reserve = ReserveFor(config.max_message_size);
  const size_t claims = slack + kLinkReserve + send_reserve + port_reserves;
  size_t least = RoundUp(claims, 64 * kKiB);
  while (least - least / kHeadroomDivisor - least / kMarginDivisor < claims) least += 64 * kKiB;
  const std::string budget = config.budget < kMiB ? absl::StrFormat("%d bytes", config.budget)
                                                  : absl::StrFormat("%d KiB", config.budget / kKiB);
  if (config.budget < least) {
    return Fail(NEAP_BUDGET_TOO_SMALL,
                absl::StrFormat("a budget of %s does not cover the reserves for links, sending "
                                "and %s, with messages of up to %d KiB; raise memory.budget "
                                "to at least %dKiB, or lower limits.message_size",
                                budget, ports, config.max_message_size / kKiB, least / kKiB));
  }
  // Each large message would ask for one in vain, and then make do with pages.
  if (chunks_->max_size() >
      config.budget - config.budget / kHeadroomDivisor - config.budget / kMarginDivisor) {
    return Fail(NEAP_BUDGET_TOO_SMALL,
                absl::StrFormat("a budget of %s has no room for a region of %d KiB; raise "
                                "memory.budget, or lower that size in allocators.chunks",
                                budget, chunks_->max_size() / kKiB));
  }
  budget_.set_slack(slack);
  budget_.SetReserve(link_account_, kLinkReserve);
  budget_.SetReserve(send_account_, send_reserve);
  budget_.SetLimit(config.budget, config.budget / kHeadroomDivisor, config.budget / kMarginDivisor);
  stats_.budget_bytes.Set(config.budget);
  return absl::OkStatus();
}

absl::Status Memory::Reload(const Config& config, size_t port_reserves,
                            std::shared_ptr<const PoolFactory> factory) {
  if (absl::Status status = SetLimits(config, port_reserves, "the bound ports"); !status.ok()) {
    return status;
  }
  parts_.factory = std::move(factory);
  for (const auto& [kind, pool] : pools_) parts_.factory->Retune(*pool);
  return absl::OkStatus();
}

absl::Status Memory::CreatePools() {
  auto& stats = stats_.pools;
  absl::Status status =
      MoveInto(factory().NewPagePool(page_arena_, clock(), stats[PoolKind::kPages], 0), pages_);
  status.Update(MoveInto(
      factory().NewChunkPool(chunk_arena_, clock(), stats[PoolKind::kChunks], {}), chunks_));
  status.Update(
      MoveInto(factory().NewPagePool(state_arena_, clock(), stats[PoolKind::kState], kStateUnit),
               state_pages_));
  status.Update(MoveInto(
      factory().NewRecordPool(state_arena_, clock(), stats[PoolKind::kRecords], parts_.records),
      records_));
  if (!status.ok()) return status;
  Enroll(PoolKind::kPages, *pages_);
  Enroll(PoolKind::kChunks, *chunks_);
  Enroll(PoolKind::kState, *state_pages_);
  Enroll(PoolKind::kRecords, *records_);
  return absl::OkStatus();
}

size_t Memory::ReserveFor(size_t max_message_size) {
  // The two pages are for the send queue. The floor lets a batch of small messages in.
  return std::max(BodyCost(NEAP_MAX_HEADER, max_message_size) + 2 * kPageSize, 256 * kKiB);
}

std::byte* Memory::TakePage() {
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

void Memory::GivePage(std::byte* page) {
  const Segment segment{page, kPageSize};
  FreePooled({&segment, 1}, kNoFence);
}

void Memory::FreePooled(Segments segments, uint64_t fence) {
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

void Memory::FlushPageCache() {
  if (cached_pages_ != 0)
    pages_->Free(std::span(page_cache_).first(std::exchange(cached_pages_, 0)));
}

std::byte* Memory::StatePages::TakePage() {
  std::byte* page = nullptr;
  PagePool& pool = *memory_.state_pages_;
  if (pool.Allocate({&page, 1}) == 1) return page;
  return memory_.ReleaseCached() && pool.Allocate({&page, 1}) == 1 ? page : nullptr;
}

void Memory::StatePages::GivePage(std::byte* page) { memory_.state_pages_->Free({&page, 1}); }

void Memory::Retire(std::unique_ptr<PortAccount> account) {
  budget_.SetReserve(*account, 0);
  if (account->used != 0) account.release()->orphaned = true;
}

void Memory::Release(Body* body) {
  Memory* memory = body->memory;
  // The lock may have been held at the fork, and the waker would wake the parent.
  if (memory->inherited()) return;
  std::atomic<Body*>& stack = memory->released_;
  Body* top = stack.load(std::memory_order_relaxed);
  while (top != Armed() && top != Orphaned()) {
    body->next = top;
    if (stack.compare_exchange_weak(top, body, std::memory_order_release,
                                    std::memory_order_relaxed)) {
      return;
    }
  }

  // The lock comes before the push: once the body is pushed, nothing else keeps `memory` alive.
  std::unique_lock lock(memory->mutex_);
  top = stack.load(std::memory_order_relaxed);
  if (top != Orphaned()) {
    do {
      body->next = top == Armed() ? nullptr : top;
    } while (!stack.compare_exchange_weak(top, body, std::memory_order_release,
                                          std::memory_order_relaxed));
    if (memory->waker_) memory->waker_();
    return;
  }
  memory->Unref(body);
  const bool last = --memory->kept_count_ == 0;
  lock.unlock();
  if (last) delete memory;
}

bool Memory::CollectReleased() {
  Body* top = released_.load(std::memory_order_relaxed);
  if (top == nullptr) return false;
  top = released_.exchange(nullptr, std::memory_order_acquire);
  if (top == Armed()) return false;
  FreeReleased(top);
  return true;
}

void Memory::FreeReleased(Body* stack) {
  while (stack != nullptr && stack != Armed()) {
    --kept_count_;
    Unref(std::exchange(stack, stack->next));
  }
}

bool Memory::ArmRelease() {
  Body* top = nullptr;
  return released_.compare_exchange_strong(top, Armed(), std::memory_order_relaxed) ||
         top == Armed();
}

void Memory::set_waker(std::function<void()> waker) {
  const std::lock_guard lock(mutex_);
  waker_ = std::move(waker);
}

void Memory::Orphan() {
  std::unique_lock lock(mutex_);
  waker_ = nullptr;
  buffers_.ReleaseAll();
  FreeReleased(released_.exchange(Orphaned(), std::memory_order_acquire));
  const bool last = kept_count_ == 0;
  if (!last) ReleaseCached();
  lock.unlock();
  if (last) delete this;
}

void Memory::Withdraw(Pool& pool) {
  std::erase_if(pools_, [&](const auto& entry) { return entry.second == &pool; });
}

bool Memory::ReleaseCached() {
  const size_t before = budget_.mapped();
  FlushPageCache();
  const Time now = clock().Now();
  for (const auto& [kind, pool] : pools_) pool->Shrink(now, Urgency::kNow);
  return budget_.mapped() < before;
}

Time Memory::Maintain(Time now) {
  FlushPageCache();
  if (budget_.over_limit()) ReleaseCached();
  budget_.Descend();
  Time next = kNever;
  for (const auto& [kind, pool] : pools_)
    next = std::min(next, pool->Shrink(now, Urgency::kRoutine));
  PublishGauges();
  return next;
}

void Memory::PublishGauges() {
  ByEnum<PoolKind, Footprint> sums{};
  sums[PoolKind::kPages].in_use = table_bytes_;
  sums[PoolKind::kChunks].in_use = buffers_.mapped_bytes();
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
    const size_t posted = std::min(posted_[kind], sum.in_use);
    gauges.in_use_bytes.Set(sum.in_use - posted);
    gauges.posted_bytes.Set(posted);
    gauges.cached_bytes.Set(sum.cached);
    gauges.hot_bytes.Set(sum.hot);
    gauges.stranded_bytes.Set(sum.stranded);
    gauges.padding_bytes.Set(sum.padding);
  }
}

}  // namespace neap::core
