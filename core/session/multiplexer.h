// Puts a connection's messages, acks, transfers and signals on one link, and takes them off again.
// It owns the parts that outlive links, and knows nothing of how links come and go.
//
// Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_MULTIPLEXER_H_
#define NEAP_CORE_SESSION_MULTIPLEXER_H_

#include <cstdint>
#include <memory>

#include "core/flow/receiver.h"
#include "core/flow/sender.h"
#include "core/one_sided/one_sided.h"

namespace neap::core {

class Multiplexer {
 public:
  // Frames that consist of their type. Each is a bit, and is sent once however often it is raised.
  enum class Signal : uint8_t { kSynced = 1, kProbe = 2, kProbeReply = 4, kGoodbye = 8 };

  // All must outlive it.
  Multiplexer(Sender::Shared& senders, Receiver::Shared& receivers, PeerState& peer)
      : sender_(senders, peer), receiver_(receivers, peer) {}

  PeerState& peer() const { return sender_.peer(); }
  Sender& sender() { return sender_; }
  Receiver& receiver() { return receiver_; }
  OneSided* one_sided() { return one_sided_.get(); }  // Null until either end has used it.
  OneSided* MakeOneSided(OneSided::Shared& shared);   // Null if there is no memory.
  // Whether the peer owes an answer to something that the application has started.
  bool busy() const {
    return !sender_.empty() || sender_.waiter_count() != 0 ||
           (one_sided_ && !one_sided_->transfers.empty());
  }

  // Frames from the link, whose headers and checksums the Channel has checked. LinkHandler explains
  // the calls.
  [[gnu::always_inline]] void OnPacked(const FrameHeader& header, Segments payload) {
    if (ReceiveFlow* flow = Acknowledge(header))
      receiver_.OnPacked(*flow, PackedFrame::From(header), payload);
  }
  void OnHandOver(const FrameHeader& header, Segments payload, BlockPtr block);
  void OnFlowFrame(const FrameHeader& header, Segments payload);  // Any other of a flow.
  Body* Target(const FrameHeader& header);
  void OnPlaced(const FrameHeader& header);
  void OnDropped(const FrameHeader& header);

  void Raise(Signal signal) {
    signals_ |= static_cast<uint8_t>(signal);
    peer().RequestFlush();
  }
  static bool IsSignal(FrameType type) {
    return type >= FrameType::kSynced && type <= FrameType::kGoodbye;
  }
  // Adds all that is due, but data only if the link is `synced`. Returns false if there is more
  // than the builder takes.
  bool Build(FrameBuilder& builder, bool synced);
  void OnTaken(const Receipt& receipt, const OutFrame& frame);
  // The same two steps for a synced link, where all that is due is one small message and perhaps an
  // ack. The first returns false if that is not so.
  [[gnu::always_inline]] bool BuildLone(LoneFrame& frame) {
    frame.acked = receiver_.lone_ack();
    if ((frame.acked == nullptr && !receiver_.owes_nothing()) || signals_ != 0 || one_sided_ ||
        peer().closing() || !sender_.BuildLone(frame)) {
      return false;
    }
    if (frame.acked != nullptr) frame.header.set_ack(frame.acked->id, frame.acked->expected);
    return true;
  }
  [[gnu::always_inline]] void OnLoneTaken(const LoneFrame& frame) {
    if (frame.acked != nullptr) receiver_.OnTold(*frame.acked);
    sender_.OnLoneTransmitted(frame);
  }

  // Has every flow and transfer restated, and then the peer told that they have been.
  void OnNewLink();
  // Adds outcomes. Returns false if the batch is full first.
  bool Report() { return (!one_sided_ || one_sided_->transfers.Report()) && sender_.Report(); }
  // Acts on the deadlines that have passed. Returns when to look again.
  Time Expire();
  bool Cancel(uint16_t port, uint64_t tag);

  // From now on nothing is delivered, and no blocked send is woken.
  void StopTaking();
  // Gives everything an outcome. `certain` says that the peer's acks are final.
  void GiveUpAll(neap_status cause, bool certain);

 private:
  [[gnu::always_inline]] inline ReceiveFlow* Acknowledge(const FrameHeader& header);

  Sender sender_;
  Receiver receiver_;
  std::unique_ptr<OneSided> one_sided_;
  uint8_t signals_ = 0;
};

// Does what every frame of a flow needs, whatever becomes of its payload: takes the ack that rides
// on it, and owes one for it. Returns the flow, or null if the frame is not acceptable.
ReceiveFlow* Multiplexer::Acknowledge(const FrameHeader& header) {
  if (Ack::IsOn(header) && !sender_.OnAck(Ack::From(header))) return nullptr;
  ReceiveFlow* flow = receiver_.FlowFor(header.flow());
  if (flow == nullptr) return nullptr;
  receiver_.Owe(*flow, WantsAck(header) ? ReceiveFlow::Owed::kAck : ReceiveFlow::Owed::kLazyAck);
  return flow;
}

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_MULTIPLEXER_H_
