#include "core/flow/grants.h"

#include <algorithm>

#include "core/flow/patience.h"
#include "core/flow/port.h"
#include "core/flow/receiver.h"

namespace neap::core {
namespace {

using Wait = ReceiveFlow::Wait;
using Speed = ReceiveFlow::Speed;

// How many flows or ports one call may look at. Each grant costs a write later in the pass.
constexpr size_t kMostLooks = 128;
// After this long in which nobody has waited, senders without credit get their whole window back.
constexpr Duration kCalm = kSecond;
// A window starts at no more than this, and then grows fourfold with each grant.
constexpr size_t kFirstWindow = kMiB;
// How often leases are looked at, while flows wait in line and otherwise.
constexpr Duration kBusyReview = 25 * kMillisecond;
constexpr Duration kQuietReview = 500 * kMillisecond;

bool HasCredit(const ReceiveFlow& flow) { return flow.receiver.peer().has_credit(); }
Holding* HoldingOf(const ReceiveFlow& flow) { return flow.receiver.FindHolding(flow.id.port()); }
void Tell(ReceiveFlow& flow) { flow.receiver.Owe(flow, ReceiveFlow::Owed::kStatus); }

// Without the message that it is in the middle of, for which it has had its turn.
size_t HeldBy(const ReceiveFlow& flow) {
  const Holding* holding = HoldingOf(flow);
  return holding == nullptr ? 0 : Less(holding->held(), flow.partial ? flow.partial->cost : 0);
}

bool Fits(const ReceiveFlow& flow, const Shares& shares) {
  return (flow.stopped ? flow.need_cost : 0) + shares.for_newcomers() <= shares.room;
}

Speed SpeedOf(size_t size, Duration time) {
  if (Patience::IsQuick(size, time)) return Speed::kQuick;
  return Patience::IsSlow(size, time) ? Speed::kSlow : Speed::kMiddling;
}

Patience PatienceWith(const ReceiveFlow& flow) {
  return {flow.receiver.peer().round_trip(), flow.lapses, flow.evictions};
}

Patience::Progress ProgressOf(const ReceiveFlow& flow, const Env& env) {
  Duration idle = env.attentive() - flow.heard;
  // Its link has had turns in that many passes, so the application's absences are no excuse.
  constexpr int kPasses = 16;
  if (env.last_absence != Duration() && idle >= kPasses * env.batch_time)
    idle += idle / env.batch_time * env.last_absence;
  return {flow.partial->size(), flow.received, env.attentive() - flow.since, idle};
}

}  // namespace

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
  const Shares shares{.held = port_.held() - receiving_,
                      .receiving = receiving_,
                      .room = env().memory.budget().Room(*port_.account) + port_.batch_cost,
                      .largest = BodyStore::Cost(NEAP_MAX_HEADER, port_.max_message_size)};
  const bool was_congested = std::exchange(congested_, shares.IsCongested(congested_));
  if (was_congested && !congested_) WakeAll();
  return shares;
}

