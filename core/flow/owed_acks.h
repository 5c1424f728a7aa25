// Walks the flows that are owed a plain ack, while one write is built. Each ack rides on a data
// frame if there is one, and those left over get frames of their own. Owner thread only.
#ifndef NEAP_CORE_FLOW_OWED_ACKS_H_
#define NEAP_CORE_FLOW_OWED_ACKS_H_

#include "core/flow/frame_builder.h"
#include "core/flow/receive_flow.h"

namespace neap::core {

class OwedAcks {
 public:
  // The list must not change while this is in use.
  explicit OwedAcks(const List<ReceiveFlow>& owed) : next_(owed.begin()), end_(owed.end()) {}

  // Returns null once none is left. Flows that are owed a whole status are passed over.
  ReceiveFlow* Next() {
    while (next_ != end_) {
      ReceiveFlow& flow = *next_;
      ++next_;
      if (flow.owed != ReceiveFlow::Owed::kStatus) return &flow;
    }
    return nullptr;
  }

  void AttachNext(FrameHeader& header, Receipt& receipt) {
    receipt.acked = Next();
    if (receipt.acked != nullptr) header.set_ack(receipt.acked->id, receipt.acked->expected);
  }

 private:
  List<ReceiveFlow>::Iterator next_;
  const List<ReceiveFlow>::Iterator end_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_OWED_ACKS_H_
