#ifndef NEAP_CORE_FLOW_SEND_FLOW_H_
#define NEAP_CORE_FLOW_SEND_FLOW_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/base/list.h"
#include "core/flow/credit.h"
#include "core/flow/send_queue.h"

namespace neap::core {

// After how much weight a sender asks for an ack. One per quarter window keeps the flow moving, and
// costs the receiver next to nothing. A link with short writes asks more often, which keeps the
// queue in the cache.
constexpr size_t AckInterval(size_t window, size_t write_size) {
  return std::min(window / 4, std::max(2 * write_size, 128 * kKiB));
}

// The sending end of a flow. Its Sender owns it.
//
// In sequence numbers: queue.head() <= queue.end_sequence(), and acked <= transmitted. The head may
// lie before `acked`, until the next report, or beyond it, where messages were given up.
struct SendFlow : SlabObject {
  // Only an open flow transmits messages. The others may queue them.
  enum class Stage : uint8_t {
    kUnopened,  // The peer has as many flows as it takes, so this waits for one to be retired.
    kOpen,
    kRetireDue,  // It is being retired, and this link has yet to say so.
    kRetiring,   // The peer has yet to confirm that.
  };

  SendFlow(FlowId flow_id, uint64_t first)
      : id(flow_id),
        queue(first),
        cursor{.at = queue.head(), .announced = first},
        acked(first),
        transmitted(first) {}

  // The weight that has yet to be started on this link, from a cursor on.
  size_t BacklogAt(Cursor& at) const {
    return queue.WeightFrom(at.at) - (at.begun ? Weight(at.at.entry().size()) : 0);
  }
  // Whether it may have something to transmit.
  bool has_more() const {
    return cursor.announced != queue.end_sequence() ||
           (wants_credit && cursor.wanted != blocked_weight && !cursor.asking);
  }
  // A flow may queue this much whatever others have done.
  bool IsLightWith(size_t weight) const { return queue.weight() + weight <= 64 * kKiB; }
  bool retiring() const { return stage >= Stage::kRetireDue; }

  const FlowId id;
  Stage stage = Stage::kUnopened;
  // These six are from the receiver's latest status.
  bool paused = false;
  bool refused = false;
  bool leased : 1 = false;
  bool takes_blocks : 1 = false;
  uint32_t limit = 0;
  uint32_t received = 0;

  uint32_t blocked_weight = 0;  // Of a send that waits for it, or 0.
  uint16_t blocked_header = 0;  // The size of that send's header.
  bool wants_credit = false;    // That send waits for credit.
  bool leaving = false;         // It is being retired, and has not been used since.
  // The one message whose ack is being timed, if any, by the low bits of its number.
  uint32_t timed = 0;
  uint32_t credited = 0;  // The cost of the copies that were accepted on credit.
  Time timed_since = kNever;

  SendQueue queue;
  Cursor cursor;
  uint64_t acked;        // The receiver has passed all before this.
  uint64_t transmitted;  // The first message of which no link has carried any part.
  UnreportedEntries unreported;
  Time deadline = kNever;  // No entry has an earlier one.
  // Set while an outcome is due, and the link still holds its borrowed buffer.
  Time let_go_by = kNever;

  Hook<SendFlow> active_hook{this};  // For a turn on the link, or if unopened for a place.
  Hook<SendFlow> report_hook{this};
};

static_assert(sizeof(SendFlow) <= 256, "every idle peer pays for one");

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SEND_FLOW_H_
