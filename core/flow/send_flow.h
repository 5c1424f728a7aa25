#ifndef NEAP_CORE_FLOW_SEND_FLOW_H_
#define NEAP_CORE_FLOW_SEND_FLOW_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/list.h"
#include "core/flow/send_queue.h"

namespace neap::core {

// The sending end of a flow. Its Sender owns it.
//
// In sequence numbers: queue.head() <= queue.end_sequence(), and acked <= transmitted. The head may
// lie before `acked`, until the next report, or beyond it, where messages were given up.
struct SendFlow : SlabObject {
  SendFlow(FlowId flow_id, uint64_t first)
      : id(flow_id), queue(first), cursor{.announced = first}, acked(first), transmitted(first) {}

  std::unique_ptr<SendFlow> next;
  const FlowId id;
  bool paused = false;
  bool refused = false;
  uint32_t allowance = 0;  // The receiver's limit on the weight in flight; 0 for none.

  // The one message whose ack is being timed, if any, by the low bits of its number.
  uint32_t timed = 0;
  Time timed_since = kNever;

  SendQueue queue;
  Cursor cursor;
  uint64_t acked;          // The receiver has passed all before this.
  uint64_t transmitted;    // The first message of which no link has carried any part.
  size_t unreported = 0;   // How many entries have Entry::kUnreported.
  Time deadline = kNever;  // No entry has an earlier one.
  // Set while the first entry is acknowledged and the link still holds its borrowed buffer.
  Time let_go_by = kNever;

  Hook<SendFlow> active_hook{this};
  Hook<SendFlow> report_hook{this};
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SEND_FLOW_H_
