// The two ends' counts of one flow's credit.
//
// Both count the weight of every message that is started on the current link, whatever becomes of
// it, and the receiver states how far that count may go. So credit is neither lost nor made twice
// by a resend, a skip or a status that crosses data, and the receiver can also take it back. The
// counts wrap at 32 bits, and start again with each link.
#ifndef NEAP_CORE_FLOW_CREDIT_H_
#define NEAP_CORE_FLOW_CREDIT_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/base/config.h"
#include "core/wire/wire.h"

namespace neap::core {

// What a flow may send unasked. It reserves nothing, so it shrinks as peers become many.
constexpr size_t FirstAllowance(size_t budget, size_t peers) {
  return std::clamp(budget / 32 / std::max<size_t>(peers, 1), kMinAllowance, 64 * kKiB + 512);
}

// For a sender, whose `limit` comes from the receiver.
constexpr size_t CreditLeft(uint32_t limit, uint32_t spent) {
  return std::max(static_cast<int32_t>(limit - spent), 0);
}

class ReceiveCredit {
 public:
  explicit ReceiveCredit(size_t first_allowance) { Fill(first_allowance); }

  // Counts what has arrived. Returns whether the credit covered it.
  bool Spend(size_t weight) {
    spent_ += static_cast<uint32_t>(weight);
    left_ = static_cast<int32_t>(std::max(left_ - static_cast<int64_t>(weight), kMostOverdrawn));
    return left_ >= 0;
  }
  // Half of the window is gone, so it is time to grant more.
  bool low() const { return left_ <= window_ / 2; }

  size_t left() const { return std::max(left_, 0); }
  size_t overdrawn() const { return std::max(-left_, 0); }
  size_t window() const { return window_; }  // What it was last filled to.
  uint32_t limit() const { return spent_ + left_; }

  void Fill(size_t window) { left_ = window_ = static_cast<int32_t>(std::min(window, kMaxCredit)); }
  // Both take back what is left beyond `most`. The first remembers the window.
  void TakeBack(size_t most) {
    left_ = static_cast<int32_t>(std::min<int64_t>(left_, static_cast<int64_t>(most)));
  }
  void Cut(size_t most) {
    TakeBack(most);
    window_ = static_cast<int32_t>(std::min<size_t>(window_, most));
  }
  void Forgive() { left_ = std::max(left_, 0); }
  // What is left carries over, so that breaking links gains a sender nothing.
  void OnNewLink() {
    spent_ = 0;
    Forgive();
  }

 private:
  static constexpr int64_t kMostOverdrawn = -static_cast<int64_t>(kMaxCredit);

  uint32_t spent_ = 0;
  int32_t left_ = 0;
  int32_t window_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_CREDIT_H_
