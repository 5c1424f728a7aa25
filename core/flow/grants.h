// One port's credit: which of its flows may send, and how much. docs/memory.md gives the rules.
//
//   first allowance --- its sender wants more ---> in line <---> parked
//         ^   |                                    ^     |
//         |   '--- it sends little: renewed        |     v  its turn comes, and there is room
//         '------------- unused, it lapses ------- leased
//                                         (half used: in line again)
//
// A flow whose message does not fit is refused, and waits in line like any other. Small and large
// messages have a line each, so that neither kind waits behind the other. A sender without credit
// is left alone while nobody waits. Otherwise it takes the same turns, and is told of them as
// allowances and pauses.
//
// Ownership: its port has it. It owns no flow, and a flow must be released before it goes.
// Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_GRANTS_H_
#define NEAP_CORE_FLOW_GRANTS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/base/heap.h"
#include "core/base/list.h"
#include "core/flow/env.h"
#include "core/flow/pace.h"
#include "core/flow/patience.h"
#include "core/flow/receive_flow.h"
#include "core/flow/shares.h"
#include "core/flow/turns.h"
#include "core/flow/waiting_list.h"

namespace neap::core {

class Holding;
struct Port;

class Grants final : public HeapNode, public AccountWatcher {
 public:
  // What all the ports of a node share. It has a port looked at only when something that its flows
  // wait for has changed.
  class Shared {
   public:
    explicit Shared(Env& env) : env_(env) {}

    bool has_work() const {
      return !changed_.empty() ||
             (!short_of_budget_.empty() && env_.memory.budget().reservable() > budget_seen_);
    }
    // Serves the ports that have work, as far as a pass can afford to.
    void Serve();
    Time NextTimer() const { return timers_.empty() ? kNever : TimeAt(timers_.top()->heap_key()); }
    void RunTimers();
    bool has_waiting_flows() const { return waiting_ != 0; }
    const ReceiveFlow* oldest_held() const { return held_.oldest(); }

   private:
    friend class Grants;

    Env& env_;
    List<Grants> changed_;
    List<Grants> short_of_budget_;
    size_t budget_seen_ = 0;  // The least that was free when one of those was looked at.
    Heap<Grants> timers_;
    size_t waiting_ = 0;  // In lines, or parked.
    WaitingList<ReceiveFlow> held_{env_.stats.held_flow_since};
  };

  Grants(Shared& shared, Port& port) : shared_(shared), port_(port) {}

  const Port& port() const { return port_; }
  // Looks at the port's memory, and wakes the parked flows if it has ceased to be congested.
  Shares Reassess();
  // Whether senders are held back until messages are released, as of the last look.
  bool full() const { return congested_ || short_of_room_; }
  size_t waiting_flows() const { return in_line_ + parked_count_; }

  // A frame of `bytes` has started `count` messages, whose weight has been spent.
  void OnStarted(ReceiveFlow& flow, size_t weight, size_t count, size_t bytes) {
    if (flow.speed != ReceiveFlow::Speed::kQuick) pace_.OnArrived(bytes, shared_.env_.now);
    // Frames that come before the claimed message are leftovers, and must not keep the claim alive.
    if (!flow.claimed) flow.heard = shared_.env_.attentive();
    if (flow.credit.low()) [[unlikely]]
      Refill(flow, weight, count);
  }
  // How much of the port's room the flow's next messages may take, if its credit does not cover
  // them.
  size_t RoomWithoutCredit(const ReceiveFlow& flow);
  void OnPart(ReceiveFlow& flow, size_t bytes);
  // The message for which memory was set aside has come.
  void Redeem(ReceiveFlow& flow);
  void OnWant(ReceiveFlow& flow, size_t need, size_t cost);
  void Refuse(ReceiveFlow& flow, size_t need, size_t cost);
  // Its sender has given up the message that it waited with.
  void OnSkip(ReceiveFlow& flow);

  // News of the flow's partial message. The last gives the caller its reference.
  void OnPartialBegun(ReceiveFlow& flow);
  void OnPartialGrown(ReceiveFlow& flow, size_t bytes);
  Body* TakePartial(ReceiveFlow& flow);
  void OnBodyMade(const Body& body) { large_held_ += body.cost > kLargeCost ? body.cost : 0; }

  // Looks at a parked flow again.
  void Wake(ReceiveFlow& flow);
  // The port's limits, its pause or its batch have changed.
  void OnChange() {
    if (waiting_flows() != 0) Rouse();
  }
  void WakeAll();
  // Forgets the flow, drops its partial message, and has its sender ask again for what it needs.
  void Release(ReceiveFlow& flow);
  void ReleaseWaiting();
  void ReleaseAll();

