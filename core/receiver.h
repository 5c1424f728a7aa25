// The receiving half of a connection: it admits each message once and in order, or says why not.
// Owner thread only.
#ifndef NEAP_CORE_RECEIVER_H_
#define NEAP_CORE_RECEIVER_H_

#include <cstdint>

#include "core/context.h"
#include "core/flow_list.h"
#include "core/receive_flow.h"
#include "core/record_reader.h"
#include "core/wire/wire.h"

namespace neap::core {

class Receiver {
 public:
  Receiver(Context& context, Connection& connection) : context_(context), connection_(connection) {}
  ~Receiver() { Stop(); }

  // The flow that a data frame belongs to. Null, with the link dropped, if it cannot be made.
  ReceiveFlow* FlowFor(const FrameHeader& header);

  // Each of these drops the link if the frame is malformed.
  void OnPacked(ReceiveFlow& flow, const FrameHeader& header, Segments payload);
  void OnBegin(ReceiveFlow& flow, const FrameHeader& header, Segments payload);
  void OnSkip(ReceiveFlow& flow, const FrameHeader& header);
  // The transport had no memory for a packed frame or a begin.
  void OnLost(ReceiveFlow& flow, const FrameHeader& header);
  // Where the fragment belongs, or null if it is not the next one.
  Body* Target(const FrameHeader& header);
  void OnPlaced(ReceiveFlow& flow, const FrameHeader& header);

  void Owe(ReceiveFlow& flow, ReceiveFlow::Owed owed);
  // Ends the flow's hold, and tells its sender.
  void Resume(ReceiveFlow& flow, uint32_t allowance);
  void RestateAll();

  template <typename Visit>
  void ForEachFlow(Visit&& visit) {
    flows_.ForEach(visit);
  }
  bool owes_nothing() const { return owed_.empty(); }

  // Transmission. Start with a list of what is owed, which the others then work through.
  List<ReceiveFlow>::Iterator owed() const { return owed_.begin(); }
  // False if the builder is full before all are added.
  bool BuildStatuses(FrameBuilder& builder);
  // Lets the next plain ack ride on a data frame.
  void AttachAck(List<ReceiveFlow>::Iterator& next, FrameHeader& header, Receipt& receipt);
  // Adds the plain acks that found no ride. The lazy ones go only if `all`.
  bool BuildAcks(List<ReceiveFlow>::Iterator next, FrameBuilder& builder, bool all);
  static void OnTold(ReceiveFlow& flow);

  // Takes memory back from messages that have stopped coming. Returns when to look again.
  Time Expire();
  // Frees every partial message and grant: nothing is delivered from now on.
  void Stop();

 private:
  Verdict Judge(const Port* port, size_t payload_size) const;
  bool Admit(ReceiveFlow& flow, Port* port, uint64_t sequence, const RecordHeader& record);
  void Reject(ReceiveFlow& flow, Verdict verdict);
  void RefuseInShortage(ReceiveFlow& flow, Port& port, size_t claim);
  uint32_t ReportInPlace(Port& port, RecordReader& reader, uint32_t count);
  bool TakeSlowly(ReceiveFlow& flow, Port* port, uint64_t sequence, RecordReader& reader);
  void Advance(ReceiveFlow& flow, uint32_t count);
  void DropPartial(ReceiveFlow& flow);
  void NoteProgress(ReceiveFlow& flow);
  static void AddStatus(ReceiveFlow& flow, FrameBuilder& builder);

  Context& context_;
  Connection& connection_;
  FlowList<ReceiveFlow> flows_;
  List<ReceiveFlow> owed_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_RECEIVER_H_
