// One peer's sends that would have blocked. Each is looked at again only when what it waits for has
// changed: its own flow, the peer's window, or the budget.
//
// Ownership: its Sender has it, from the first such send until all is quiet again.
// Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_WAITERS_H_
#define NEAP_CORE_FLOW_WAITERS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include "core/base/list.h"
#include "core/flow/send_budget.h"
#include "core/flow/send_flow.h"

namespace neap::core {

class Sender;

// What the windows and the credit say of a send. Room in the budget is another matter.
enum class Standing : uint8_t {
  kFlowFull,
  // Credit would lift these two.
  kPeerFull,
  kShareFull,  // Copies without credit have all that they may.
  kDraining,   // It has credit, but the peer has as many such copies as it takes in a while.
  kAllowed,
  kCredited,
};

// How much a peer has lately acknowledged.
class Drain {
 public:
  size_t recent(Time now) const {
    return now >= end_ + kPeriod ? 0 : now >= end_ ? current_ : std::max(current_, previous_);
  }
  void Add(size_t bytes, Time now) {
    if (now >= end_) {
      previous_ = recent(now);
      current_ = 0;
      end_ = now + kPeriod;
    }
    current_ += bytes;
  }

 private:
  static constexpr Duration kPeriod = 250 * kMillisecond;

  Time end_;
  size_t current_ = 0;
  size_t previous_ = 0;
};

class Waiters {
 public:
  Waiters(Sender& sender, SendBudget& budget) : sender_(sender), budget_(budget) {}
  ~Waiters() { Clear(); }

  neap_peer peer() const;
  bool empty() const { return all_.empty(); }
  size_t count_blocked() const { return blocked_; }
  size_t count_in_line() const { return in_line_; }
  Waiter* Find(uint16_t port, FlowId flow);
  bool Has(FlowId flow) const;

  void Block(const Demand& demand);
  // Has it wait for whatever now stands in its way. Returns true if that is only its turn.
  bool Reconsider(Waiter& waiter);
  void OnWoken(Waiter& waiter);
  void Expire(Waiter& waiter);
  void Clear();

  // Something of the flow has been acknowledged, or its credit has changed.
  void OnFlowChanged(SendFlow& flow);
  // The same, when messages of that cost have left its queue.
  void OnFreed(SendFlow& flow, size_t cost);
  void OnPeerWindowOpened() { ReconsiderAll(for_peer_window_); }
  void OnDrained() { ReconsiderAll(for_drain_); }
  // After a reload, when the room that a send waits for may never come: lets each try again.
  void RetryAll();

  Drain drain;
  size_t credited = 0;  // The cost of the peer's copies that were accepted on credit.

 private:
  void Erase(Waiter& waiter);
  void Revise(Waiter& waiter, const Demand& demand);
  void SetInLine(Waiter& waiter, bool in_line);
  void ReconsiderAll(List<Waiter>& waiters);

  Sender& sender_;
  SendBudget& budget_;
  std::map<std::pair<FlowId, uint16_t>, Waiter> all_;  // By flow and port.
  List<Waiter> for_peer_window_;
  List<Waiter> for_drain_;
  size_t blocked_ = 0;
  size_t in_line_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_WAITERS_H_