  void OnFreed(size_t cost) override;

 private:
  using Wait = ReceiveFlow::Wait;
  using Speed = ReceiveFlow::Speed;

  // How often leases are looked at, while flows wait in line and otherwise.
  static constexpr Duration kBusyReview = 25 * kMillisecond;
  static constexpr Duration kQuietReview = 500 * kMillisecond;
  // A message is large if it needs more than any first allowance.
  static constexpr size_t kLargeNeed = FirstAllowance(SIZE_MAX, 1);
  static constexpr size_t kLargeCost = kLargeNeed + 2 * kPageSize;

  static bool HasCredit(const ReceiveFlow& flow);
  static Holding* HoldingOf(const ReceiveFlow& flow);
  // Without the message that it is in the middle of, for which it has had its turn.
  static size_t HeldBy(const ReceiveFlow& flow);
  static bool Fits(const ReceiveFlow& flow, const Shares& shares, size_t spared = 0);
  // It waits with so little that it could have sent it unasked, and had its allowance renewed.
  static bool IsLight(const ReceiveFlow& flow) {
    return flow.stopped && flow.backlog <= kMinAllowance / 2;
  }
  static bool MayOvertake(const ReceiveFlow& flow);
  static Patience PatienceWith(const ReceiveFlow& flow);
  static void Tell(ReceiveFlow& flow);
  static void Try(ReceiveFlow& flow);

  Env& env() const { return shared_.env_; }
  bool contended() const { return in_line_ != 0; }
  void Rouse();

  // Lines.
  void Refill(ReceiveFlow& flow, size_t weight, size_t count);
  bool LeaveAlone(ReceiveFlow& flow, const Shares& shares);
  bool TryRenew(ReceiveFlow& flow, const Shares& shares);
  void Stop(ReceiveFlow& flow, size_t need, size_t cost);
  void Join(ReceiveFlow& flow);
  bool IsPaced(const ReceiveFlow& flow, bool large) const;
  void Enter(ReceiveFlow& flow, bool paced);
  void ChangeLine(ReceiveFlow& flow);
  bool MustPace(const ReceiveFlow& flow, const Shares& shares) const;
  ReceiveFlow* Front(bool large, const Shares& shares) const;
  void Await(ReceiveFlow& flow, bool was_stopped);
  bool MustPark(const ReceiveFlow& flow, const Shares& shares) const;
  void Park(ReceiveFlow& flow);
  void Unpark(ReceiveFlow& flow);

  // Serving them.
  size_t Serve(size_t most);
  bool TryGrant(ReceiveFlow& flow, const Shares& shares, bool saving);
  size_t WindowFor(const ReceiveFlow& flow, const Shares& shares) const;
  void Resume(ReceiveFlow& flow);
  void Sleep();

  // Leases and partial messages.
  void Recount(ReceiveFlow& flow);
  void Claim(ReceiveFlow& flow);
  void Unclaim(ReceiveFlow& flow);
  void EndLease(ReceiveFlow& flow);
  void Evict(ReceiveFlow& flow);
  void Review();
  void ReviewBy(Time when);

  Shared& shared_;
  Port& port_;
  std::array<Turns<ReceiveFlow>, 2> lines_;  // For small and for large messages.
  // Those that wait for the pace do so apart, or a flow on a quick path would wait behind them.
  std::array<Turns<ReceiveFlow>, 2> paced_;
  Heap<ReceiveFlow> parked_;
  List<ReceiveFlow> active_;  // With a lease or a partial message.
  Pace pace_;

  // Sums over flows, which Recount() keeps. The arrays go by line.
  std::array<size_t, 2> promised_{};    // Leased credit that no claim backs.
  std::array<size_t, 2> under_way_{};   // What counts against the pace.
  std::array<size_t, 2> contenders_{};  // Those in line, or sending on a lease.
  size_t paced_contenders_ = 0;
  size_t in_line_ = 0;
  size_t slow_ = 0;     // Flows that are known to be slow, and have memory for a large message.
  size_t hurried_ = 0;  // Flows that are taken for quick, and wait in line for such memory.

  size_t parked_count_ = 0;
  size_t receiving_ = 0;   // The cost of claims and partial messages.
  size_t large_held_ = 0;  // The cost of large messages, whole or partial.
  size_t large_claims_ = 0;
  // The bytes for each flow by which small messages are ahead of large ones.
  int64_t balance_ = 0;
  Time calm_from_;     // A while after a flow last had to wait.
  size_t widest_ = 0;  // The largest message that has been granted since the port became congested.
  bool congested_ = false;
  bool short_of_room_ = false;  // The first of a line does not fit.
  Hook<Grants> hook_{this};
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_GRANTS_H_
