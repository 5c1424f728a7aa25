// What the store's clients and servers say to each other.
//
// Each request gets exactly one reply. There are no retries or checksums, because Neap delivers
// every message whole and once, however often the link breaks.
#ifndef NEAP_EXAMPLES_STORE_PROTOCOL_H_
#define NEAP_EXAMPLES_STORE_PROTOCOL_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <type_traits>

#include "neap.hpp"

namespace store {

inline constexpr uint16_t kClientPort = 4000;
// Servers send each other the same requests here, and the replies to them. What arrives on this
// port is never passed on.
inline constexpr uint16_t kReplicaPort = 4001;

inline constexpr uint32_t kProtocolVersion = 1;

// Objects travel in pieces of this size.
inline constexpr size_t kPieceSize = 256 * 1024;

// The largest payload to or from a client. For more, it exposes memory and the server reads or
// writes that, once it has a buffer. So waiting clients cost the server no room for their data.
inline constexpr size_t kInlineSize = 16 * 1024;

// How many pieces may be unanswered: enough to keep disk and network busy at once. They finish in
// any order. Every other request must be the only one.
inline constexpr size_t kWindow = 8;

enum class Kind : uint32_t {
  // Replies.
  kOk = 0,
  kError = 1,  // payload: the cause
  kBusy = 2,   // Between servers: let go of the name, and then ask again

  // Requests, and after the arrow what their kOk carries.
  kCreate = 3,  // payload: a name. Starts an upload
  kWrite = 4,   // number: an offset in it; payload or `remote`: the piece that starts there
  kCommit = 5,  // number: its whole size. Answered once the object is on disk
  kOpen = 6,    // payload: a name -> number: its size; payload: all of it, if that fits
  kRead = 7,    // number: an offset in it; `remote`: where to write the piece that starts there
  kList = 8,    // number: 0 to start, 1 to go on -> payload: "SIZE\tNAME\n" lines, none at the end
  kDelete = 9,  // payload: a name
  kEnd = 10,    // Between servers: the last request of a stream
};

inline bool IsPiece(Kind kind) { return kind == Kind::kWrite || kind == Kind::kRead; }

// Part of the memory that a client has exposed.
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
  uint64_t stream = 0;  // Between servers: which put or delete this belongs to.
  uint64_t ticket = 0;  // Between servers: see name_lock.h.

  neap::Bytes bytes() const { return std::as_bytes(std::span(this, 1)); }

  // Nothing if the message is of another protocol or version.
  static std::optional<Header> Of(const neap::Event& message) {
    Header header;
    if (message.header().size() != sizeof header) return {};
    std::memcpy(&header, message.header().data(), sizeof header);
    if (header.version != kProtocolVersion) return {};
    return header;
  }
};
static_assert(std::has_unique_object_representations_v<Header> &&
              std::endian::native == std::endian::little);

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_PROTOCOL_H_
