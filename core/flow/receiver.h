// The receiving half of a connection: it admits each message once and in order, or says why not.
// Owner thread only.
#ifndef NEAP_CORE_FLOW_RECEIVER_H_
#define NEAP_CORE_FLOW_RECEIVER_H_

#include <cstdint>

#include "core/flow/batch.h"
#include "core/flow/env.h"
#include "core/flow/flow_list.h"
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
    Ports& ports;
    PortZero& port_zero;
  };

  // Both must outlive it.
  Receiver(Shared& shared, PeerState& peer) : shared_(shared), peer_(peer) {}
  ~Receiver() { Stop(); }

  // Finds the flow, or makes it. If there can be no more, it closes the link and returns null.
  ReceiveFlow* FlowFor(FlowId id);

  // Each of these closes the link if the frame is malformed.
  void OnPacked(ReceiveFlow& flow, const PackedFrame& frame, Segments payload);
  void OnBegin(ReceiveFlow& flow, const BeginFrame& frame, Segments header);
  void OnSkip(ReceiveFlow& flow, const SkipFrame& frame);
  // The transport had no memory for the frame that starts these messages.
  void OnLost(ReceiveFlow& flow, uint64_t first, uint32_t count);
  // Returns the body that the fragment is to be written to, or null if it is not wanted. Bytes that
  // it would overwrite no longer count as received, since its checksum is not known yet.
  Body* StartFragment(const FragmentFrame& fragment);
  void OnPlaced(ReceiveFlow& flow, const FragmentFrame& fragment);

  void Owe(ReceiveFlow& flow, ReceiveFlow::Owed owed);
  // Ends the flow's hold, and tells its sender.
  void Resume(ReceiveFlow& flow, uint32_t allowance);
  void RestateAll();

  template <typename Visit>
  void ForEachFlow(Visit&& visit) {
    flows_.ForEach(visit);
  }
  bool owes_nothing() const { return owed_.empty(); }

  // A write is built from the statuses, then data on which acks ride, and then the acks left over.
  // These return false if the builder is full before all are added.
  bool BuildStatuses(FrameBuilder& builder);
  OwedAcks owed_acks() const { return OwedAcks(owed_); }
  // Lazy acks are added only with `lazy_too`.
  static bool BuildAcks(OwedAcks& acks, FrameBuilder& builder, bool lazy_too);
  // The link has taken a frame with the flow's ack or status.
  static void OnTold(ReceiveFlow& flow);

  // Takes memory back from messages that have stopped coming. Returns when to look again.
  Time Expire();
  // Frees every partial message and grant: nothing is delivered from now on.
  void Stop();

 private:
  Env& env() const { return shared_.env; }
  Verdict Judge(const Port* port, size_t payload_size) const;
  bool Admit(ReceiveFlow& flow, Port* port, uint64_t sequence, const RecordHeader& record);
  void Reject(ReceiveFlow& flow, Verdict verdict);
  void RefuseInShortage(ReceiveFlow& flow, Port& port, size_t claim);
  uint32_t ReportInPlace(const ReceiveFlow& flow, Port& port, RecordReader& reader, uint32_t count);
  bool TakeSlowly(ReceiveFlow& flow, Port* port, uint64_t sequence, RecordReader& reader);
  void Advance(ReceiveFlow& flow, uint32_t count);
  void AckLargeMessage(const ReceiveFlow& flow);
  void DropPartial(ReceiveFlow& flow);
  void RestartStallTimer(ReceiveFlow& flow);
  static void AddStatus(ReceiveFlow& flow, FrameBuilder& builder);

  Shared& shared_;
  PeerState& peer_;
  FlowList<ReceiveFlow> flows_;
  List<ReceiveFlow> owed_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_RECEIVER_H_
