#include "core/flow/send_budget.h"

#include <algorithm>

#include "core/flow/waiters.h"

namespace neap::core {

bool SendBudget::TakesWithoutCredit(size_t cost, bool light) const {
  const size_t used = uncredited();
  if (!light && !oversized_.empty()) return false;
  const size_t half = capacity() / 2;
  if (used + cost <= half) return true;
  // Beyond the half go the message that crosses it, and those of light flows, which then need no
  // round trip. But they leave room for a largest message.
  const bool may_pass = light ? used + cost <= capacity() / 8 * 5 : used < half;
  const size_t largest = Memory::ReserveFor(env_.config.max_message_size);
  return may_pass && (used + cost + largest <= capacity() || used <= kSendTurn);
}

bool SendBudget::HasRoom(size_t cost, bool first_of_flow) const {
  return cost <= room() && (turns_.empty() || (first_of_flow && cost <= 3 * kPageSize));
}

void SendBudget::OnBlocked(Waiter& waiter) {
  if (waiter.woken) Forget(waiter);
  if (waiter.age_hook.linked()) return;
  waiter.since = env_.now;
  blocked_.Add(waiter.age_hook);
}

void SendBudget::Draw(Waiter& waiter, size_t cost) {
  const size_t drawn = std::min(cost, waiter.set_aside);
  waiter.set_aside -= drawn;
  env_.memory.budget().Refund(env_.memory.send_account(), drawn);
}

void SendBudget::Forget(Waiter& waiter) {
  // Its credit may have covered only one message of its turn.
  Turns<Waiter>::Refund(waiter, waiter.set_aside);
  if (waiter.set_aside != 0) Draw(waiter, SIZE_MAX);
  blocked_.Remove(waiter.age_hook);
  waiter.woken = waiter.entitled = waiter.had_credit = false;
  if (!has_waiters()) Reserve(0);
}

// Sets the reserve to one largest message beyond `stuck`, or as near to that as the budget allows.
void SendBudget::Reserve(size_t stuck) {
  Budget& budget = env_.memory.budget();
  Account& account = env_.memory.send_account();
  const size_t most = std::max(account.reserve, account.used) + budget.reservable();
  const size_t reserve = std::min(Memory::ReserveFor(env_.config.max_message_size) + stuck, most);
  if (reserve != account.reserve) budget.SetReserve(account, reserve);
}

bool SendBudget::has_work() const {
  if (!has_waiters() || env_.in_shortage()) return false;
  if (OversizedOneFits()) return true;
  // What is freed is saved up for the first in line.
  if (const Waiter* waiter = turns_.front())
    return waiter->demand.cost <= room() || IsOversized(*waiter);
  const Waiter* waiter = without_credit_.front();
  return waiter != nullptr && TakesWithoutCredit(waiter->demand.cost, waiter->light);
}

void SendBudget::Report() {
  // Otherwise stuck copies would use up the reserve, and the ports could take all the rest.
  Reserve(uncredited());
  for (size_t looks = 0; looks < Batch::kCapacity && has_work() && !batch_.full(); ++looks) {
    if (OversizedOneFits()) {
      AwaitTurn(*oversized_.top());
    } else if (Waiter* waiter = turns_.front(); waiter == nullptr) {
      waiter = without_credit_.front();
      waiter->waiters.Reconsider(*waiter);
    } else if (!waiter->waiters.Reconsider(*waiter)) {
      continue;  // Since it joined, another send has taken what it counted on.
    } else if (IsOversized(*waiter)) {
      waiter->oversized = true;
      oversized_.Push(*waiter, static_cast<int64_t>(waiter->demand.cost));
    } else {
      Wake(*waiter);
    }
  }
}

void SendBudget::Wake(Waiter& waiter) {
  const Demand& demand = waiter.demand;
  waiter.set_aside = std::min(waiter.turn_size(), room());
  waiter.freed = 0;
  env_.memory.budget().Charge(env_.memory.send_account(), waiter.set_aside);
  // A peer gets one share, however many of its flows wait.
  turns_.Charge(waiter, waiter.set_aside * waiter.waiters.count_in_line());
  waiter.waiters.OnWoken(waiter);
  blocked_.Remove(waiter.age_hook);
  waiter.woken = waiter.entitled = true;
  waiter.since = env_.now;
  woken_.PushBack(waiter.age_hook);
  batch_.Add({.type = NEAP_EVENT_WRITABLE,
              .peer = waiter.waiters.peer(),
              .port = demand.port,
              .remote_port = demand.flow.port()});
}

void SendBudget::Expire() {
  while (NextExpiry() <= env_.now) {
    Waiter& waiter = *woken_.front();
    waiter.waiters.Expire(waiter);
  }
}

}  // namespace neap::core
