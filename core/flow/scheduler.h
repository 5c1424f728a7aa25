// Which peers have something to do, and when. A pass visits only those, so an idle peer costs it
// nothing. Peers sign up through their PeerState, and the pass takes them off.
//
// Ownership: it owns no peer, and must outlive them all. Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_SCHEDULER_H_
#define NEAP_CORE_FLOW_SCHEDULER_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "core/base/base.h"
#include "core/base/list.h"
#include "core/flow/env.h"

namespace neap::core {

class PeerState;

class Scheduler {
 public:
  explicit Scheduler(const Env& env) : env_(env) {}

  // Each of these returns null, or nothing, once none is left.
  PeerState* PopToFlush() { return to_flush_.PopFront(); }
  PeerState* PopToReport() { return to_report_.PopFront(); }
  PeerState* PopLazyAckDue() {
    if (env_.now < lazy_acks_due_) return nullptr;
    if (lazy_acks_.empty()) lazy_acks_due_ = kNever;
    return lazy_acks_.PopFront();
  }
  // The timer stays due until the peer clears it.
  std::optional<neap_peer> FirstTimerDue() const {
    if (env_.now < first_timer_) return std::nullopt;
    return timers_.begin()->second;
  }

  // The peers whose acks must leave before this pass ends. The pass clears the list.
  std::vector<neap_peer>& prompt_acks() { return prompt_acks_; }

  bool has_flushes() const { return !to_flush_.empty(); }
  bool has_reports() const { return !to_report_.empty(); }
  Time NextTimer() const {
    return std::min(first_timer_, lazy_acks_.empty() ? kNever : lazy_acks_due_);
  }

 private:
  friend class PeerState;

  // How long an ack that nobody waits for is held back, in case it can ride on a data frame.
  static constexpr Duration kLazyAckDelay = kMillisecond;

  void AddLazyAck(Hook<PeerState>& hook) {
    if (lazy_acks_.empty()) lazy_acks_due_ = env_.now + kLazyAckDelay;
    lazy_acks_.PushBack(hook);
  }
  void MoveTimer(neap_peer peer, Time from, Time to);

  const Env& env_;
  List<PeerState> to_flush_;
  List<PeerState> to_report_;
  List<PeerState> lazy_acks_;
  std::vector<neap_peer> prompt_acks_;
  Time lazy_acks_due_ = kNever;
  Time first_timer_ = kNever;  // A copy, so that a pass need not look into the tree.
  absl::btree_set<std::pair<Time, neap_peer>> timers_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SCHEDULER_H_
