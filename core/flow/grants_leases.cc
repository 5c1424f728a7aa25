// What flows hold of a port once they have had their turn, and when it is taken back.
#include <algorithm>

#include "core/flow/grants.h"
#include "core/flow/patience.h"
#include "core/flow/port.h"
#include "core/flow/receiver.h"

namespace neap::core {
namespace {

// What a whole message that took that long shows. A flow that is middling may be tried at the cost
// of another's message, so one that was slow, or has had its try, has to do clearly better for
// that.
ReceiveFlow::Speed SpeedOf(const ReceiveFlow& flow, Duration time) {
  using Speed = ReceiveFlow::Speed;
  if (Patience::IsQuick(flow.received, time)) return Speed::kQuick;
  const bool doubted = flow.on_trial || flow.speed == Speed::kSlow;
  return Patience::IsSlow(flow.received, doubted ? 4 * time : time) ? Speed::kSlow
                                                                    : Speed::kMiddling;
}

// One that is in the middle of a message is showing its speed already.
bool MayBeTried(const ReceiveFlow* flow) {
  return flow != nullptr && flow->speed != ReceiveFlow::Speed::kSlow && flow->partial == nullptr;
}

Patience::Progress ProgressOf(const ReceiveFlow& flow, const Env& env) {
  // The application's absences are no excuse for a link that has had turns in many passes, and has
  // brought next to nothing in them.
  const auto charged = [&env](Duration time, size_t brought) {
    constexpr int64_t kPasses = 16;
    const int64_t passes = env.usual_absence != Duration() ? time / env.batch_time : 0;
    const bool excused = passes < kPasses || brought >= passes * kMinTurn;
    return excused ? time : time + passes * env.usual_absence;
  };
  return {flow.partial->size(), flow.received, charged(env.attentive() - flow.since, flow.received),
          charged(env.attentive() - flow.heard, 0)};
}

}  // namespace

Patience Grants::PatienceWith(const ReceiveFlow& flow) {
  return {flow.receiver.peer().round_trip(), flow.lapses, flow.evictions};
}

// Brings the sums and the lists into line with the flow's state.
void Grants::Recount(ReceiveFlow& flow) {
  const ReceiveFlow::Counted before = flow.counted;
  const size_t lease = flow.leased ? flow.credit.left() : 0;
  const size_t rest =
      flow.partial != nullptr && !flow.stale ? flow.partial->size() - flow.received : 0;
  const bool active = flow.leased || flow.claimed || flow.partial != nullptr;
  const bool in_line = flow.wait == Wait::kInLine || flow.wait == Wait::kPaced;
  const bool contends = in_line || flow.leased || rest != 0;
  const ReceiveFlow::Counted after{
      .promised = static_cast<uint32_t>(Less(lease, flow.claimed ? flow.need : 0)),
      .under_way = flow.speed == Speed::kQuick
                       ? 0
                       : static_cast<uint32_t>(std::min(
                             rest + std::min<size_t>(lease, flow.backlog), Pace::kMostPerFlow)),
      .large = flow.need > kLargeNeed,
      .waits = flow.wait != Wait::kNowhere,
      .in_line = in_line,
      .contends = contends,
      .paced = contends && flow.speed != Speed::kQuick,
      .slow = flow.speed == Speed::kSlow && (rest != 0 || (flow.claimed && flow.need > kMinTurn)),
      .hurried = flow.speed == Speed::kQuick && in_line && flow.stopped && flow.need > kLargeNeed,
      .active = active,
      .held = flow.stopped && !active};
  flow.counted = after;

  promised_[before.large] -= before.promised;
  promised_[after.large] += after.promised;
  under_way_[before.large] -= before.under_way;
  under_way_[after.large] += after.under_way;
  contenders_[before.large] -= before.contends;
  contenders_[after.large] += after.contends;
  paced_contenders_ = paced_contenders_ - before.paced + after.paced;
  in_line_ = in_line_ - before.in_line + after.in_line;
  short_of_room_ &= contended();
  slow_ = slow_ - before.slow + after.slow;
  hurried_ = hurried_ - before.hurried + after.hurried;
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
  if (flow.speed != Speed::kQuick) pace_.OnPart(bytes, env().now);
  if (!flow.claimed) flow.heard = env().attentive();
}

void Grants::OnPartialGrown(ReceiveFlow& flow, size_t bytes) {
  if (flow.speed != Speed::kQuick) pace_.OnArrived(bytes, env().now);
  flow.heard = env().attentive();
  if (flow.stale || flow.partial->size() - flow.received < Pace::kMostPerFlow) {
    flow.stale = false;
    Recount(flow);
  }
}

Body* Grants::TakePartial(ReceiveFlow& flow) {
  if (flow.received == flow.partial->size()) {
    // A large message takes a few passes however quick its path is. A smaller one may too, so
    // that does not disprove what is known.
    const bool proven = flow.speed == Speed::kQuick && !flow.on_trial;
    const Duration passes = flow.counted.large || proven ? 4 * env().batch_time : Duration();
    flow.speed = SpeedOf(flow, env().attentive() - flow.since - passes);
    flow.evictions = 0;
    flow.on_trial = false;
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
  flow.speed = flow.speed == Speed::kQuick && !flow.on_trial ? Speed::kMiddling : Speed::kSlow;
  if (flow.evictions < Patience::kMostEvictions) ++flow.evictions;
  Release(flow);
}

void Grants::Review() {
  LeaveHeap();
  const Time now = env().attentive();
  // A quick path may hide among those that arrived together with slow ones. While there is room,
  // the pace finds that out by itself.
  for (const Turns<ReceiveFlow>& line : paced_) {
    ReceiveFlow* flow = MayBeTried(line.front()) ? line.front() : line.first_fresh();
    if (!MayBeTried(flow) || Fits(*flow, Reassess()) || !pace_.TakeLateTry(env().now)) continue;
    Try(*flow);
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
      // A sender that waits for its own budget shows nothing about its path.
      if (flow.claimed && flow.tentative) {
        if (flow.on_trial && flow.speed == Speed::kQuick) flow.speed = Speed::kUnknown;
        flow.overdue = true;
      } else if (flow.claimed) {
        flow.speed = flow.lapses != 0 ? Speed::kSlow : Speed::kMiddling;
        if (flow.lapses < Patience::kMostLapses) ++flow.lapses;
      }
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
    const bool for_quicker = first->speed == Speed::kQuick || hurried_ != 0;
    const double lateness = patience.Lateness(ProgressOf(flow, env()), for_quicker);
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
