// What the store's clients and servers say to each other: calls, each with a Header.
//
// There are no retries or checksums, because Neap delivers every request and reply whole and once,
// however often the link breaks. The first release had datagrams instead; see released/.
#ifndef NEAP_EXAMPLES_STORE_PROTOCOL_H_
#define NEAP_EXAMPLES_STORE_PROTOCOL_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "neap.hpp"

namespace store {

inline constexpr uint16_t kClientPort = 4002;
// Servers make the same calls to each other here. What arrives on this port is never passed on.
inline constexpr uint16_t kReplicaPort = 4003;

// Objects travel in pieces of this size.
inline constexpr size_t kPieceSize = 256 * 1024;

// The largest payload to or from a client. More is the call's bulk, which the server reads or
// writes once it has a buffer. So waiting clients cost the server no room for their data.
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
  kWrite = 4,   // number: an offset in it; payload or bulk: the piece that starts there
  kCommit = 5,  // number: its whole size. Answered once the object is on disk
  kOpen = 6,    // payload: a name -> number: its size; payload: all of it, if that fits
  kRead = 7,    // number: an offset in it; bulk: where to write the piece that starts there
  kList = 8,    // number: 0 to start, 1 to go on -> payload: "SIZE\tNAME\n" lines, none at the end
  kDelete = 9,  // payload: a name
  kEnd = 10,    // Between servers: the last request of a stream
  kHello = 11,  // Changes nothing, and waits for no disk. Its reply names a live connection
};

inline bool IsPiece(Kind kind) { return kind == Kind::kWrite || kind == Kind::kRead; }

// Of every request and reply, as it is on the wire. A later release may add to its end.
struct Header {
  Kind kind = Kind::kOk;
  uint32_t unused = 0;
  uint64_t number = 0;
  uint64_t stream = 0;  // Between servers: which put or delete this belongs to.
  uint64_t ticket = 0;  // Between servers: see name_lock.h.

  neap::Bytes bytes() const { return std::as_bytes(std::span(this, 1)); }

  // Nothing if the event is of another protocol.
  static std::optional<Header> Of(const neap::Event& event) {
    Header header;
    if (event.header().size() < sizeof header) return {};
    std::memcpy(&header, event.header().data(), sizeof header);
    return header;
  }
};
static_assert(std::has_unique_object_representations_v<Header> &&
              std::endian::native == std::endian::little);

// A request as its caller has it. The bytes are not copied, and must stay until it ends.
struct Query {
  neap::Access bulk_access() const {
    return {.read = !bulk.empty() && header.kind == Kind::kWrite,
            .write = !bulk.empty() && header.kind == Kind::kRead};
  }

  Header header;
  std::span<const neap::Segment> payload;
  std::span<std::byte> bulk;
};

struct Reply {
  Header header;
  std::string payload;
};

inline constexpr const char* kShuttingDown = "the server is shutting down";

// A request got no reply, so it may or may not have been carried out.
struct NoReply : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_PROTOCOL_H_
