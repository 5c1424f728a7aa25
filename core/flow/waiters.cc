#include "core/flow/waiters.h"

#include "core/flow/sender.h"

namespace neap::core {

neap_peer Waiters::peer() const { return sender_.peer().handle(); }

Waiter* Waiters::Find(uint16_t port, FlowId flow) {
  const auto found = all_.find({flow, port});
  return found != all_.end() ? &found->second : nullptr;
}

bool Waiters::Has(FlowId flow) const {
  const auto found = all_.lower_bound({flow, 0});
  return found != all_.end() && found->first.first == flow;
}

void Waiters::Block(const Demand& demand) {
  const auto [place, added] = all_.try_emplace({demand.flow, demand.port}, *this);
  Waiter& waiter = place->second;
  if (added || waiter.woken) ++blocked_;
  // Threads share a waiter, and one with small messages must not take the turn of another.
  const bool shared = !added && !waiter.woken && budget_.expects_threads();
  if (demand.weight > waiter.demand.weight) waiter.had_credit = false;
  if (!shared || demand.cost >= waiter.demand.cost) Revise(waiter, demand);
  budget_.OnBlocked(waiter);
  Reconsider(waiter);
}

// One that needs less than it did may no longer be oversized.
void Waiters::Revise(Waiter& waiter, const Demand& demand) {
  const bool less = demand.cost < waiter.demand.cost;
  waiter.demand = demand;
  if (less && waiter.in_line && waiter.oversized) budget_.AwaitTurn(waiter);
}

bool Waiters::Reconsider(Waiter& waiter) {
  const Demand& demand = waiter.demand;
  SendFlow* flow = sender_.FindFlow(demand.flow);
  Standing standing = sender_.Judge(flow, demand, waiter.had_credit);
  const bool earned = standing == Standing::kShareFull && waiter.has_earned_turn();
  if (earned && budget_.TakesWithoutCredit(demand.cost, /*light=*/true))
    standing = Standing::kAllowed;
  waiter.had_credit = standing == Standing::kCredited;
  waiter.light = earned || (flow != nullptr && flow->IsLightWith(demand.weight));
  if (flow != nullptr && demand.weight != 0) {
    sender_.NoteBlocked(*flow, demand,
                        standing == Standing::kPeerFull || standing == Standing::kShareFull);
  }
  waiter.peer_hook.Unlink();
  if (standing == Standing::kPeerFull) for_peer_window_.PushBack(waiter.peer_hook);
  if (standing == Standing::kDraining) for_drain_.PushBack(waiter.peer_hook);

  const bool in_line = standing >= Standing::kAllowed;
  if (in_line && !waiter.in_line)
    earned ? budget_.AwaitEarnedTurn(waiter) : budget_.AwaitTurn(waiter);
  if (!in_line && (waiter.in_line || standing != Standing::kShareFull)) waiter.LeaveHeap();
  if (standing == Standing::kShareFull && !waiter.in_heap()) budget_.AwaitShare(waiter);
  SetInLine(waiter, in_line);
  return in_line;
}

void Waiters::SetInLine(Waiter& waiter, bool in_line) {
  in_line_ = in_line_ - waiter.in_line + in_line;
  waiter.in_line = in_line;
}

void Waiters::OnWoken(Waiter& waiter) {
  SetInLine(waiter, false);
  --blocked_;
  // If another send still waits for the flow, the next ack says so again.
  SendFlow* flow = sender_.FindFlow(waiter.demand.flow);
  if (flow != nullptr && !flow->wants_credit) flow->blocked_weight = 0;
}

// What it has asked of its flow may have replaced what another waiter needs.
void Waiters::Expire(Waiter& waiter) {
  const FlowId id = waiter.demand.flow;
  Erase(waiter);
  for (auto each = all_.lower_bound({id, 0}); each != all_.end() && each->first.first == id;
       ++each) {
    if (each->second.woken) continue;
    Reconsider(each->second);
    return;
  }
  if (SendFlow* flow = sender_.FindFlow(id)) OnFlowChanged(*flow);
}

void Waiters::Erase(Waiter& waiter) {
  SetInLine(waiter, false);
  if (!waiter.woken) --blocked_;
  budget_.Forget(waiter);
  all_.erase({waiter.demand.flow, waiter.demand.port});
}

void Waiters::Clear() {
  while (!all_.empty()) Erase(all_.begin()->second);
}

void Waiters::OnFlowChanged(SendFlow& flow) {
  flow.blocked_weight = 0;
  flow.wants_credit = false;
  for (auto each = all_.lower_bound({flow.id, 0});
       each != all_.end() && each->first.first == flow.id; ++each) {
    if (!each->second.woken) Reconsider(each->second);
  }
}

// It counts for one waiter only, or a flow that many ports share would grow.
void Waiters::OnFreed(SendFlow& flow, size_t cost) {
  Waiter* oldest = nullptr;
  for (auto each = all_.lower_bound({flow.id, 0});
       each != all_.end() && each->first.first == flow.id; ++each) {
    Waiter& waiter = each->second;
    if (!waiter.woken && (oldest == nullptr || waiter.since < oldest->since)) oldest = &waiter;
  }
  if (oldest != nullptr) oldest->freed += cost;
  OnFlowChanged(flow);
}

void Waiters::ReconsiderAll(List<Waiter>& waiters) {
  List<Waiter> due;
  while (Waiter* waiter = waiters.PopFront()) due.PushBack(waiter->peer_hook);
  while (Waiter* waiter = due.PopFront()) Reconsider(*waiter);
}

void Waiters::RetryAll() {
  for (auto& [key, waiter] : all_) {
    if (waiter.woken) continue;
    Demand demand = waiter.demand;
    demand.cost = kPageSize;
    Revise(waiter, demand);
    Reconsider(waiter);
  }
}

}  // namespace neap::core
