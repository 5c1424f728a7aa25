// Serving the lines: whose turn it is, and how much credit it gets.
#include "core/flow/grants.h"

#include <algorithm>

#include "core/flow/port.h"
#include "core/flow/receiver.h"

namespace neap::core {
namespace {

// How many flows or ports one call may look at. Each grant costs a write later in the pass.
constexpr size_t kMostLooks = 128;
// A window starts at no more than this, and then grows fourfold with each grant.
constexpr size_t kFirstWindow = kMiB;

}  // namespace

bool Grants::HasCredit(const ReceiveFlow& flow) { return flow.receiver.peer().has_credit(); }
Holding* Grants::HoldingOf(const ReceiveFlow& flow) {
  return flow.receiver.FindHolding(flow.id.port());
}
void Grants::Tell(ReceiveFlow& flow) { flow.receiver.Owe(flow, ReceiveFlow::Owed::kStatus); }

size_t Grants::HeldBy(const ReceiveFlow& flow) {
  const Holding* holding = HoldingOf(flow);
  return holding == nullptr ? 0 : Less(holding->held(), flow.partial ? flow.partial->cost : 0);
}

bool Grants::Fits(const ReceiveFlow& flow, const Shares& shares, size_t spared) {
  return (flow.stopped ? flow.need_cost : 0) + spared + shares.for_newcomers() <= shares.room;
}

void Grants::Shared::Serve() {
  if (env_.memory.budget().reservable() > budget_seen_) {
    while (Grants* grants = short_of_budget_.PopFront()) changed_.PushBack(grants->hook_);
  }
  for (size_t looks = 0; looks < kMostLooks && !changed_.empty();) {
    looks += 1 + changed_.PopFront()->Serve(kMostLooks - looks);
  }
}

void Grants::Shared::RunTimers() {
  for (size_t looks = 0; looks < kMostLooks && env_.now >= NextTimer(); ++looks) {
    timers_.top()->Review();
  }
}

// What the batch shows in place counts as room, since it is free again with the next pass.
Shares Grants::Reassess() {
  // What they strand is left out of what messages hold, since more of them would only fill it.
  const Shares shares{.held = port_.held() - port_.account->stranded() - receiving_,
                      .receiving = receiving_,
                      .room = env().memory.budget().Room(*port_.account) + port_.batch_cost,
                      .largest = BodyStore::Cost(NEAP_MAX_HEADER, port_.max_message_size)};
  const bool was_congested = std::exchange(congested_, shares.IsCongested(congested_));
  if (was_congested && !congested_) WakeAll();
  return shares;
}

void Grants::Rouse() {
  hook_.Unlink();
  shared_.changed_.PushBack(hook_);
}

void Grants::OnFreed(size_t cost) {
  if (cost > kLargeCost) large_held_ -= cost;
  OnChange();
}

size_t Grants::RoomWithoutCredit(const ReceiveFlow& flow) {
  if (short_of_room_) return 0;
  const Shares shares = Reassess();
  // A first allowance that has shrunk explains no more than this.
  const bool ignores_credit = HasCredit(flow) && flow.credit.overdrawn() > kLargeNeed;
  if (ignores_credit && (flow.stopped || MustPark(flow, shares))) return 0;
  const size_t spared = port_.batch_cost + promised_[0] + promised_[1];
  // A slow sender leaves room for a quick one, as it would have had to in line.
  if (flow.speed == Speed::kSlow && slow_ != 0) return Less(shares.room, spared + shares.largest);
  return Less(shares.room, spared + shares.for_newcomers());
}

// Returns how many flows it has looked at.
size_t Grants::Serve(size_t most) {
  hook_.Unlink();
  if (env().in_shortage()) {
    ReviewBy(env().shortage_until);
    return 0;
  }
  pace_.Advance(env().now);
  short_of_room_ = false;
  std::array<bool, 2> stuck{};
  bool saving = false;  // For a large message, whose turn it is.
  for (size_t looks = 0; looks < most; ++looks) {
    const Shares shares = Reassess();
    const auto open = [&](bool large) { return !stuck[large] && Front(large, shares) != nullptr; };
    const bool large = open(true) && (balance_ >= 0 || !open(false));
    if (!open(large)) {
      Sleep();
      return looks;
    }
    ReceiveFlow& flow = *Front(large, shares);
    if (MustPark(flow, shares)) {
      Park(flow);
    } else if (const bool paced = MustPace(flow, shares);
               !paced && TryGrant(flow, shares, saving)) {
      continue;
    } else if (paced || flow.wait == Wait::kPaced) {
      // In the second case it is room that is short, and all take turns for that.
      ChangeLine(flow);
    } else {
      stuck[large] = short_of_room_ = true;
      saving = large;
    }
  }
  Rouse();
  return most;
}

// Arranges to be looked at again when the flows that wait might get on.
void Grants::Sleep() {
  hook_.Unlink();
  if (!short_of_room_ && !(paced_[0].empty() && paced_[1].empty())) pace_.OnLimited();
  if (contended() && !active_.empty()) ReviewBy(env().now + kBusyReview);
  const Budget& budget = env().memory.budget();
  const Account& account = *port_.account;
  if (waiting_flows() == 0 || budget.Room(account) >= Less(account.limit, account.used)) return;
  List<Grants>& others = shared_.short_of_budget_;
  shared_.budget_seen_ =
      std::min(budget.reservable(), others.empty() ? SIZE_MAX : shared_.budget_seen_);
  others.PushBack(hook_);
}

// What the flow should be able to have in flight, if there were room.
size_t Grants::WindowFor(const ReceiveFlow& flow, const Shares& shares) const {
  const size_t flows = contenders_[0] + contenders_[1];
  // What is in flight may wait in the kernel's buffers, which lie outside the budget.
  size_t share = std::min(shares.for_windows(), env().config.budget / 8) / flows;
  if (flows > 1 && flow.counted.paced) share = std::min(share, pace_.limit() / paced_contenders_);
  if (!port_.paused && !port_.queue.empty()) share = std::min(share, port_.queue.share());
  // The least turn is in whole messages, or a good part of it might be of no use.
  const size_t each = flow.need != 0 && flow.need < kMinTurn ? flow.need : kMinTurn;
  share =
      std::clamp(share, RoundUp(kMinTurn, each), std::max(4 * flow.credit.window(), kFirstWindow));
  if (congested_) share = std::min(share, std::max(shares.little(), Less(widest_, HeldBy(flow))));
  if (port_.peer_limit != 0) share = std::min(share, Less(port_.peer_limit, HeldBy(flow)) / 2);

  // While others wait, it gets only what it has asked for. Otherwise it gets enough to run on.
  const size_t wanted =
      in_line_ > 1
          ? flow.backlog
          : std::max({2 * size_t{flow.backlog}, 4 * size_t{flow.need}, flow.credit.window()});
  return std::min(share, std::max(wanted, env().first_allowance()));
}

// Returns false, with nothing changed, if there is no room.
bool Grants::TryGrant(ReceiveFlow& flow, const Shares& shares, bool saving) {
  const bool large = flow.counted.large;
  const size_t need = flow.stopped ? flow.need : 0;
  const size_t claim = flow.stopped ? flow.need_cost : 0;
  // Small messages are counted at twice their weight, which is the most that they can cost.
  const size_t promised = 2 * promised_[0] + promised_[1] - (large ? 1 : 2) * flow.counted.promised;
  size_t free = Less(shares.room, port_.batch_cost + promised + shares.for_newcomers());
  // The part for newcomers must not keep out the only large message, for which all would then wait.
  if (large && !congested_ && receiving_ == 0 && claim + port_.batch_cost + promised <= shares.room)
    free = std::max(free, claim);
  // Its first allowance would have been let into that part too.
  if (IsLight(flow))
    free = std::max(free, std::min(claim + 2 * kMinAllowance, Less(shares.room, port_.batch_cost)));
  if (saving) {
    const size_t small_held = Less(shares.held + receiving_, large_held_ + large_claims_);
    free = std::min(free, Less(shares.for_small(), small_held + 2 * promised_[0]));
  }
  if (free < std::max<size_t>(claim, 1)) return false;

  const size_t wanted = std::max(WindowFor(flow, shares), need);
  size_t window = std::min(wanted, need + (free - claim) / 2);
  if (window < std::min(wanted, kMinAllowance)) return false;
  // Credit for part of a large message would be of no use. Its sender will ask for the whole.
  if (large && window < flow.need) window = 0;
  if (large && in_line_ > 1) window -= window % flow.need;

  const size_t gain = Less(window, flow.credit.left());
  // What it has sent beyond its credit counts too, unless that was dropped.
  size_t charge = gain == 0 || flow.refused ? gain : gain + flow.credit.overdrawn();
  // A wide window that nobody else wanted is no debt. Otherwise the first of a crowd would have to
  // wait until each of the others had had as much.
  if (in_line_ <= 1) charge = std::min(charge, std::max(need, kMinTurn));
  (flow.wait == Wait::kPaced ? paced_ : lines_)[large].Charge(
      flow, charge * flow.receiver.CountContenders(flow.id.port()));
  flow.wait = Wait::kNowhere;
  const auto most = static_cast<int64_t>(shares.largest);
  const auto each = static_cast<int64_t>(charge / contenders_[large]);
  balance_ = lines_[!large].empty() ? balance_ : balance_ + (large ? -each : each);
  balance_ = std::clamp(balance_, -most, most);

  if (gain != 0 || flow.stopped) {
    flow.credit.Fill(std::max<size_t>(window, 1));
    flow.leased = flow.stopped || flow.backlog != 0 || window > env().first_allowance();
    if (flow.partial == nullptr) flow.heard = flow.since = env().attentive();
    widest_ = congested_ ? std::max(widest_, need) : need;
    pace_.OnGranted(flow.receiver.peer().round_trip());
    if (claim != 0) Claim(flow);
    // A sender that stands still should not wait for the application's batch too.
    if (flow.stopped) flow.receiver.peer().OfferPromptFlush();
    Resume(flow);
  }
  Recount(flow);
  return true;
}

void Grants::Resume(ReceiveFlow& flow) {
  flow.resend |= flow.refused;
  flow.stopped = flow.refused = flow.overdue = false;
  Tell(flow);
}

void Grants::Release(ReceiveFlow& flow) {
  if (flow.partial != nullptr) {
    flow.resend = true;
    env().memory.bodies().Unref(TakePartial(flow));
  }
  Unpark(flow);
  Resume(flow);
  EndLease(flow);
  OnChange();
}

void Grants::ReleaseWaiting() {
  while (!parked_.empty()) Release(*parked_.top());
  for (const auto* lines : {&lines_, &paced_}) {
    for (const Turns<ReceiveFlow>& line : *lines) {
      while (!line.empty()) Release(*line.front());
    }
  }
  short_of_room_ = false;
}

void Grants::ReleaseAll() {
  while (!active_.empty() || waiting_flows() != 0) {
    if (!active_.empty()) Release(*active_.front());
    ReleaseWaiting();
  }
  hook_.Unlink();
  LeaveHeap();
}

}  // namespace neap::core
