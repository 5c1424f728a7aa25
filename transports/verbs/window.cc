#include "transports/verbs/window.h"

#include <endian.h>

#include <utility>

namespace neap::transports::verbs {

WindowUpdate WindowUpdate::Decode(__be32 immediate) {
  const uint32_t bits = be32toh(immediate);
  return {.delivered = static_cast<uint16_t>(bits),
          .window = static_cast<uint8_t>(bits >> 16),
          .asks = (bits >> 24 & 1) != 0,
          .recalls = static_cast<uint8_t>(bits >> 25)};
}

__be32 WindowUpdate::Encode() const {
  return htobe32(uint32_t{delivered} | uint32_t{window} << 16 | (asks ? 1U << 24 : 0) |
                 uint32_t{recalls} << 25);
}

void Shares::Advance(Time now) {
  if (now < period_end_) return;
  const bool adjacent = now < period_end_ + kIdleTime;
  previous_ = adjacent ? current_ : 0;
  current_ = 0;
  period_ += adjacent ? 1 : 2;
  period_end_ = now + kIdleTime;
}

void Shares::Count(Mark& mark) {
  if (std::exchange(mark, period_) != period_) ++current_;
}

uint8_t Shares::WindowFor(Mark mark, uint32_t receives) const {
  if (period_ - mark > 1) return kFirstWindow;
  // One link's retries crowd nobody out, and the queue deepens to meet it.
  if (busy() <= 1) return UINT8_MAX;
  // A quarter is left for updates, and for links that are only starting.
  return std::clamp<uint32_t>(receives * 3 / 4 / busy(), 1, UINT8_MAX);
}

void Window::OnUpdate(const WindowUpdate& update, uint32_t limit, Time now) {
  // A count from before Expire(), or of frames that were never sent, covers nothing.
  outstanding_ = std::min(outstanding_, static_cast<uint16_t>(sent_ - update.delivered));
  unasked_ = std::min(unasked_, outstanding_);
  size_ = std::clamp<uint32_t>(update.window, 1, limit);
  expires_at_ = now + kIdleTime;
  Owe(update.recalls);
}

void Window::Recall(uint32_t receives) {
  recalls_ = std::min(receives, 127U);
  Owe(1);
}

WindowUpdate Window::TakeUpdate(uint8_t grant, bool asks) {
  if (owed_ != 0) --owed_;
  return {delivered_, grant, asks, std::exchange(recalls_, 0)};
}

void Window::Expire(Time now) {
  if (now < expires_at_) return;
  size_ = std::min(size_, kFirstWindow);
  // No update is due for these, and they have most likely been delivered long since.
  if (unasked_ == outstanding_) unasked_ = outstanding_ = 0;
  expires_at_ = now + kIdleTime;
}

uint32_t Window::room() const {
  if (outstanding_ < size_) return size_ - outstanding_;
  // If the window has shrunk past frames that did not ask, one more has to.
  return unasked_ == outstanding_ ? 1 : 0;
}

bool Window::Spend() {
  ++sent_;
  ++outstanding_;
  // Twice in a window keeps it moving. A single frame does not make a link busy.
  if (++unasked_ < std::min<int>(size_, std::max(size_ / 2, 2))) return false;
  unasked_ = 0;
  return true;
}

}  // namespace neap::transports::verbs
