// The receiving half of a connection: it admits each message once and in order, or says why not.
// Owner thread only.
#ifndef NEAP_CORE_FLOW_RECEIVER_H_
#define NEAP_CORE_FLOW_RECEIVER_H_

#include <cstdint>

#include "core/flow/batch.h"
#include "core/flow/env.h"
#include "core/flow/flow_table.h"
#include "core/flow/holding.h"
#include "core/flow/intake.h"
#include "core/flow/owed_acks.h"
#include "core/flow/peer_state.h"
#include "core/flow/ports.h"
#include "core/flow/receive_flow.h"
#include "core/flow/record_reader.h"

namespace neap::core {

// Takes the messages for port 0, which no application sees.
class PortZero {
 public:
  // The message is valid only during the call.
  virtual void OnMessage(PeerState& from, const neap_event& message, Lane lane) = 0;

 protected:
  ~PortZero() = default;
};

class Receiver {
 public:
  // What all the receivers of a node share.
  struct Shared {
    Env& env;
    Batch& batch;
    Intake& intake;
    Ports& ports;
    PortZero& port_zero;
  };

  // Both must outlive it.
  Receiver(Shared& shared, PeerState& peer) : shared_(shared), peer_(peer) {}
  ~Receiver() { Stop(); }

  PeerState& peer() const { return peer_; }

  // Finds the flow, or makes it. If there can be no more, it closes the link and returns null.
  ReceiveFlow* FlowFor(FlowId id) {
    ReceiveFlow* flow = flows_.FindRecent(id);
    return Likely(flow != nullptr) && Likely(!flow->retired) ? flow : FindOrMakeFlow(id);
  }
  ReceiveFlow* FindFlow(FlowId id) { return flows_.Find(id); }
  // How many of its flows compete for that port's credit, but at least one.
  size_t CountContenders(uint16_t port);

  Holding* FindHolding(uint16_t port) { return holdings_.Find({port, Lane::kBulk}); }
  // Null if there is no memory. The caller gives it something to hold, or destroys it.
  Holding* MakeHolding(Port& port);
  void Forget(Holding& holding) { holdings_.Erase(holding); }

  // Each of these closes the link if the frame is malformed.
  void OnPacked(ReceiveFlow& flow, const PackedFrame& frame, Segments payload);
  void OnBegin(ReceiveFlow& flow, const BeginFrame& frame, Segments header);
  void OnHandOver(ReceiveFlow& flow, const HandOverFrame& frame, Segments header, BlockPtr block);
  void OnSkip(ReceiveFlow& flow, const SkipFrame& frame);
  void OnWant(ReceiveFlow& flow, const WantFrame& frame);
  void OnRetire(ReceiveFlow& flow);
  // The transport had no memory for the frame that starts these messages.
  void OnLost(ReceiveFlow& flow, uint64_t first, uint32_t count, size_t weight);
  // Returns the body that the fragment is to be written to, or null if it is not wanted. Bytes that
  // it would overwrite no longer count as received, since its checksum is not known yet.
  Body* StartFragment(const FragmentFrame& fragment);
  void OnPlaced(ReceiveFlow& flow, const FragmentFrame& fragment);
  // Some more of a frame of that flow has come.
  void OnPart(FlowId id, size_t size);

  void Owe(ReceiveFlow& flow, ReceiveFlow::Owed owed) {
    if (owed <= flow.owed) return;
    flow.owed = owed;
    owed_.PushBack(flow.owed_hook);
    if (owed == ReceiveFlow::Owed::kLazyAck) {
      peer_.RequestLazyAck();
    } else {
      peer_.RequestFlush();
    }
  }
  void RestateAll();
  void OnNewLink();

  template <typename Visit>
  void ForEachFlow(Visit&& visit) {
    flows_.ForEach(visit);
  }
  bool has_flows() const { return flows_.size() != 0; }
  bool owes_nothing() const { return owed_.empty(); }

  // A write is built from the statuses, then data on which acks ride, and then the acks left over.
  // These return false if the builder is full before all are added.
  bool BuildStatuses(FrameBuilder& builder);
  OwedAcks owed_acks() const { return OwedAcks(owed_); }
  // Lazy acks are added only with `lazy_too`.
  static bool BuildAcks(OwedAcks& acks, FrameBuilder& builder, bool lazy_too);
  // The link has taken a frame with the flow's ack or status. That is the end of a retired flow.
  void OnTold(ReceiveFlow& flow) {
    if (flow.retired) [[unlikely]]
      return Retire(flow);
    flow.owed = ReceiveFlow::Owed::kNothing;
    flow.resend = flow.asked = flow.doomed = false;
    flow.owed_hook.Unlink();
  }
  // The flow whose ack is all that is owed, if there is such.
  ReceiveFlow* lone_ack() const {
    ReceiveFlow* flow = owed_.only();
    return flow != nullptr && flow->owed != ReceiveFlow::Owed::kStatus ? flow : nullptr;
  }

  // Frees every partial message and grant: nothing is delivered from now on.
  void Stop();
  // Ends every pause of this peer, so that its last messages can be reported.
  void UnpauseAll();

 private:
  // One frame's messages, as they are admitted.
  struct Arrival {
    ReceiveFlow& flow;
    Port* port;
    bool covered;  // By credit.
  };

  Env& env() const { return shared_.env; }
  ReceiveFlow* FindOrMakeFlow(FlowId id);
  void Retire(ReceiveFlow& flow);
  [[gnu::always_inline]] inline bool TryTakeLone(ReceiveFlow& flow, const PackedFrame& frame,
                                                 Segment bytes);
  [[gnu::noinline]] void TakePacked(ReceiveFlow& flow, const PackedFrame& frame, Segments payload);
  [[gnu::always_inline]] inline Verdict Judge(const Port* port, size_t payload_size) const;
  [[gnu::always_inline]] inline bool Spend(ReceiveFlow& flow, uint64_t first, size_t weight);
  [[gnu::always_inline]] inline bool MayReportInPlace(const Port& port);
  [[gnu::always_inline]] inline size_t RoomFor(const Arrival& arrival) const;
  bool Admit(const Arrival& arrival, uint64_t sequence, const RecordHeader& record);
  void Reject(ReceiveFlow& flow, Verdict verdict);
  void RefuseInShortage(ReceiveFlow& flow, Port& port, size_t header_size, size_t payload_size);
  uint32_t ReportInPlace(const Arrival& arrival, RecordReader& reader, uint32_t count);
  bool TakeSlowly(const Arrival& arrival, uint64_t sequence, RecordReader& reader);
  [[gnu::always_inline]] inline void Advance(ReceiveFlow& flow, uint32_t count);
  void AckLargeMessage(const ReceiveFlow& flow);
  void DropPartial(ReceiveFlow& flow);
  static void AddStatus(ReceiveFlow& flow, FrameBuilder& builder);

  Shared& shared_;
  PeerState& peer_;
  FlowTable<ReceiveFlow> flows_;
  FlowTable<Holding, Holding::Disown> holdings_;
  List<ReceiveFlow> owed_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_RECEIVER_H_
