// Which peers have something to do, and when. A pass visits only those, so an idle peer costs it
// nothing. Peers sign up through their PeerState, and the pass takes them off.
//
// Ownership: it owns no peer, and must outlive them all. Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_SCHEDULER_H_
#define NEAP_CORE_FLOW_SCHEDULER_H_

#include <algorithm>

#include "core/base/base.h"
#include "core/base/heap.h"
#include "core/base/list.h"
#include "core/flow/env.h"

namespace neap::core {

class PeerState;

class Scheduler {
 public:
  explicit Scheduler(const Env& env) : env_(env) {}

  // Each of these returns null once none is left.
  PeerState* PopToFlush() { return to_flush_.PopFront(); }
  // Those whose flush must come before this pass ends.
  PeerState* PopToFlushPromptly() {
    prompt_requests_ = 0;
    return prompt_.PopFront();
  }
  PeerState* PopToReport() {
    PeerState* peer = to_report_.PopFront();
    reports_due_ &= has_reports();
    return peer;
  }
  PeerState* PopLazyAckDue() {
    if (env_.now < lazy_acks_due_) return nullptr;
    if (lazy_acks_.empty()) lazy_acks_due_ = kNever;
    return lazy_acks_.PopFront();
  }
  // The timer stays due until the peer clears it.
  PeerState* FirstTimerDue() const;

  bool has_flushes() const { return !to_flush_.empty(); }
  bool has_prompt_flushes() const { return !prompt_.empty(); }
  const PeerState* next_to_flush() const { return to_flush_.front(); }
  PeerState* only_to_flush() const { return to_flush_.only(); }
  bool has_reports() const { return !to_report_.empty(); }
  bool has_due_reports() const { return reports_due_ && has_reports(); }  // Not only late ones.
  Time NextTimer() const {
    return std::min(first_timer(), lazy_acks_.empty() ? kNever : lazy_acks_due_);
  }

 private:
  friend class PeerState;

  // How long an ack that nobody waits for is held back, in case it can ride on a data frame.
  static constexpr Duration kLazyAckDelay = kMillisecond;
  // Each prompt flush is a system call beyond the pass's allowance of writes.
  static constexpr int kMostPromptOffers = 64;

  void AddLazyAck(Hook<PeerState>& hook) {
    if (lazy_acks_.empty()) lazy_acks_due_ = env_.now + kLazyAckDelay;
    lazy_acks_.PushBack(hook);
  }
  Time first_timer() const { return timers_.empty() ? kNever : TimeAt(timers_.top()->heap_key()); }

  const Env& env_;
  List<PeerState> to_flush_;
  List<PeerState> to_report_;
  List<PeerState> lazy_acks_;
  List<PeerState> prompt_;
  int prompt_requests_ = 0;  // In this pass.
  bool reports_due_ = false;
  Time lazy_acks_due_ = kNever;
  Heap<HeapNode> timers_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SCHEDULER_H_
