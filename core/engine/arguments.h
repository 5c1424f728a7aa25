// What is wrong with the arguments of a call of neap.h. Each function returns a static text that
// names the argument and the fix, or null. Any thread.
#ifndef NEAP_CORE_ENGINE_ARGUMENTS_H_
#define NEAP_CORE_ENGINE_ARGUMENTS_H_

#include <cstdint>

#include "core/base/base.h"
#include "core/flow/send_queue.h"

namespace neap::core {

const char* MistakeIn(const neap_send_options& options);
// Its datagram is checked as a send. `size` is that of the local segments.
const char* MistakeIn(const neap_transfer_options& options, size_t size);
const char* MistakeInRange(Segment range);
// `buffer` is the one in which the range starts, or is empty.
const char* MistakeInExposure(Segment range, uint32_t flags, Segment buffer);

// Such a deadline is valid, but can hardly be meant. The node was opened at `opened`.
const char* OddityOfDeadline(Time deadline, Time opened, Time now);

// Whether a send may take the fast path: it is valid, has no flags and no deadline, and its payload
// is one segment that fits a queue entry.
[[gnu::always_inline]] inline bool IsPlain(const Segments& payload,
                                           const neap_send_options& options) {
  return Likely(options.flags == 0) && Likely(options.deadline_ns == 0) &&
         Likely(payload.size() == 1) && Likely(payload[0].data != nullptr) &&
         Likely(options.header_size <= (options.header != nullptr ? NEAP_MAX_HEADER : 0)) &&
         Likely(payload[0].size <= Entry::kMaxInline - options.header_size);
}

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_ARGUMENTS_H_
