// Both sides of a connection's one-sided transfers, and the frames that they share. A connection
// has none until either end first uses them. Owner thread only.
#ifndef NEAP_CORE_ONE_SIDED_ONE_SIDED_H_
#define NEAP_CORE_ONE_SIDED_ONE_SIDED_H_

#include "core/one_sided/exposures.h"
#include "core/one_sided/transfers.h"

namespace neap::core {

class OneSided : public SlabObject {
 public:
  // What all the connections of a node share for it.
  struct Shared {
    Env& env;
    Batch& batch;
    const Random& random;
    ExposureIndex index;
  };

  // All must outlive it.
  OneSided(Shared& shared, PeerState& peer, Sender& sender)
      : exposures(shared.env, shared.random, shared.index, peer),
        transfers(shared.env, shared.batch, peer, sender) {}

  // Any frame but a fragment. Its length has been checked.
  void OnFrame(const FrameHeader& header, Segments payload);
  Body* Target(const TransferFragment& fragment) {
    return fragment.write ? exposures.Target(fragment) : transfers.Target(fragment);
  }
  void OnPlaced(const TransferFragment& fragment);
  void OnNewLink() {
    exposures.OnNewLink();
    transfers.OnNewLink();
  }

  // Adds its own frames and the sender's. False if the builder is full before all are added.
  bool Build(FrameBuilder& builder, Sender& sender, OwedAcks& acks);
  void OnTaken(const OutFrame& frame, Sender& sender);
  void OnBulkMessageTaken() { messages_first_ = false; }

  Exposures exposures;
  Transfers transfers;

 private:
  bool BuildData(FrameBuilder& builder);

  // Messages take turns with transfers, and the reads served with the writes made.
  bool messages_first_ = false;
  bool reads_first_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ONE_SIDED_ONE_SIDED_H_
