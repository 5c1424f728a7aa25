// How a node's sends share the budget.
//
// A copy that is accepted for a stalled flow is stuck. So copies without credit may fill only half
// of what sending may use, and the rest is for those that a receiver has asked for. Sends that find
// no room take turns, and each that is woken has its room set aside.
//
// Ownership: it owns no waiter. Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_SEND_BUDGET_H_
#define NEAP_CORE_FLOW_SEND_BUDGET_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/base/list.h"
#include "core/flow/batch.h"
#include "core/flow/env.h"
#include "core/flow/turns.h"
#include "core/flow/waiting_list.h"
#include "core/wire/wire.h"

namespace neap::core {

class Waiters;

// While others wait, a turn is for at least this much, so that small messages need few events.
inline constexpr size_t kSendTurn = 64 * kKiB;

// What a send needs.
struct Demand {
  uint16_t port = 0;
  uint16_t header_size = 0;
  FlowId flow;
  size_t weight = 0;  // 0 for a transfer without a datagram.
  size_t cost = 0;
};

// The sends from one port to one flow, after one of them would have blocked.
struct Waiter : Turn {
  explicit Waiter(Waiters& owner) : waiters(owner) {}

  size_t turn_size() const { return std::max(demand.cost, kSendTurn); }
  // Credit reaches the end of a deep queue only once nearly all of it has gone, and others take the
  // room that it frees. So every other turn's worth of that room is its own, and it still shrinks.
  bool has_earned_turn() const { return freed >= 2 * turn_size(); }

  Waiters& waiters;
  Demand demand;
  bool had_credit = false;  // That counts even if the lease lapses while it waits for its turn.
  bool light = false;       // As TakesWithoutCredit() means it.
  bool in_line = false;     // It needs only a turn.
  bool oversized = false;   // It is in line, but apart, until it could fit.
  bool woken = false;       // It has had its writable event.
  bool entitled = false;    // And has not sent since, so no window can stop it.
  size_t set_aside = 0;
  size_t freed = 0;  // By its flow, while it has waited.
  Time since;        // When it blocked, or was woken.
  Hook<Waiter> age_hook{this};
  Hook<Waiter> peer_hook{this};
};

class SendBudget {
 public:
  SendBudget(Env& env, Batch& batch) : env_(env), batch_(batch) {}

  // Whether nobody waits and there is so much room that both of the next two are true.
  bool HasPlenty(size_t cost) const {
    return turns_.empty() && oversized_.empty() &&
           env_.memory.send_account().used + 2 * cost <= room();
  }
  // A `light` send is for a flow that has next to nothing queued, or has earned its turn.
  bool TakesWithoutCredit(size_t cost, bool light) const;
  // Whether a send that nothing was set aside for may have the room, and need not wait for a turn.
  bool HasRoom(size_t cost, bool first_of_flow) const;

  // The part of the account that was accepted on credit.
  void AddCredited(size_t cost) { credited_ += cost; }
  void RemoveCredited(size_t cost) { credited_ -= cost; }

  void OnBlocked(Waiter& waiter);
  // It needs only a turn, or else room among the copies without credit.
  void AwaitTurn(Waiter& waiter) {
    waiter.oversized = false;
    turns_.Join(waiter);
  }
  // It goes first, before another takes the room that its flow has just freed.
  void AwaitEarnedTurn(Waiter& waiter) {
    waiter.oversized = false;
    turns_.Overtake(waiter);
  }
  void AwaitShare(Waiter& waiter) { without_credit_.Join(waiter, turns_); }
  // Gives back up to that much of what was set aside, for the caller to take.
  void Draw(Waiter& waiter, size_t cost);
  void Forget(Waiter& waiter);

  bool has_waiters() const { return !blocked_.empty(); }
  const Waiter* oldest_blocked() const { return blocked_.oldest(); }
  // Adds writable events for those whose turn has come.
  void Report();
  // Whether Report() would get anywhere.
  bool has_work() const;

  // What is set aside lasts until the end of the batch, and at least for this long.
  void set_grace(Duration grace) { grace_ = grace; }
  bool expects_threads() const { return grace_ != Duration(); }
  bool has_woken() const { return !woken_.empty(); }
  Time NextExpiry() const { return woken_.empty() ? kNever : woken_.front()->since + grace_; }
  void Expire();

 private:
  size_t room() const { return env_.memory.budget().Room(env_.memory.send_account()); }
  size_t uncredited() const { return Less(env_.memory.send_account().used, credited_); }
  size_t capacity() const { return env_.memory.send_account().used + room(); }
  bool IsOversized(const Waiter& waiter) const {
    return waiter.demand.cost > capacity() - uncredited();
  }
  bool OversizedOneFits() const {
    return !oversized_.empty() &&
           static_cast<size_t>(oversized_.top()->heap_key()) <= capacity() - uncredited();
  }
  void Reserve(size_t stuck);
  void Wake(Waiter& waiter);

  Env& env_;
  Batch& batch_;
  size_t credited_ = 0;
  Turns<Waiter> turns_;
  Turns<Waiter> without_credit_;
  // These would not fit even if all the copies on credit had gone, so nothing is saved up for them.
  Heap<Waiter> oversized_;  // By cost.
  WaitingList<Waiter> blocked_{env_.stats.blocked_send_since};
  List<Waiter> woken_;  // Oldest first.
  Duration grace_{};
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SEND_BUDGET_H_
