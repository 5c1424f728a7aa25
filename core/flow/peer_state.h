// All that the parts of a connection may know of it: who the peer is, whether the connection is
// closing, and how to ask for a turn in a pass. No call here runs any other part, so a caller finds
// its own state as it left it.
//
// Ownership: it is the base of the Connection, and so outlives the parts.
// Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_PEER_STATE_H_
#define NEAP_CORE_FLOW_PEER_STATE_H_

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "core/base/list.h"
#include "core/flow/scheduler.h"
#include "core/link/link.h"

namespace neap::core {

// Why this end closes a link. It decides what is counted and logged.
enum class LinkFault : uint8_t {
  kNone,
  kViolation,  // The peer has broken the protocol.
  kNoMemory,
};

class PeerState : private HeapNode {
 public:
  // A connection only ever moves down this list, and may skip to the end.
  enum class Phase : uint8_t {
    kLive,
    kFlushing,  // It takes no new messages, and waits for the outcomes of those that it has.
    kLeaving,   // Its goodbye is due or sent.
    kEnded,
  };

  neap_peer handle() const { return handle_; }
  const Key* key() const { return key_; }  // The one that both ends proved on the latest link.
  // As this end has told the peer. A reload cannot take it back.
  uint32_t max_flows() const { return max_flows_; }
  // Whether both ends have credit and retire flows. False until a link has said.
  bool has_credit() const { return has_credit_; }
  // The least that has been seen on the latest link, but at most a quarter of a second.
  Duration round_trip() const { return round_trip_ms_ * kMillisecond; }
  void OnRoundTrip(Duration sample) {
    round_trip_ms_ = static_cast<uint8_t>(std::min(sample, round_trip()) / kMillisecond);
  }
  Phase phase() const { return phase_; }
  bool closing() const { return phase_ != Phase::kLive; }
  bool ended() const { return phase_ == Phase::kEnded; }

  void RequestFlush() { scheduler_.to_flush_.PushBack(flush_hook_); }
  void RequestReport() {
    RequestLateReport();
    scheduler_.reports_due_ = true;
  }
  // For a report that makes no event. A brief pass leaves it to the next full one.
  void RequestLateReport() { scheduler_.to_report_.PushBack(report_hook_); }
  // The connection's timer fires no later than this. It may fire earlier, so a part that it wakes
  // has to look at the time, and ask again.
  void Schedule(Time when) {
    if (NanosOf(when) < heap_key() || !in_heap()) SetTimer(when);
  }

  // A prompt flush comes before the application sees the batch, so nothing can ride on a reply.
  void RequestPromptFlush() {
    flush_hook_.Unlink();
    scheduler_.prompt_.PushBack(flush_hook_);
    ++scheduler_.prompt_requests_;
  }
  // The same, unless the pass has many already.
  void OfferPromptFlush() {
    if (scheduler_.prompt_requests_ < Scheduler::kMostPromptOffers) RequestPromptFlush();
  }
  // A lazy ack waits a moment for a data frame to ride on.
  void RequestLazyAck() { scheduler_.AddLazyAck(lazy_hook_); }
  void OnLazyAcksDue() {
    lazy_acks_due_ = true;
    RequestFlush();
  }
  bool lazy_acks_due() const { return lazy_acks_due_; }
  void OnNoAcksOwed() {
    lazy_hook_.Unlink();
    lazy_acks_due_ = false;
  }

  // Data has got through, so the next redial need not back off.
  void NoteProgress() { progressed_ = true; }
  bool TakeProgress() { return std::exchange(progressed_, false); }

  // More than that: bytes that this end has sent are known to have arrived.
  void NoteDelivery() { progressed_ = delivered_ = true; }

  // The peer is reported down only after its messages that wait on ports.
  void OnMessageQueued() { ++queued_messages_; }
  void OnMessageDequeued() {
    if (--queued_messages_ == 0 && ended()) RequestReport();
  }

  // Stops the link at once, if there is one: afterwards it touches no body and no exposed range.
  // No message is lost. The connection deals with the loss later in the pass; see Teardown.
  virtual void CloseLink(LinkFault fault, std::string_view cause) = 0;
  void OnViolation(std::string_view cause) { CloseLink(LinkFault::kViolation, cause); }
  void CloseLinkForMemory(std::string_view purpose) { CloseLink(LinkFault::kNoMemory, purpose); }
  virtual bool linked() const = 0;
  // Asks the link to let go of a borrowed body. Returns whether nobody else holds it now.
  virtual bool TakeBack(const Body& body) = 0;
  // Null unless there is a link that can move bytes without frames.
  virtual DirectAccess* direct() const = 0;

 protected:
  PeerState(Scheduler& scheduler, neap_peer handle, uint32_t max_flows)
      : scheduler_(scheduler), handle_(handle), max_flows_(max_flows) {}
  ~PeerState() = default;

  void WithdrawFlush() { flush_hook_.Unlink(); }
  void set_key(const Key* key) { key_ = key; }
  void set_phase(Phase phase) { phase_ = phase; }
  bool has_queued_messages() const { return queued_messages_ != 0; }
  void set_has_credit(bool has_credit) { has_credit_ = has_credit; }
  void ForgetRoundTrip() { round_trip_ms_ = UINT8_MAX; }
  bool TakeDelivery() { return std::exchange(delivered_, false); }
  void ClearTimer() { LeaveHeap(); }

 private:
  friend class Scheduler;

  [[gnu::noinline]] void SetTimer(Time when) {
    if (when != kNever && !ended()) scheduler_.timers_.Push(*this, NanosOf(when));
  }

  Scheduler& scheduler_;
  const neap_peer handle_;
  const Key* key_ = nullptr;
  Hook<PeerState> flush_hook_{this};
  Hook<PeerState> report_hook_{this};
  Hook<PeerState> lazy_hook_{this};
  uint32_t queued_messages_ = 0;
  const uint32_t max_flows_;
  Phase phase_ = Phase::kLive;
  bool lazy_acks_due_ = false;
  bool progressed_ = false;
  bool delivered_ = false;
  bool has_credit_ = false;
  uint8_t round_trip_ms_ = 0;
};

inline PeerState* Scheduler::FirstTimerDue() const {
  return env_.now < first_timer() ? nullptr : static_cast<PeerState*>(timers_.top());
}

class Receiver;

class PeerDirectory {
 public:
  virtual Receiver* FindReceiver(neap_peer handle) const = 0;  // Null if there is none.

 protected:
  ~PeerDirectory() = default;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PEER_STATE_H_
