// What makes a datagram part of a call: an Envelope at the end of its header. docs/wire.md
// describes it for readers without the source.
#ifndef NEAP_CORE_CALLS_ENVELOPE_H_
#define NEAP_CORE_CALLS_ENVELOPE_H_

#include <cstdint>
#include <cstring>

#include "core/base/base.h"

namespace neap::core::calls {

enum class Kind : uint8_t {
  // From the client.
  kRequest = 1,
  kCancel = 2,
  // From the server.
  kReply = 3,
  kError = 4,
  kUnanswered = 5,  // The application had the request, and dropped it.
  kExpired = 6,     // The application never saw it.
  kGoAway = 7,      // It is about no call: the port drains.
};

struct Envelope {
  static constexpr uint16_t kMagic = 0xca11;
  static constexpr uint32_t kNoLimit = UINT32_MAX;
  enum Flags : uint8_t {
    kHasBulk = 1,     // A Bulk stands before the envelope.
    kResetClock = 2,  // What the server has learnt of the client's clock is wrong.
  };

  // False if the message has none.
  bool ReadFrom(const neap_event& message) {
    if (message.header_size < sizeof *this) return false;
    std::memcpy(this,
                static_cast<const std::byte*>(message.header) + message.header_size - sizeof *this,
                sizeof *this);
    return magic == kMagic && message.header_size >= size() &&
           message.header_size - size() <= NEAP_MAX_CALL_HEADER;
  }
  // How much of the header is not the application's.
  inline uint32_t size() const;

  uint64_t id = 0;  // Of one attempt at a call.
  // These three only in a request. The times are microseconds, and the first wraps.
  uint32_t max_reply_size = 0;
  uint32_t client_time = 0;
  uint32_t time_left = 0;  // From then on.
  Kind kind{};
  uint8_t flags = 0;
  uint16_t magic = kMagic;
};
static_assert(sizeof(Envelope) == 24);

struct Bulk {
  neap_cookie cookie{};
  uint64_t size = 0;
};
static_assert(NEAP_MAX_CALL_HEADER + sizeof(Bulk) + sizeof(Envelope) == NEAP_MAX_HEADER);

uint32_t Envelope::size() const {
  return sizeof *this + ((flags & kHasBulk) != 0 ? sizeof(Bulk) : 0);
}

constexpr uint32_t WrappedMicros(Time time) { return static_cast<uint32_t>(NanosOf(time) / 1000); }

// What a call sets aside for its reply, at both ends. An error always fits.
constexpr size_t RoomFor(size_t max_reply_size) {
  constexpr size_t kRecords = 512;
  return (max_reply_size > NEAP_MAX_ERROR ? max_reply_size : size_t{NEAP_MAX_ERROR}) + kRecords;
}

// As neap_status_class(), which the core cannot see.
constexpr bool WouldBlock(neap_status status) {
  return status > NEAP_OK && status < NEAP_NO_MEMORY;
}

// What is wrong with the application's header, or null.
constexpr const char* MistakeInHeader(const void* header, size_t size) {
  if (size > NEAP_MAX_CALL_HEADER) {
    return "`options->header_size` is above NEAP_MAX_CALL_HEADER (192); move the rest into the "
           "payload";
  }
  return header == nullptr && size != 0
             ? "`options->header` is NULL; point it at the header, or set `header_size` to 0"
             : nullptr;
}

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_ENVELOPE_H_
