#ifndef NEAP_CORE_FLOW_RECEIVE_FLOW_H_
#define NEAP_CORE_FLOW_RECEIVE_FLOW_H_

#include <cstddef>
#include <cstdint>

#include "core/base/list.h"
#include "core/flow/credit.h"
#include "core/flow/turns.h"
#include "core/memory/body.h"
#include "core/memory/slab.h"
#include "core/wire/wire.h"

namespace neap::core {

class Grants;
class Receiver;

// The receiving end of a flow. Its Receiver owns it. Every idle peer has one, so it is packed.
struct ReceiveFlow : SlabObject, Turn {
  // What the sender has yet to be told, in rising urgency.
  enum class Owed : uint8_t { kNothing, kLazyAck, kAck, kStatus };
  // Where it waits for credit. A parked flow waits for something of its own before it joins a line.
  enum class Wait : uint8_t { kNowhere, kInLine, kPaced, kParked };
  // What its last turn or large message has shown of its path.
  enum class Speed : uint8_t { kUnknown, kQuick, kMiddling, kSlow };
  // What its port's sums include of it.
  struct Counted {
    uint32_t promised = 0;
    uint32_t under_way : 23 = 0;
    uint32_t large : 1 = 0;  // It is counted, and waits, with the flows of large messages.
    uint32_t waits : 1 = 0;
    uint32_t in_line : 1 = 0;
    uint32_t contends : 1 = 0;
    uint32_t paced : 1 = 0;  // It contends, and its path has not proven quick.
    uint32_t slow : 1 = 0;
    uint32_t hurried : 1 = 0;
    uint32_t active : 1 = 0;  // Its hook is in the port's list.
    uint32_t held : 1 = 0;    // Its hook is in the node's list of held flows.
  };

  ReceiveFlow(Receiver& owner, FlowId flow_id, uint64_t first, size_t first_allowance)
      : id(flow_id), receiver(owner), expected(first), credit(first_allowance) {}

  const FlowId id;
  Receiver& receiver;
  uint64_t expected;
  Body* partial = nullptr;  // Message `expected`, of which `received` bytes have come.
  uint32_t received = 0;
  // The `rejected` messages from `expected` on will never be delivered. They stay so, and all
  // behind them is dropped, until the sender skips them: thus no ack can cover a rejection.
  uint32_t rejected = 0;
  Verdict verdict = Verdict::kNone;
  Owed owed = Owed::kNothing;
  bool resend : 1 = false;     // The next status says that data was dropped.
  bool asked : 1 = false;      // And that it answers a WantFrame.
  bool doomed : 1 = false;     // That was for a message of weight `need` that would be rejected.
  bool tentative : 1 = false;  // As its last WantFrame said.
  bool retired : 1 = false;    // It goes once its sender has been told so.

  // The rest is its port's Grants' to change.
  bool stopped : 1 = false;   // Its sender cannot go on without a grant.
  bool refused : 1 = false;   // It is stopped, and all that still comes is dropped.
  bool leased : 1 = false;    // Its credit is more than a first allowance, and lapses.
  bool claimed : 1 = false;   // `need_cost` is set aside for its next message.
  bool stale : 1 = false;     // Its partial message has stopped coming.
  bool limited : 1 = false;   // A sender without credit has been given an allowance.
  bool on_trial : 1 = false;  // It was taken for quick, and has yet to bring a large message whole.
  bool overdue : 1 = false;   // A grant for a send that was blocked has lapsed.
  Wait wait : 2 = Wait::kNowhere;
  Speed speed : 2 = Speed::kUnknown;
  uint8_t lapses : 2 = 0;     // Each makes the port more patient with its next grant.
  uint8_t evictions : 4 = 0;  // Likewise, with its next try at a large message.
  ReceiveCredit credit;
  uint32_t backlog = 0;  // As its sender has last stated it.
  // Of its next message if it is stopped or has a claim. Otherwise the weight is that of the last.
  uint32_t need = 0;
  uint32_t need_cost = 0;
  Counted counted;
  Grants* grants = nullptr;  // Set while its port counts it, or it waits there.
  Time heard;  // On the attentive clock: when bytes last came, or credit was last granted.
  // On that clock too, when its partial message or else its turn began. But while it is held, when
  // that began, on the real clock.
  Time since;

  Hook<ReceiveFlow> port_hook{this};
  Hook<ReceiveFlow> owed_hook{this};
};

static_assert(sizeof(ReceiveFlow) <= 192, "every idle peer pays for one");

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_RECEIVE_FLOW_H_
