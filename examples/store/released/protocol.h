// The first release's protocol, which this directory alone speaks. It has the requests and replies
// of ../protocol.h, but for kHello, as datagrams. Each request gets exactly one reply.
#ifndef NEAP_EXAMPLES_STORE_RELEASED_PROTOCOL_H_
#define NEAP_EXAMPLES_STORE_RELEASED_PROTOCOL_H_

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <type_traits>

#include "examples/store/protocol.h"
#include "neap.hpp"

namespace store::released {

inline constexpr uint16_t kClientPort = 4000;
inline constexpr uint16_t kReplicaPort = 4001;  // For both requests and replies between servers.

inline constexpr uint32_t kProtocolVersion = 1;

// Part of the memory that a client has exposed. It stands for a call's bulk.
struct Remote {
  neap::Cookie cookie{};
  uint32_t offset = 0;
  uint32_t size = 0;
};

// The header of every message, as it is on the wire.
struct Header {
  uint32_t version = kProtocolVersion;
  Kind kind = Kind::kOk;
  uint64_t id = 0;  // Comes back in the reply.
  uint64_t number = 0;
  Remote remote;
  uint64_t stream = 0;
  uint64_t ticket = 0;

  neap::Bytes bytes() const { return std::as_bytes(std::span(this, 1)); }

  store::Header ForCall() const {
    return {.kind = kind, .number = number, .stream = stream, .ticket = ticket};
  }
  static Header From(const store::Header& call, uint64_t id) {
    return {.kind = call.kind,
            .id = id,
            .number = call.number,
            .stream = call.stream,
            .ticket = call.ticket};
  }

  // Nothing if the message is of another protocol or version.
  static std::optional<Header> Of(const neap::Event& message) {
    Header header;
    if (message.header().size() != sizeof header) return {};
    std::memcpy(&header, message.header().data(), sizeof header);
    if (header.version != kProtocolVersion) return {};
    return header;
  }
};
static_assert(std::has_unique_object_representations_v<Header> && sizeof(Header) == 80);

}  // namespace store::released

#endif  // NEAP_EXAMPLES_STORE_RELEASED_PROTOCOL_H_
