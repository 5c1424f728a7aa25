// Both sides of a connection's one-sided transfers, and the frames that they share. A connection
// has none until either end first uses them. Owner thread only.
#ifndef NEAP_CORE_ONE_SIDED_H_
#define NEAP_CORE_ONE_SIDED_H_

#include "core/exposures.h"
#include "core/transfers.h"

namespace neap::core {

class OneSided : public SlabObject {
 public:
  OneSided(Context& context, Connection& connection)
      : exposures(context, connection), transfers(context, connection) {}

  static bool Owns(const FrameHeader& header) {
    return header.type == FrameType::kFragment
               ? (header.flags & (kOfWrite | kOfRead)) != 0
               : header.type >= FrameType::kAsk && header.type <= FrameType::kFinish;
  }

  // Any frame but a fragment. Its length has been checked.
  void OnFrame(const FrameHeader& header, Segments payload);
  Body* Target(const FrameHeader& header) {
    return (header.flags & kOfWrite) != 0 ? exposures.Target(header) : transfers.Target(header);
  }
  void OnPlaced(const FrameHeader& header) {
    (header.flags & kOfWrite) != 0 ? exposures.OnPlaced(header) : transfers.OnPlaced(header);
  }
  void OnNewLink() {
    exposures.OnNewLink();
    transfers.OnNewLink();
  }

  // Adds its own frames and the sender's. False if the builder is full before all are added.
  bool Build(FrameBuilder& builder, Sender& sender, List<ReceiveFlow>::Iterator& acks);
  void OnTaken(const OutFrame& frame, Sender& sender);
  void OnBulkMessageTaken() { messages_first_ = false; }

  Exposures exposures;
  Transfers transfers;

 private:
  bool BuildData(FrameBuilder& builder);

  // Whoever went last goes second.
  bool messages_first_ = false;
  bool reads_first_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ONE_SIDED_H_