bool Grants::IsHoldingBack() {
  Reassess();
  return full();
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

// ---- Lines

void Grants::Refill(ReceiveFlow& flow, size_t need) {
  if (flow.stopped) return;
  // A larger message has been rejected.
  const size_t largest = Weight(NEAP_MAX_HEADER + port_.max_message_size);
  if (!flow.claimed) flow.need = static_cast<uint32_t>(std::min(need, largest));
  if (flow.counted.active && flow.partial == nullptr) {
    const size_t used = Less(flow.credit.window(), flow.credit.left());
    flow.speed =
        Patience::IsQuick(used, env().attentive() - flow.since) ? Speed::kQuick : Speed::kMiddling;
  }
  const Shares shares = Reassess();
  if (!HasCredit(flow)) {
    if (LeaveAlone(flow, shares)) return;
    // It states no backlog, and cannot ask. One that has used all that it had is taken to have
    // more of the same.
    flow.backlog = flow.credit.left() == 0 ? kMaxCredit : 0;
    if (flow.backlog != 0) {
      Stop(flow, flow.need,
           BodyStore::Cost(0, std::min(Less(flow.need, Weight(0)), port_.max_message_size)));
      return Await(flow, /*was_stopped=*/false);
    }
  }
  if (TryRenew(flow, shares)) return;
  Join(flow);
  Await(flow, /*was_stopped=*/false);
}

// For a sender without credit. If it cannot be left alone, it is given a first allowance.
bool Grants::LeaveAlone(ReceiveFlow& flow, const Shares& shares) {
  const bool calm = !contended() && !congested_ && !MustPark(flow, shares) &&
                    (!flow.limited || env().now - contended_at_ > kCalm);
  if (calm) {
    if (flow.limited) Tell(flow);
    flow.limited = flow.leased = false;
    Unpark(flow);
    flow.credit.Fill(0);
    Recount(flow);
  } else if (!flow.limited) {
    flow.limited = true;
    const size_t overdrawn = flow.credit.overdrawn();
    flow.credit.Fill(kMinAllowance);
    flow.credit.Spend(overdrawn);
    contended_at_ = env().now;
    Tell(flow);
  }
  return calm;
}

// A flow that sends little gets its first allowance back without waiting for a turn.
bool Grants::TryRenew(ReceiveFlow& flow, const Shares& shares) {
  size_t allowance = env().first_allowance();
  if (flow.backlog != 0 || flow.leased || 2 * size_t{flow.need} > allowance) return false;
  if (contended() || congested_) {
    // At a port with little more than its reserve, such flows could keep a large message out.
    const bool in_the_way = short_of_room_ && shares.surplus() < shares.largest;
    if (in_the_way || HeldBy(flow) > shares.little()) return false;
    allowance = std::min(allowance, shares.little());
  }
  if (MustPark(flow, shares)) return false;
  Unpark(flow);
  flow.credit.Fill(allowance);
  Recount(flow);
  Tell(flow);
  return true;
}

void Grants::OnWant(ReceiveFlow& flow, size_t need, size_t cost) {
  Tell(flow);
  if (flow.refused) return;
  if (flow.claimed && need <= flow.need) {
    // Frames that were dropped have used up the credit that came with the claim.
    flow.credit.Fill(std::max(flow.credit.left(), need));
    return Recount(flow);
  }
  const bool was_stopped = flow.stopped;
  if (flow.grants != nullptr && flow.leased && flow.credit.left() >= need) {
    // The grant that it asks for is on its way, but came too late. So its window is too small.
    flow.backlog = static_cast<uint32_t>(std::max<size_t>(flow.backlog, flow.credit.window()));
    Join(flow);
  } else {
    Stop(flow, need, cost);
  }
  Await(flow, was_stopped);
}

void Grants::Refuse(ReceiveFlow& flow, size_t need, size_t cost) {
  env().stats.refusals.Add();
  flow.refused = flow.limited = true;
  flow.backlog = static_cast<uint32_t>(HasCredit(flow) ? std::min(flow.backlog + need, kMaxCredit)
                                                       : kMaxCredit);
  Stop(flow, need, cost);
  contended_at_ = env().now;
  Tell(flow);
  // Not at once: the rest of its frame is still to be dropped.
  Rouse();
}

void Grants::Stop(ReceiveFlow& flow, size_t need, size_t cost) {
  Unclaim(flow);
  flow.stopped = true;
  flow.leased = false;
  flow.credit.TakeBack(HasCredit(flow) ? need - 1 : 0);  // What cannot be used counts next time.
  flow.need = static_cast<uint32_t>(need);
  flow.need_cost = static_cast<uint32_t>(cost);
  Join(flow);
}

// A flow that waits already keeps its place.
void Grants::Join(ReceiveFlow& flow) {
  const bool large = flow.need > kLargeNeed;
  if (flow.counted.in_line && flow.counted.large == large) return Recount(flow);
  if (flow.speed == Speed::kUnknown && (contended() || slow_ != 0 || IsPaced(flow, large)) &&
      pace_.TakeTry(env().now))
    flow.speed = Speed::kQuick;
  Enter(flow, IsPaced(flow, large));
}

bool Grants::IsPaced(const ReceiveFlow& flow, bool large) const {
  // A flow may go on in its own place only while no other waits for one.
  const bool stays = flow.counted.large == large && paced_[large].empty();
  const size_t own = stays ? flow.counted.under_way : 0;
  return flow.speed != Speed::kQuick && under_way_[large] - own >= pace_.limit();
}

void Grants::Enter(ReceiveFlow& flow, bool paced) {
  Unpark(flow);
  flow.wait = paced ? Wait::kPaced : Wait::kInLine;
  const bool large = flow.need > kLargeNeed;
  (paced ? paced_ : lines_)[large].Join(flow, (paced ? lines_ : paced_)[large]);
  Recount(flow);
}

// Where slow messages have the room, waiting for it is waiting for their paths too.
bool Grants::MustPace(const ReceiveFlow& flow, const Shares& shares) const {
  return IsPaced(flow, flow.counted.large) ||
         (flow.speed != Speed::kQuick && slow_ != 0 && !Fits(flow, shares));
}

ReceiveFlow* Grants::Front(bool large, const Shares& shares) const {
  ReceiveFlow* paced = paced_[large].front();
  return paced != nullptr && !MustPace(*paced, shares) ? paced : lines_[large].front();
}

// Serves the flow that has just joined, unless others are before it.
void Grants::Await(ReceiveFlow& flow, bool was_stopped) {
  if (Front(flow.counted.large, Reassess()) == &flow) {
    Serve(2);
  } else {
    Rouse();
  }
  if (!flow.stopped || was_stopped) return;
  env().stats.pauses.Add();
  contended_at_ = env().now;
  Tell(flow);
}

void Grants::OnSkip(ReceiveFlow& flow) {
  // A paused sender without credit would never ask again.
  if (!flow.claimed && !flow.refused && !(flow.stopped && HasCredit(flow))) return;
  flow.backlog = 0;
  Release(flow);
}

bool Grants::MustPark(const ReceiveFlow& flow, const Shares& shares) const {
  // The last place for a large message is kept for a sender that may be quick.
  if (flow.speed == Speed::kSlow && flow.need > kLargeNeed && slow_ != 0 &&
      shares.room < flow.need + shares.largest + shares.for_newcomers()) {
    return true;
  }
  const Holding* holding = HoldingOf(flow);
  if (holding == nullptr) return false;
  // If some peers get in with one large message, the others may hold as much, or they would get
  // less.
  const size_t next = flow.stopped ? std::max<size_t>(flow.need_cost, 1) : 1;
  return holding->paused() || (!port_.paused && holding->queued() > port_.queue.share()) ||
         (congested_ && HeldBy(flow) > std::max(shares.little(), widest_)) ||
         (port_.peer_limit != 0 && holding->held() + next > port_.peer_limit);
}

void Grants::Park(ReceiveFlow& flow) {
  if (Holding* holding = HoldingOf(flow)) holding->NoteParkedFlow();
  flow.wait = Wait::kParked;
  parked_.Push(flow, NanosOf(env().now));
  ++parked_count_;
  Recount(flow);
}

// Takes it out of a line as well.
void Grants::Unpark(ReceiveFlow& flow) {
  if (flow.wait == Wait::kParked) --parked_count_;
  flow.wait = Wait::kNowhere;
  flow.LeaveHeap();
}

void Grants::Wake(ReceiveFlow& flow) {
  if (flow.wait != Wait::kParked) return;
  Join(flow);
  Rouse();
}

void Grants::WakeAll() {
  while (!parked_.empty()) Wake(*parked_.top());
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
    } else if (MustPace(flow, shares)) {
      Enter(flow, /*paced=*/true);
    } else if (TryGrant(flow, shares, saving)) {
      continue;
    } else if (flow.wait == Wait::kPaced) {
      Enter(flow, /*paced=*/false);  // It is room that is short, and all take turns for that.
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
  if (flows > 1 && flow.speed != Speed::kQuick) share = std::min(share, pace_.limit() / flows);
  if (!port_.paused && !port_.queue.empty()) share = std::min(share, port_.queue.share());
  share = std::clamp(share, kMinTurn, std::max(4 * flow.credit.window(), kFirstWindow));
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
  const size_t charge = gain == 0 || flow.refused ? gain : gain + flow.credit.overdrawn();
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
    if (flow.stopped) flow.receiver.peer().RequestPromptFlush();
    Resume(flow);
  }
  Recount(flow);
  return true;
}

