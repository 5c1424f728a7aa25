#include "core/engine/arguments.h"

#include <algorithm>

namespace neap::core {
namespace {

const void* EndOf(Segment bytes) { return static_cast<const std::byte*>(bytes.data) + bytes.size; }

}  // namespace

const char* MistakeIn(const neap_send_options& options) {
  if ((options.flags & ~(NEAP_SEND_REPORT | NEAP_SEND_BORROW | NEAP_SEND_HAND_OVER)) != 0) {
    return "`options->flags` has a bit that this release does not know; zero the struct, and use "
           "only the NEAP_SEND_ flags";
  }
  if ((options.flags & NEAP_SEND_BORROW) != 0 && (options.flags & NEAP_SEND_HAND_OVER) != 0)
    return "`options->flags` both lends the payload and hands it over; choose one";
  if (options.deadline_ns < 0) return "`options->deadline_ns` is negative; for none, pass 0";
  if (options.header_size > NEAP_MAX_HEADER) {
    return "`options->header_size` is above NEAP_MAX_HEADER (256); move the rest into the payload";
  }
  if (options.header == nullptr && options.header_size != 0) {
    return "`options->header` is NULL; point it at the header, or set `header_size` to 0";
  }
  return nullptr;
}

const char* MistakeIn(const neap_transfer_options& options, size_t size) {
  if (size == 0) return "the segments hold no bytes; a read or a write moves at least one";
  if ((options.flags & ~NEAP_TRANSFER_ATTACH) != 0) {
    return "`options->flags` has a bit that this release does not know; zero the struct, and use "
           "only NEAP_TRANSFER_ATTACH";
  }
  if (options.flags != 0 && options.payload == nullptr && options.segment_count != 0) {
    return "`options->payload` is NULL; point it at the segments, or set `segment_count` to 0";
  }
  return nullptr;
}

const char* MistakeInRange(Segment range) {
  if (range.data == nullptr) return "`data` is NULL; pass the address of the bytes";
  if (range.size == 0) return "`size` is 0; pass the number of bytes";
  if (!IsRange(range)) return "`size` runs past the end of memory; check that it is not negative";
  return nullptr;
}

const char* MistakeInExposure(Segment range, uint32_t flags, Segment buffer) {
  constexpr uint32_t kRights = NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE;
  if (const char* mistake = MistakeInRange(range)) return mistake;
  if ((flags & ~(kRights | NEAP_EXPOSE_ONCE)) != 0) {
    return "`flags` has a bit that this release does not know; use only the NEAP_EXPOSE_ flags";
  }
  if ((flags & kRights) == 0) {
    return "`flags` allows nothing; add NEAP_EXPOSE_READ, NEAP_EXPOSE_WRITE or both";
  }
  // Other buffers and messages lie behind it.
  if (buffer.size != 0 && EndOf(range) > EndOf(buffer)) {
    return "`size` runs past the end of the buffer that `data` lies in; expose less";
  }
  return nullptr;
}

const char* OddityOfDeadline(Time deadline, Time opened, Time now) {
  if (deadline < std::max(opened, now - std::chrono::minutes(1))) {
    return "`options->deadline_ns` is long past, so this fails at once; it is a moment and not a "
           "duration, so add the time of CLOCK_MONOTONIC";
  }
  // Those near the end of the range stand for "never".
  if (deadline - now > std::chrono::years(30) && NanosOf(deadline) < INT64_MAX / 2) {
    return "`options->deadline_ns` is decades away; take it from CLOCK_MONOTONIC, and not from the "
           "time of day";
  }
  return nullptr;
}

}  // namespace neap::core
