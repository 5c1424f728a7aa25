#ifndef NEAP_CORE_FLOW_RECEIVE_FLOW_H_
#define NEAP_CORE_FLOW_RECEIVE_FLOW_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/list.h"
#include "core/memory/body.h"
#include "core/memory/slab.h"
#include "core/wire/wire.h"

namespace neap::core {

class Receiver;
struct Port;

// The receiving end of a flow. Its Receiver owns it.
struct ReceiveFlow : SlabObject {
  // Backpressure from its port. Unless this is kFree, the flow is in that port's paused_flows,
  // refused_flows or granted_flows.
  //
  //   kFree -- the port is at its high mark --> kPaused -- at its low mark --> kFree
  //   kFree, kPaused, kGranted -- a message does not fit --> kRefused
  //   kRefused -- its claim is set aside --> kGranted -- the message comes, or never does --> kFree
  enum class Hold : uint8_t {
    kFree,
    kPaused,   // The sender should stop; what still comes is taken if it fits.
    kRefused,  // All is dropped until `claim` bytes can be granted.
    kGranted,  // `claim` bytes are set aside for the message that was refused.
  };
  // What the sender has yet to be told, in rising urgency.
  enum class Owed : uint8_t { kNothing, kLazyAck, kAck, kStatus };

  ReceiveFlow(Receiver& owner, FlowId flow_id, uint64_t first)
      : receiver(owner), id(flow_id), expected(first) {}

  Receiver& receiver;
  std::unique_ptr<ReceiveFlow> next;
  const FlowId id;
  Hold hold = Hold::kFree;
  Owed owed = Owed::kNothing;
  bool resend = false;  // The next status says that data was dropped.

  // The `rejected` messages from `expected` on will never be delivered. They stay so, and all
  // behind them is dropped, until the sender skips them: thus no ack can cover a rejection.
  Verdict verdict = Verdict::kNone;
  uint32_t rejected = 0;
  uint32_t allowance = 0;  // The weight that the sender may have in flight; 0 for no limit.
  uint64_t expected;

  Body* partial = nullptr;  // Message `expected`, of which `received` bytes have come.
  uint32_t received = 0;
  uint32_t claim = 0;  // The cost of the message that was refused.
  Time progress_time;  // When the partial message last grew, or the grant was made.
  // When the partial message last gained a good share of its size, and how much it had then.
  Time milestone_time;
  uint32_t milestone_end = 0;

  Port* holder = nullptr;
  Hook<ReceiveFlow> hold_hook{this};
  Hook<ReceiveFlow> owed_hook{this};
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_RECEIVE_FLOW_H_
