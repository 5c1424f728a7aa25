// How a flow comes to wait for credit, and in which line.
#include <algorithm>

#include "core/flow/grants.h"
#include "core/flow/patience.h"
#include "core/flow/port.h"
#include "core/flow/receiver.h"

namespace neap::core {
namespace {

// After this long in which nobody has waited, senders without credit get their whole window back.
constexpr Duration kCalm = kSecond;

}  // namespace

void Grants::Refill(ReceiveFlow& flow, size_t weight, size_t count) {
  if (flow.stopped) return;
  const size_t need = weight / std::max<size_t>(count, 1);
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
    // more of the same. So is one that has used half in a burst, or its window would never grow.
    const bool eager = weight > kMinAllowance / 2 &&
                       env().attentive() - flow.since < PatienceWith(flow).ForGrant();
    flow.backlog = eager || flow.credit.left() == 0 ? kMaxCredit : 0;
    if (flow.credit.left() == 0) {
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
  const bool quiet = !contended() && !congested_ && !MustPark(flow, shares);
  // The wait is for all alike, or one that had escaped its limit would outrun those that had not.
  if (quiet && env().now >= calm_from_) {
    if (flow.limited) Tell(flow);
    flow.limited = flow.leased = false;
    Unpark(flow);
    flow.credit.Fill(0);
    Recount(flow);
    return true;
  }
  if (!flow.limited) {
    flow.limited = true;
    const size_t overdrawn = flow.credit.overdrawn();
    flow.credit.Fill(kMinAllowance);
    flow.credit.Spend(overdrawn);
    if (!quiet) calm_from_ = env().now + kCalm;
    Tell(flow);
  }
  return false;
}

// A flow that sends little gets its first allowance back without waiting for a turn.
bool Grants::TryRenew(ReceiveFlow& flow, const Shares& shares) {
  size_t allowance = env().first_allowance();
  if (flow.backlog != 0 || flow.leased || 2 * size_t{flow.need} > allowance) return false;
  if (contended() || congested_) {
    // At a port with little more than its reserve, such flows could keep a large message out.
    const bool in_the_way =
        short_of_room_ && !lines_[true].empty() && shares.surplus() < shares.largest;
    if (in_the_way || HeldBy(flow) > shares.little()) return false;
    allowance = std::min(allowance, shares.little());
  }
  if (MustPark(flow, shares)) return false;
  Unpark(flow);
  flow.credit.Fill(allowance);
  if (!flow.counted.active) flow.since = env().attentive();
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
    // The grant that it asks for is on its way, but came too late. So its window is too small, and
    // the grant should not wait for the application's batch too.
    flow.backlog = static_cast<uint32_t>(std::max<size_t>(flow.backlog, flow.credit.window()));
    flow.receiver.peer().OfferPromptFlush();
    Join(flow);
  } else {
    Stop(flow, need, cost);
  }
  Await(flow, was_stopped);
}

void Grants::Refuse(ReceiveFlow& flow, size_t need, size_t cost) {
  env().stats.refusals.Add();
  flow.refused = flow.limited = true;
  flow.tentative = false;
  flow.backlog = static_cast<uint32_t>(HasCredit(flow) ? std::min(flow.backlog + need, kMaxCredit)
                                                       : kMaxCredit);
  Stop(flow, need, cost);
  calm_from_ = env().now + kCalm;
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
  flow.overdue &= !flow.tentative;
  if (flow.overdue) flow.lapses = std::max<uint8_t>(flow.lapses, 1);  // It was late, not idle.
  Join(flow);
}

// The sender of an overdue flow has made a copy on the strength of its grant. If that waited for a
// new turn, the same room could be granted to any number of senders, whose copies would be stuck.
bool Grants::MayOvertake(const ReceiveFlow& flow) {
  return IsLight(flow) || (flow.stopped && flow.overdue);
}

// A flow that waits already keeps its place, unless it may have a better one.
void Grants::Join(ReceiveFlow& flow) {
  const bool large = flow.need > kLargeNeed;
  if (flow.counted.in_line && flow.counted.large == large) {
    return MayOvertake(flow) ? Enter(flow, flow.wait == Wait::kPaced) : Recount(flow);
  }
  // One that is in the middle of a message is showing its speed already.
  const bool untried = flow.speed == Speed::kUnknown && flow.partial == nullptr;
  if (untried && (contended() || slow_ != 0 || IsPaced(flow, large)) && pace_.TakeTry(env().now))
    Try(flow);
  Enter(flow, IsPaced(flow, large));
}

void Grants::Try(ReceiveFlow& flow) {
  flow.speed = Speed::kQuick;
  flow.on_trial = true;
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
  Turns<ReceiveFlow>& line = (paced ? paced_ : lines_)[large];
  line.Join(flow, (paced ? lines_ : paced_)[large]);
  // Only the first in this line are tried, so one that may be quick must not be behind the slow.
  const bool promising = paced && large && slow_ != 0 && flow.speed == Speed::kMiddling &&
                         flow.partial == nullptr && flow.evictions == 0 && flow.lapses == 0;
  if (promising || MayOvertake(flow)) line.Overtake(flow);
  Recount(flow);
}

// From waiting for the pace to waiting for room, or back. Large messages queue anew, since there
// the order decides which senders are tried, and one that may be quick has to get to the front.
void Grants::ChangeLine(ReceiveFlow& flow) {
  const bool paced = flow.wait != Wait::kPaced;
  if (flow.counted.large) return Enter(flow, paced);
  flow.wait = paced ? Wait::kPaced : Wait::kInLine;
  (paced ? paced_ : lines_)[0].TakeOver(flow);
}

// Where slow messages have the room, waiting for it is waiting for their paths too.
bool Grants::MustPace(const ReceiveFlow& flow, const Shares& shares) const {
  if (IsPaced(flow, flow.counted.large)) return true;
  // A place that was taken from a slow sender for a quick one must not go to another slow one.
  const size_t spared = flow.counted.large && hurried_ != 0 ? shares.largest : 0;
  return flow.speed != Speed::kQuick && slow_ != 0 && !Fits(flow, shares, spared);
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
  calm_from_ = env().now + kCalm;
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

}  // namespace neap::core
