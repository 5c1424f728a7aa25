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
#include <string>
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

class PeerState {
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
  Phase phase() const { return phase_; }
  bool closing() const { return phase_ != Phase::kLive; }
  bool ended() const { return phase_ == Phase::kEnded; }

  void RequestFlush() { scheduler_.to_flush_.PushBack(flush_hook_); }
  void RequestReport() { scheduler_.to_report_.PushBack(report_hook_); }
  // The connection's timer fires no later than this. It may fire earlier, so a part that it wakes
  // has to look at the time, and ask again.
  void Schedule(Time when) {
    if (when < timer_ && !ended()) SetTimer(when);
  }

  // A prompt ack leaves before the application sees the message, and so cannot ride on a reply.
  void RequestPromptAck() { scheduler_.prompt_acks_.push_back(handle_); }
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

  // The peer is reported down only after its messages that wait on ports.
  void OnMessageQueued() { ++queued_messages_; }
  void OnMessageDequeued() {
    if (--queued_messages_ == 0 && ended()) RequestReport();
  }

  // Stops the link at once, if there is one: afterwards it touches no body and no exposed range.
  // No message is lost. The connection deals with the loss later in the pass; see Teardown.
  virtual void CloseLink(LinkFault fault, const std::string& cause) = 0;
  void OnViolation(const std::string& cause) { CloseLink(LinkFault::kViolation, cause); }
  void CloseLinkForMemory(const std::string& purpose) { CloseLink(LinkFault::kNoMemory, purpose); }
  // Null unless there is a link that can move bytes without frames.
  virtual DirectAccess* direct() const = 0;

 protected:
  PeerState(Scheduler& scheduler, neap_peer handle, uint32_t max_flows)
      : scheduler_(scheduler), handle_(handle), max_flows_(max_flows) {}
  ~PeerState() { ClearTimer(); }

  void set_key(const Key* key) { key_ = key; }
  void set_phase(Phase phase) { phase_ = phase; }
  bool has_queued_messages() const { return queued_messages_ != 0; }
  void ClearTimer() { SetTimer(kNever); }

 private:
  void SetTimer(Time when) { scheduler_.MoveTimer(handle_, std::exchange(timer_, when), when); }

  Scheduler& scheduler_;
  const neap_peer handle_;
  const Key* key_ = nullptr;
  Time timer_ = kNever;
  Hook<PeerState> flush_hook_{this};
  Hook<PeerState> report_hook_{this};
  Hook<PeerState> lazy_hook_{this};
  size_t queued_messages_ = 0;
  const uint32_t max_flows_;
  Phase phase_ = Phase::kLive;
  bool lazy_acks_due_ = false;
  bool progressed_ = false;
};

class PeerDirectory {
 public:
  virtual PeerState* FindPeer(neap_peer handle) const = 0;  // Null if there is none.

 protected:
  ~PeerDirectory() = default;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PEER_STATE_H_
