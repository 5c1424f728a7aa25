#include "transports/shm/ring_pool.h"

#include <algorithm>
#include <utility>

#include "transports/kinds.h"

namespace neap::transports::shm {
namespace {

using core::Duration;
using core::Time;

// Shares of the budget. Past the first, peers are left to the next transport; past the second,
// links stay on their small rings.
constexpr size_t kBaseDivisor = 3;
constexpr size_t kElasticDivisor = 8;
// One thread cannot serve more rings than this at their full speed, whatever the budget.
constexpr size_t kMaxElastic = 16 * core::kMiB;

// Without this pause, rings and messages would take the same pages from each other in turn.
constexpr Duration kFrugalTime = 250 * core::kMillisecond;
constexpr Duration kCrowdedTime = 500 * core::kMillisecond;
constexpr Duration kRegrowthWindow = core::kSecond;
// About a millisecond of work, after which traffic has its turn.
constexpr size_t kShrinkStep = 8 * core::kMiB;
constexpr Duration kStepInterval = 5 * core::kMillisecond;

}  // namespace

RingPool::RingPool(core::LinkMemory memory) : memory_(memory), stats_(memory.counters(kShmPool)) {
  memory.Enroll(kShmPool, *this);
}

absl::Status RingPool::Open() {
  auto plugin = memory_.factory().NewPagePool(*this, memory_.clock(), stats_, core::kPageSize);
  if (!plugin.ok()) return plugin.status();
  plugin_ = *std::move(plugin);
  return absl::OkStatus();
}

std::unique_ptr<core::SharedAttachment> RingPool::Attach(RingHolder& holder, RingPages& pages,
                                                         std::span<std::byte> bytes,
                                                         uint64_t* status) {
  holders_.PushBack(holder.pool_hook_);
  return plugin_->AttachShared(
      {bytes.data(), reinterpret_cast<uintptr_t>(bytes.data()), bytes.size(), &pages}, status);
}

bool RingPool::Charge(size_t bytes) {
  if (!memory_.TryHoldMapping(bytes)) return false;
  stats_.grown_bytes.Add(bytes);
  return true;
}

bool RingPool::ChargeBase(size_t bytes) {
  if (base_ + bytes > memory_.limit() / kBaseDivisor ||
      !(Charge(bytes) || (memory_.ReleaseCached() && Charge(bytes)))) {
    stats_.grow_failures.Add();
    return false;
  }
  base_ += bytes;
  return true;
}

void RingPool::RefundBase(size_t bytes) {
  base_ -= bytes;
  memory_.LetGoOfMapping(bytes);
}

bool RingPool::Affords(size_t bytes) const {
  // Even the largest fits both ways, with room to spare for medium ones.
  const size_t cap = std::max({kMaxElastic, 3 * bytes, 3 * largest_});
  return elastic_ + promised_ + bytes <= std::min(memory_.limit() / kElasticDivisor, cap) &&
         memory_.CanSpare(bytes) && memory_.clock().Now() >= frugal_until_;
}

bool RingPool::Want(size_t bytes) {
  if (Affords(bytes)) return true;
  wanted_until_ = memory_.clock().Now() + kCrowdedTime;
  return false;
}

bool RingPool::Promise(RingHolder& holder, size_t bytes) {
  if (!Want(bytes)) {
    crowded_until_ = wanted_until_;
  } else if (std::exchange(holder.has_turn_, false) || line_.empty()) {
    promised_ += bytes;
    return true;
  }
  holder.awaited_ = static_cast<uint32_t>(bytes);
  if (!holder.has_turn_ && !holder.line_hook_.linked()) line_.PushBack(holder.line_hook_);
  return false;
}

// A turn sets nothing aside, so one that is not used holds nobody up.
void RingPool::GiveTurns() {
  size_t given = 0;
  while (!line_.empty() && (!crowded() || Affords(given += line_.front()->awaited_)))
    line_.PopFront()->has_turn_ = true;
}

bool RingPool::ChargeElastic(size_t bytes) {
  if (!Want(bytes) || !Charge(bytes)) {
    stats_.grow_failures.Add();
    return false;
  }
  elastic_ += bytes;
  largest_ = std::max(largest_, bytes);
  if (memory_.clock().Now() - shrunk_at_ > kRegrowthWindow) recently_released_ = 0;
  const size_t regrown = std::min(bytes, recently_released_);
  stats_.regrown_bytes.Add(regrown);
  recently_released_ -= regrown;
  return true;
}

void RingPool::RefundElastic(size_t bytes) {
  elastic_ -= bytes;
  memory_.LetGoOfMapping(bytes);
}

Time RingPool::Shrink(Time now, core::Urgency urgency) {
  if (urgency == core::Urgency::kNow) frugal_until_ = now + kFrugalTime;
  const Time next = holders_.empty() ? core::kNever : ReclaimIdle(now, urgency);
  GiveTurns();
  return line_.empty() ? next : std::min(next, now + kStepInterval);
}

Time RingPool::ReclaimIdle(Time now, core::Urgency urgency) {
  const Time start = memory_.clock().Now();
  const size_t before = elastic_;
  Time next = core::kNever;
  urgency_ = urgency;
  const auto has_time = [&] {
    return urgency == core::Urgency::kNow || before - elastic_ < kShrinkStep;
  };
  for (RingHolder& holder : holders_) {
    if (!has_time()) break;
    next = std::min(next, holder.Review(now, urgency));
    if (!holder.has_rings()) holder.pool_hook_.Unlink();
  }
  // The plugin must not go by idle times that are out of date.
  next = has_time() ? std::min(next, plugin_->Shrink(now, urgency)) : now + kStepInterval;
  if (const size_t released = before - elastic_; released != 0) {
    if (start - shrunk_at_ > kRegrowthWindow) recently_released_ = 0;
    recently_released_ += released;
    shrunk_at_ = memory_.clock().Now();
    stats_.shrink_runs.Add();
    stats_.shrink_released_bytes.Add(released);
    stats_.shrink_nanos.Add((shrunk_at_ - start).count());
  }
  return next;
}

}  // namespace neap::transports::shm
