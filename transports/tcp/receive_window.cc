#include "transports/tcp/receive_window.h"

#include <algorithm>
#include <utility>

#include "core/base/try_heap.h"

namespace neap::transports {
namespace {

using core::Duration;
using core::Segment;
using core::Time;

// Larger reads save little more, and no longer fit the L2 cache.
constexpr size_t kMaxCapacity = 256 * core::kKiB;
// What has not been used for this long goes back to the pool.
constexpr Duration kPeriod = 250 * core::kMillisecond;

}  // namespace

absl::StatusOr<std::unique_ptr<ReceiveWindow>> ReceiveWindow::Create(core::LinkMemory memory) {
  absl::StatusOr<std::unique_ptr<core::Ring>> ring =
      memory.factory().NewRing(memory.pages(), memory.chunks(), 0, kMaxSegments);
  if (!ring.ok()) return ring.status();
  std::unique_ptr<ReceiveWindow> window(new ReceiveWindow(memory, *std::move(ring)));
  memory.Enroll(*window);
  window->Resize(1);
  if (window->capacity_ == 0) {
    return core::Fail(NEAP_NO_MEMORY,
                      "no memory for the receive ring; raise memory.budget, or the maximum size "
                      "of the allocators");
  }
  return window;
}

ReceiveWindow::~ReceiveWindow() {
  Resize(0);
  memory_.Withdraw(*this);
}

size_t ReceiveWindow::posted_bytes(core::PoolKind pool) const {
  if (segments_.empty()) return 0;
  const bool in_chunks = memory_.FindChunkRegion(segments_[0].data) != nullptr;
  return pool == (in_chunks ? core::PoolKind::kChunks : core::PoolKind::kPages) ? capacity_ : 0;
}

size_t ReceiveWindow::IndexOf(const std::byte* page) const {
  size_t index = 0;
  for (const core::Receive& receive : receives_) {
    for (const Segment& segment : std::span(receive.segments, receive.segment_count)) {
      if (segment.data == page) return index;
      ++index;
    }
  }
  return index;
}

bool ReceiveWindow::CanSpare(std::span<std::byte* const> pages) const {
  return ring_->geometry().swaps_pages && !undecoded_ &&
         std::ranges::all_of(
             pages, [&](const std::byte* page) { return IndexOf(page) * core::kPageSize < used_; });
}

void ReceiveWindow::Swap(std::byte* page, std::byte* replacement) {
  const size_t index = IndexOf(page);
  const uint32_t each = ring_->geometry().max_segments;
  ring_->SwapPage(receives_[index / each], index % each, replacement);
  swapped_ = true;
}

void ReceiveWindow::Resize(size_t depth) {
  const size_t before = receives_.size();
  if (depth > before) {
    const size_t wanted = std::min(depth - before, memory_.room() / fragment_size());
    // Nothing may throw once receives have been taken.
    const bool fits = core::TryHeap([&] {
      segments_.reserve((before + wanted) * ring_->geometry().max_segments);
      receives_.resize(before + wanted);
    });
    if (!fits) return;
    const bool held = memory_.TryHold(wanted * fragment_size());
    NEAP_ASSERT(held);
    const size_t added = ring_->Acquire(std::span(receives_).subspan(before));
    memory_.LetGo((wanted - added) * fragment_size());
    depth = before + added;
  } else {
    ring_->Release(std::span(receives_).subspan(depth));
    ring_->DropCache();
    memory_.LetGo((before - depth) * fragment_size());
  }
  receives_.resize(depth);
  capacity_ = depth * fragment_size();
  ListSegments();
}

void ReceiveWindow::ListSegments() {
  segments_.clear();
  for (const core::Receive& receive : receives_) {
    for (const Segment& segment : std::span(receive.segments, receive.segment_count)) {
      if (segments_.empty() || !core::Extend(segments_.back(), segment))
        segments_.push_back(segment);
    }
  }
}

size_t ReceiveWindow::Offer(size_t limit, std::span<Segment> out) const {
  size_t count = 0;
  core::ForEachPiece(segments_, used_, std::min(limit, room()),
                     [&](const std::byte* data, size_t size) {
                       out[count++] = {data, size};
                     });
  return count;
}

Input ReceiveWindow::Claim(size_t size) {
  used_ += size;
  return {segments_.data(), used_ - size, size};
}

void ReceiveWindow::Rewind() {
  if (std::exchange(swapped_, false)) ListSegments();
  undecoded_ = false;
  most_used_ = std::max(most_used_, used_);
  if (used_ == capacity_ && capacity_ < kMaxCapacity) {
    Resize(std::min(4 * receives_.size(), std::max<size_t>(kMaxCapacity / fragment_size(), 1)));
  }
  used_ = 0;
}

Time ReceiveWindow::Maintain(Time now) {
  if (now >= period_end_) {
    const size_t needed = most_used_ / fragment_size() + 1;
    if (2 * needed <= receives_.size()) Resize(needed);
    most_used_ = 0;
    period_end_ = now + kPeriod;
  }
  return receives_.size() > 1 ? period_end_ : core::kNever;
}

}  // namespace neap::transports