void Grants::Resume(ReceiveFlow& flow) {
  flow.resend |= flow.refused;
  flow.stopped = flow.refused = false;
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

// ---- Leases and partial messages

// Brings the sums and the lists into line with the flow's state.
void Grants::Recount(ReceiveFlow& flow) {
  const ReceiveFlow::Counted before = flow.counted;
  const size_t lease = flow.leased ? flow.credit.left() : 0;
  const size_t rest =
      flow.partial != nullptr && !flow.stale ? flow.partial->size() - flow.received : 0;
  const bool active = flow.leased || flow.claimed || flow.partial != nullptr;
  const bool in_line = flow.wait == Wait::kInLine || flow.wait == Wait::kPaced;
  const ReceiveFlow::Counted after{
      .promised = static_cast<uint32_t>(Less(lease, flow.claimed ? flow.need : 0)),
      .under_way = flow.speed == Speed::kQuick
                       ? 0
                       : static_cast<uint32_t>(std::min(
                             rest + std::min<size_t>(lease, flow.backlog), Pace::kMostPerFlow)),
      .large = flow.need > kLargeNeed,
      .waits = flow.wait != Wait::kNowhere,
      .in_line = in_line,
      .contends = in_line || flow.leased || rest != 0,
      .slow = flow.speed == Speed::kSlow && (rest != 0 || (flow.claimed && flow.need > kLargeNeed)),
      .active = active,
      .held = flow.stopped && !active};
  flow.counted = after;

  promised_[before.large] -= before.promised;
  promised_[after.large] += after.promised;
  under_way_[before.large] -= before.under_way;
  under_way_[after.large] += after.under_way;
  contenders_[before.large] -= before.contends;
  contenders_[after.large] += after.contends;
  in_line_ = in_line_ - before.in_line + after.in_line;
  short_of_room_ &= contended();
  slow_ = slow_ - before.slow + after.slow;
  shared_.waiting_ = shared_.waiting_ - before.waits + after.waits;
  flow.grants = active || flow.wait != Wait::kNowhere ? this : nullptr;

  if (before.held && !after.held) shared_.held_.Remove(flow.port_hook);
  if (before.active && !after.active) flow.port_hook.Unlink();
  if (after.active && !before.active) {
    active_.PushBack(flow.port_hook);
    ReviewBy(env().now + (contended() ? kBusyReview : kQuietReview));
  }
  if (after.held && !before.held) {
    flow.since = env().now;
    shared_.held_.Add(flow.port_hook);
  }
  if (after.promised < before.promised || after.under_way < before.under_way) OnChange();
  if (before.slow && !after.slow) WakeAll();
}

void Grants::Claim(ReceiveFlow& flow) {
  flow.claimed = true;
  env().memory.budget().Charge(*port_.account, flow.need_cost);
  receiving_ += flow.need_cost;
  if (flow.need_cost > kLargeCost) large_claims_ += flow.need_cost;
}

void Grants::Unclaim(ReceiveFlow& flow) {
  if (!flow.claimed) return;
  flow.claimed = false;
  env().memory.budget().Refund(*port_.account, flow.need_cost);
  receiving_ -= flow.need_cost;
  if (flow.need_cost > kLargeCost) large_claims_ -= flow.need_cost;
  OnChange();
}

void Grants::Redeem(ReceiveFlow& flow) {
  const Duration waited = env().attentive() - flow.heard;
  if (flow.lapses != 0 && waited < PatienceWith(flow).ForGrant() / 4) --flow.lapses;
  Unclaim(flow);
  Recount(flow);
}

void Grants::EndLease(ReceiveFlow& flow) {
  Unclaim(flow);
  flow.leased = false;
  flow.credit.Cut(env().first_allowance());
  // A sender without credit cannot ask for any.
  if (!HasCredit(flow) && flow.limited && !flow.stopped) flow.credit.Fill(kMinAllowance);
  Recount(flow);
  Tell(flow);
}

void Grants::OnPartialBegun(ReceiveFlow& flow) {
  receiving_ += flow.partial->cost;
  Recount(flow);  // First, since it may be in the list of held flows, which goes by `since`.
  flow.heard = flow.since = env().attentive();
}

void Grants::OnPart(ReceiveFlow& flow, size_t bytes) {
  if (flow.speed != Speed::kQuick) pace_.OnPart(bytes);
  if (!flow.claimed) flow.heard = env().attentive();
}

void Grants::OnPartialGrown(ReceiveFlow& flow, size_t bytes) {
  if (flow.speed != Speed::kQuick) pace_.OnArrived(bytes);
  flow.heard = env().attentive();
  if (flow.stale || flow.partial->size() - flow.received < Pace::kMostPerFlow) {
    flow.stale = false;
    Recount(flow);
  }
}

Body* Grants::TakePartial(ReceiveFlow& flow) {
  if (flow.received == flow.partial->size()) {
    // A large message takes a few passes however quick its path is.
    const Duration passes = flow.counted.large ? 4 * env().batch_time : Duration();
    flow.speed = SpeedOf(flow.received, env().attentive() - flow.since - passes);
    flow.evictions = 0;
  }
  Body* body = std::exchange(flow.partial, nullptr);
  receiving_ -= body->cost;
  flow.received = 0;
  flow.stale = false;
  Recount(flow);
  return body;
}

// The sender still has the bytes. It is forgiven once if its last message was quick.
void Grants::Evict(ReceiveFlow& flow) {
  flow.speed = flow.speed == Speed::kQuick ? Speed::kMiddling : Speed::kSlow;
  if (flow.evictions < Patience::kMostEvictions) ++flow.evictions;
  Release(flow);
}

void Grants::Review() {
  LeaveHeap();
  const Time now = env().attentive();
  // A quick path may hide among those that arrived together with slow ones. While there is room,
  // the pace finds that out by itself.
  for (const Turns<ReceiveFlow>& line : paced_) {
    ReceiveFlow* flow = line.front();
    if (flow == nullptr || flow->speed == Speed::kSlow || Fits(*flow, Reassess()) ||
        !pace_.TakeLateTry(env().now))
      continue;
    flow->speed = Speed::kQuick;
    Enter(*flow, /*paced=*/false);
  }
  // Memory is taken from another only if that would help the first in line.
  const ReceiveFlow* first = lines_[!lines_[true].empty()].front();
  const bool wanted =
      short_of_room_ && first != nullptr && first->need_cost <= Reassess().room + receiving_;
  ReceiveFlow* worst = nullptr;
  double worst_lateness = 1;
  Duration next = contended() ? kBusyReview : kQuietReview;
  for (ReceiveFlow& flow : active_) {
    const Patience patience = PatienceWith(flow);
    const Duration idle = now - flow.heard;
    if (flow.partial == nullptr) {
      // A trickle of messages must not keep a whole lease from a flow that waits for its room.
      const bool trickles =
          wanted && !flow.claimed &&
          now - flow.since >= (flow.backlog == 0 ? patience.ForGrant() : patience.ForLease());
      if (!trickles && idle < (wanted ? patience.ForGrant() : patience.ForLease())) continue;
      if (flow.claimed) flow.speed = flow.lapses != 0 ? Speed::kSlow : Speed::kMiddling;
      if (flow.claimed && flow.lapses < Patience::kMostLapses) ++flow.lapses;
      EndLease(flow);
      continue;
    }
    if (idle >= env().config.peer_timeout) {
      Evict(flow);
      continue;
    }
    next = std::min(next, env().config.peer_timeout - idle);
    if (!flow.stale && idle >= patience.ForLease()) {
      flow.stale = true;
      EndLease(flow);
    }
    if (flow.speed != Speed::kSlow && Patience::IsSlow(flow.partial->size(), now - flow.since)) {
      flow.speed = Speed::kSlow;
      Recount(flow);
    }
    if (!wanted) continue;
    // Credit for its next message will not be used soon.
    if (flow.leased && now - flow.since >= patience.ForGrant()) EndLease(flow);
    const double lateness =
        patience.Lateness(ProgressOf(flow, env()), first->speed == Speed::kQuick);
    if (lateness > worst_lateness) std::tie(worst, worst_lateness) = std::pair(&flow, lateness);
  }
  if (worst != nullptr) Evict(*worst);
  if (!active_.empty()) ReviewBy(env().now + next);
  OnChange();
}

void Grants::ReviewBy(Time when) {
  if (!in_heap() || NanosOf(when) < heap_key()) shared_.timers_.Push(*this, NanosOf(when));
}

}  // namespace neap::core
